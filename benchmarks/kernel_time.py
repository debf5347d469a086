"""Where a card's time goes, estimated by pricing the traced kernels at the catalogue's rates. It needs no card.

python -m benchmarks.kernel_time
"""

from dataclasses import replace

from mpipe.config.keys import split_words
from mpipe.config.recipe import load_recipe
from mpipe.config.settings import KernelChoice
from mpipe.hardware.cards import CARDS
from mpipe.hardware.specs import parse_devices
from mpipe.jobs.text_job import TextJob
from mpipe.measure.catalogue import Catalogue, arithmetic_seconds, traits_of, work_seconds
from mpipe.measure.trace import Tracer
from mpipe.model.decoder.architecture import Architecture
from mpipe.model.decoder.named import llama, named_architecture
from mpipe.model.decoder.options import Lora, Rotary
from mpipe.planner.cost.profile import Probe
from mpipe.planner.cost.workload import Workload
from mpipe.planning.choice import choose_plan

CARD, SAMPLES, LENGTH = "rtx-4090", 4, 1024
QWEN_1_5B = replace(
    llama(28, 1536, 8960, 12, 2, Rotary(1e6, 131072)), vocab_size=151936, qkv_bias=True, norm_eps=1e-6, tied=True
)
LORA = Lora(16, 32, ("q", "k", "v", "out", "gate", "up", "down"))
MODELS = {
    "Qwen2.5-1.5B": QWEN_1_5B,
    "Qwen2.5-7B with LoRA": replace(named_architecture("qwen2_5_7b"), lora=LORA),
    "GPT-2 XL": named_architecture("gpt2_xl"),
}


def share_outside_arithmetic(architecture: Architecture, choice: KernelChoice) -> float:
    """Of one micro-batch's two passes. A product that waits for memory counts as outside while it does."""
    card, inside, total = CARDS[CARD], 0.0, 0.0
    tracer = Tracer(Workload(architecture, LENGTH, SAMPLES), "bf16", traits_of(card, choice))
    for key, count in architecture.key_counts.items():
        for work in tracer.trace(Probe(key, SAMPLES, len(architecture.whole.along(architecture.examples[key].axis))))[
            :2
        ]:
            inside += count * sum(arithmetic_seconds(call, card, "bf16") for call in work)
            total += count * work_seconds(work, card, "bf16")
    return 1 - inside / total


def tokens_per_second(choice: KernelChoice) -> float:
    """What the planner expects of Qwen2.5-1.5B at 512 samples per update, optimizer included."""
    words = ["finetune_from_model=qwen", "precision=auto", "memory_efficient=true", "optimizer=adamw"]
    words += [f"tokens_per_sample={LENGTH}", "batch_size=512", "host_memory=64GiB", f"kernels={choice}"]
    recipe = load_recipe(None, split_words(words, ())[1])
    catalogue = Catalogue(parse_devices(CARD), recipe.settings)
    return choose_plan(TextJob(recipe, QWEN_1_5B), catalogue, lambda work: work()).tokens_per_second


def main() -> None:
    choices: tuple[KernelChoice, ...] = ("eager", "auto")
    print("| Estimated for an RTX 4090 | `kernels=eager` | `kernels=auto` |\n|---|---|---|")
    for name, architecture in MODELS.items():
        shares = (f"{share_outside_arithmetic(architecture, choice):.1%}" for choice in choices)
        print(f"| {name}: time outside products and attention | {' | '.join(shares)} |")
    print(f"| Qwen2.5-1.5B: tokens per second | {' | '.join(f'{tokens_per_second(each):,.0f}' for each in choices)} |")


if __name__ == "__main__":
    main()
