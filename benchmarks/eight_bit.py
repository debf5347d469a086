"""Fine-tunes GPT-2 on the sample text with Adam's moments in 32 bits and in 8, and compares the losses."""

import argparse
from statistics import mean

from benchmarks.runs import print_header, print_row, train

LAST = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--updates", type=int, default=30)
    arguments = parser.parse_args()
    words = ["finetune_from_model=openai-community/gpt2", f"devices={arguments.device}", "precision=fp32"]
    words += ["optimizer=adamw", "lr=1e-4", "weight_decay=0.01", "clip_norm=1", "warmup_updates=5"]
    words += ["tokens_per_sample=128", "batch_size=2", f"max_update={arguments.updates}"]
    # The two may get different micro-batches, and with them different dropout masks.
    words += ["dropout=0", "attention_dropout=0", "activation_dropout=0"]
    print_header("`optimizer_bits`", "First loss", "Last loss", f"Mean of the last {LAST}", "Optimizer state, MiB")
    ends = {}
    for bits in (32, 8):
        outcome = train([*words, f"optimizer_bits={bits}"])
        assert outcome, "GPT-2 does not fit."
        losses, state = [line["loss"] for line in outcome.updates], outcome.plan["ranks"][0]["memory"]["optimizer"]
        ends[bits] = mean(losses[-LAST:])
        print_row(bits, *(f"{loss:.4f}" for loss in (losses[0], losses[-1], ends[bits])), f"{state / 2**20:.0f}")
    print(f"\nWith 8 bits the mean differs by {ends[8] / ends[32] - 1:+.3%}.")
    if abs(ends[8] / ends[32] - 1) > 0.01:
        raise SystemExit("That is more than 1%.")


if __name__ == "__main__":
    main()
