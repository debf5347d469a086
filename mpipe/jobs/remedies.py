"""The settings with which a job needs less memory."""

from collections.abc import Iterator

from mpipe.config.settings import Settings
from mpipe.model.causal import CausalModel

_SHORTEST_SAMPLE = 16

Words = list[str]
"""Settings, as they are typed."""
Remedies = Iterator[list[Words]]
"""Ways to need less memory, least harmful first. Each is a list of ever more frugal candidates."""


def unbound(settings: Settings) -> Words:
    choices = ("stages", "tensor_parallel", "replicas", "recompute", "offload")
    return [f"{key}=auto" for key in choices if getattr(settings.parallel, key) != "auto"]


def with_adafactor(settings: Settings) -> Words:
    return [] if settings.optimizer.name == "adafactor" else ["optimizer=adafactor"]


def narrower(settings: Settings) -> Words:
    """Returns the changes to 16-bit formats that are still to be made."""
    needed = {
        "precision=auto": settings.common.precision == "fp32",
        "memory_efficient=true": not settings.common.memory_efficient,
        "fp32_gradients=false": settings.common.fp32_gradients,
    }
    return [word for word, is_needed in needed.items() if is_needed]


def another_run(
    settings: Settings, architecture: CausalModel, is_pretrained: bool, more_ram: list[Words], longest: int
) -> Remedies:
    """Yields the remedies that a run cannot resume with: another length, optimizer or shape."""
    unbind, adafactor = unbound(settings), with_adafactor(settings)
    length, narrow = settings.task.tokens_per_sample, narrower(settings)
    lengths = [[f"tokens_per_sample={length >> n}"] for n in range(1, 16) if longest > length >> n >= _SHORTEST_SAMPLE]
    lora = ["lora_rank=8"] if is_pretrained and not architecture.lora else []
    yield lengths[:2]
    for change in (adafactor, lora):
        yield [change, narrow + change, unbind + narrow + change] if change else []
    yield more_ram
    for change in ([], adafactor, lora):
        yield [unbind + narrow + change + words for words in lengths]
    if not is_pretrained:
        fewer = sorted({max(architecture.layers * n // 8, 1) for n in range(8)} - {architecture.layers}, reverse=True)
        yield [[f"decoder_layers={layers}"] for layers in fewer]
