"""Trains with more state than RAM is allowed to hold, and reports the resident size that the system saw."""

import argparse
import json
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import yaml

from benchmarks.runs import MPIPE_TRAIN, print_header, print_row
from mpipe.utils.sizes import format_bytes

_COMMON = ["finetune_from_model=null", "dropout=0", "attention_dropout=0", "update_freq=1", "disable_validation=true"]
_COMMON += ["warmup_updates=0", "lr_scheduler=fixed", "lr=1e-5"]
THREE_GIB = ["recipe=gpt2", "decoder_layers=16", "decoder_embed_dim=1024", "decoder_attention_heads=16"]
THREE_GIB += ["vocab_size=4096", "precision=fp32", "tokens_per_sample=128", "batch_size=2", *_COMMON]
LARGE = ["recipe=gpt2", "decoder_layers=33", "decoder_embed_dim=2560", "decoder_attention_heads=20"]
LARGE += ["vocab_size=50257", "precision=bf16", "memory_efficient=true", "no_save=true"]
LARGE += ["tokens_per_sample=128", "batch_size=1", "host_memory=12GiB", *_COMMON]


def launch(words: list[str], run: Path, killed_after: int | None = None) -> int:
    """Returns the sum of its processes' peak resident sizes. It may be killed while it saves an update."""
    command, peaks = [*MPIPE_TRAIN, *words, f"save_dir={run}"], dict[psutil.Process, int]()
    with tempfile.TemporaryFile("w+") as log, psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT) as process:
        while process.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):
                for member in (process, *process.children(recursive=True)):
                    status = Path(f"/proc/{member.pid}/status").read_text()
                    peaks[member] = 1024 * int(status.split("VmHWM:")[1].split()[0])
            if killed_after and any(run.glob(f"checkpoints/.update-*0{killed_after}.tmp/*")):
                for member in (*process.children(recursive=True), process):
                    member.kill()
                return sum(peaks.values())
            time.sleep(0.2)
        log.seek(0)
        if process.returncode:
            raise SystemExit(log.read())
    return sum(peaks.values())


def updates(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def report(name: str, run: Path, peak: int) -> None:
    plan, lines = yaml.safe_load((run / "plan.yaml").read_text()), updates(run)
    sizes = map(format_bytes, (plan["disk_bytes"], plan["host_bytes"], peak))
    seconds = (f"{each:.1f} s" for each in (plan["seconds_per_update"], lines[-1]["seconds"]))
    print_row(name, f"{plan['parameters']:,}", *sizes, *seconds, ", ".join(f"{line['loss']:.6f}" for line in lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="on the disk to try, with 25 GiB free")
    parser.add_argument("--large", action="store_true", help="2.7B parameters in 12 GiB, not 3 GiB in 1,400 MiB")
    parser.add_argument("words", nargs="*", help="further settings")
    options = parser.parse_intermixed_args()
    print_header("Run", "Parameters", "On the disk", "Predicted RAM", "Peak RAM", "Predicted", "Last update", "Losses")
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        run, in_ram, disk = Path(name, "run"), Path(name, "ram"), ["devices=cpu", f"offload_dir={name}"]
        if options.large:
            report("In 12 GiB", run, launch([*LARGE, *disk, "max_update=3", *options.words], run))
            return
        words = [*THREE_GIB, "max_update=6", "save_interval_updates=2", "keep_interval_updates=1"]
        report("In RAM", in_ram, launch([*words, "devices=cpu", "no_save=true"], in_ram))
        words += [*disk, "host_memory=1400MiB", *options.words]
        report("Killed while saving", run, launch(words, run, killed_after=4))
        report("Resumed", run, launch(words, run))


if __name__ == "__main__":
    main()
