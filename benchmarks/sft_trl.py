"""TRL's side of `benchmarks.sft`. It runs in a process of its own, and prints a line of JSON for each setting."""

import gc
import json
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch

RANK, LR = 16, 2e-4


class Setting(NamedTuple):
    batching: str
    """`padded` (sorted by length, which is the best that grouping can do), `padding_free` or `packing`."""
    size: int
    """The conversations of a micro-batch, or with `packing` its tokens."""
    attention: str = "sdpa"
    loss: str = "plain"
    """That of `transformers`, from whole logits, or `fused`: TRL's own, which computes them twice in chunks."""

    def __str__(self) -> str:
        unit = "tokens" if self.batching == "packing" else "at a time"
        return f"{self.batching}, {self.size} {unit}, {self.attention}, {self.loss} loss"


def train(task: dict[str, Any], setting: Setting, updates: int) -> dict[str, Any]:
    """Every update is an epoch, so it has the same conversations however they are batched."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    read: list[int] = []
    ends: list[float] = []
    on_card, is_packed = task["device"] != "cpu", setting.batching == "packing"

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if on_card:
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    class Counting(SFTTrainer):
        def compute_loss(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
            if not ends:
                read.append(int(inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).sum()))
            if setting.loss == "fused":
                return super().compute_loss(model, inputs, *others, **options)
            return Trainer.compute_loss(self, model, {**inputs, "use_cache": False}, *others, **options)

    rows = sorted(task["rows"], key=lambda row: -len(row["input_ids"]))
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[task["precision"]]
    model = AutoModelForCausalLM.from_pretrained(task["model"], dtype=dtype, attn_implementation=setting.attention)
    with tempfile.TemporaryDirectory() as folder:
        options = SFTConfig(
            folder,
            per_device_train_batch_size=1 if is_packed else setting.size,
            gradient_accumulation_steps=len(rows),  # The epoch ends first.
            train_sampling_strategy="sequential",
            packing=is_packed,
            padding_free=setting.batching == "padding_free",
            max_length=setting.size if is_packed else None,
            max_steps=updates,
            learning_rate=LR,
            lr_scheduler_type="constant",
            gradient_checkpointing=False,
            bf16=dtype == torch.bfloat16,
            use_cpu=not on_card,
            logging_first_step=True,
            logging_steps=10**6,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Counting(
            model,
            options,
            train_dataset=Dataset.from_list(rows),
            processing_class=AutoTokenizer.from_pretrained(task["model"]),
            peft_config=LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[Clock()],
        )
        trainer.train()
    first = trainer.state.log_history[0]
    seconds = [end - start for start, end in pairwise(ends)]
    return {"setting": setting, "seconds": seconds, "loss": first["loss"], "tokens": sum(read)}


def main() -> None:
    task = json.loads(Path(sys.argv[1]).read_text())
    output, sys.stdout = sys.stdout, sys.stderr  # The trainer prints too.
    for setting in task["settings"]:
        try:
            print(json.dumps(train(task, Setting(*setting), task["updates"])), file=output, flush=True)
        except torch.OutOfMemoryError:
            print(f"{Setting(*setting)} does not fit.")
        gc.collect()


if __name__ == "__main__":
    main()
