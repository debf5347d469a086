"""The inputs of the runs in `fixtures/format-2-runs`. Run as a script under that format's release, it writes them.

cd tests/fixtures/format-2-runs && PYTHONPATH=RELEASE:../../support python -P ../../support/format_2.py
"""

import json
import os
import shutil
from pathlib import Path

import mpipe

STOPPED_AT, UPDATES = 2, 4
_COMMON = {"data": "prepared", "finetune_from_model": "base", "batch_size": 4, "lr": 0.01, "tokens_per_sample": 16}
RUNS = {
    "full": {"optimizer": "adamw", "devices": "2xcpu", "tensor_parallel": 2, "precision": "fp32", **_COMMON},
    "lora": {"recipe": "smollm2_lora", "lora_rank": 2, "devices": "2xcpu", "precision": "fp32", **_COMMON},
}


def _write_fixtures():
    import format_1

    from mpipe.checkpoint.directory import CheckpointDirectory
    from mpipe.checkpoint.manifest import FORMAT_VERSION, read_manifest
    from mpipe.cli import main

    assert FORMAT_VERSION == 2, mpipe.__file__
    format_1.write_base()
    Path("text.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in format_1.lines(300, 3)))
    assert main(["prepare", "data=text.jsonl", "tokenizer=base", "out=prepared"]) == 0
    os.remove("text.jsonl")
    unbroken = {}
    for name, settings in RUNS.items():
        for folder, updates in ((name, STOPPED_AT), ("unbroken", UPDATES)):
            mpipe.train(**settings, max_update=updates, save_dir=folder)
        metrics = map(json.loads, Path("unbroken/metrics.jsonl").read_text().splitlines())
        unbroken[name] = [line.get("loss", line.get("valid_loss")) for line in metrics if line["update"] > STOPPED_AT]
        for surplus in ("unbroken", f"{name}/tensorboard"):
            shutil.rmtree(surplus)
        for surplus in ("report.html", ".lock"):
            os.remove(f"{name}/{surplus}")
    Path("unbroken-losses.json").write_text(json.dumps(unbroken))
    # The base is then found by its path from the run, as after both have moved.
    reference = read_manifest((directory := CheckpointDirectory(Path("lora"))).newest()).reference
    directory.relocate_base(reference.model_copy(update={"name": "/moved/base"}))


if __name__ == "__main__":
    _write_fixtures()
