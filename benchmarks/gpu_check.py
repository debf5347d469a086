"""Runs all that needs a card, the most telling first, and keeps up a summary that can be pasted into a report."""

import argparse
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from mpipe.utils.files import write_atomically

_TABLES, _VERDICTS = r"\|.*", r"(FAILED|ERROR) .*|\d+ (passed|failed|skipped|error).*"
_MOST_LINES, _LINES_OF_A_FAILURE, _GRACE_SECONDS = 45, 15, 10


class Check(NamedTuple):
    name: str
    group: str
    arguments: Sequence[str]
    """For Python. `{scratch}` stands for an empty folder."""
    shown: str
    """Matches the lines of its output that go into the summary."""
    minutes: float = 15


def _tests(name: str, files: str, keywords: str = "") -> Check:
    paths = [f"tests/{each}.py" for each in files.split()]
    chosen = paths or ["tests", *(f"--ignore=tests/{each}.py" for each in _OWN_CHECKS.split())]
    options = ["-m", "gpu", "-q", "--tb=short", "--numprocesses=4", "--dist=loadfile", "-k", keywords]
    return Check(name, "tests", ["-m", "pytest", *chosen, *options], _VERDICTS)


def _benchmark(name: str, words: str) -> Check:
    return Check(name, "benchmarks", ["-m", *f"benchmarks.{words}".split()], _TABLES, minutes=20)


_KERNEL_TESTS = "ops/test_kernels ops/test_attention measure/test_kernel_trials"
_OWN_CHECKS = f"{_KERNEL_TESTS} runtime/test_fused_training"
_BIG_RUN = "-m torch.distributed.run --standalone launch/train.py recipe=gpt2_big kernels=fused max_update=8"
_BRIEFLY = "warmup_updates=4 update_freq=4 no_save=true disable_validation=true save_dir={scratch}"
CHECKS = [
    Check("doctor", "tests", ["-m", "mpipe", "doctor", "precision=auto"], r".+"),
    Check("gpt2_big", "tests", f"{_BIG_RUN} {_BRIEFLY}".split(), r"(Rank|Predicted|update|Warning).*"),
    _tests("kernels", _KERNEL_TESTS),
    _tests("training", "runtime/test_fused_training", "not nccl"),
    _tests("nccl", "commands/test_doctor runtime/test_equivalence runtime/test_fused_training", "one-card-nccl"),
    _benchmark("gpt2_xl", "one_card gpt2_xl"),
    _benchmark("lora", "one_card qwen2_5_7b_lora"),
    _tests("other-tests", "", "not one-card-nccl"),
    _benchmark("capped", "large_model --device cuda:0"),
    _benchmark("optimizer", "optimizer_step --device cuda"),
    _benchmark("predictions", "predictions --device cuda:0 --plans 4"),
    _benchmark("pipelines", "peers --models gpt2 --rounds 1 --breadth 1"),
]


def describe_machine() -> list[str]:
    """Names no host, user or path. It opens no CUDA context, which would take memory from the checks."""

    def version(package: str) -> str:
        try:
            return f"{package} {metadata.version(package)}"
        except metadata.PackageNotFoundError:
            return f"no {package}"

    query = ["nvidia-smi", "--query-gpu=name,memory.total,compute_cap,driver_version", "--format=csv,noheader"]
    cards = subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines()
    packages = map(version, ("mpipe-train", "torch", "triton", "transformers", "peft", "liger-kernel"))
    return [*(f"- {card}" for card in cards), f"- Python {platform.python_version()}, {', '.join(packages)}"]


def run_check(check: Check, seconds: float, log: Path) -> tuple[str, list[str]]:
    """Returns its result and the lines to show. Its whole output goes to `log` as it comes."""
    with tempfile.TemporaryDirectory() as scratch, log.open("a") as file:
        command = [sys.executable, "-u", *(word.replace("{scratch}", scratch) for word in check.arguments)]
        print(f"\n$ python {' '.join(command[2:])}", file=file, flush=True)
        start = file.tell()
        with subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True) as process:
            try:
                result = "FAILED" if process.wait(seconds) else "passed"
            except subprocess.TimeoutExpired:
                result = "OUT OF TIME"
            finally:
                _end(process)
    lines = log.read_bytes()[start:].decode(errors="replace").replace(str(Path.home()), "~").splitlines()
    shown = [line for line in lines if re.fullmatch(check.shown, line)][-_MOST_LINES:]
    last = [] if result == "passed" else [line for line in lines[-_LINES_OF_A_FAILURE:] if line not in shown]
    return result, shown + last


def _end(process: "subprocess.Popen[bytes]") -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, number)
            try:
                process.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                continue


def run_checks(checks: Sequence[Check], machine: list[str], out: Path, minutes: float) -> bool:
    """Returns whether all of them passed. One that fails does not stop the rest."""
    out.mkdir(parents=True, exist_ok=True)
    (out / "log.txt").write_text("")
    rows, details = {check.name: "not run | " for check in checks}, list[str]()
    deadline = time.monotonic() + 60 * minutes

    def write_summary() -> str:
        table = [
            "| Check | Result | Seconds |",
            "|---|---|---|",
            *(f"| {name} | {row} |" for name, row in rows.items()),
        ]
        write_atomically(
            out / "summary.md", text := "\n".join(["# mpipe gpu-check", "", *machine, "", *table, *details, ""])
        )
        return text

    for check in checks:
        if (start := time.monotonic()) >= deadline:
            break
        rows[check.name] = "not finished | "
        write_summary()
        result, lines = run_check(check, min(60 * check.minutes, deadline - start), out / "log.txt")
        rows[check.name] = f"{result} | {time.monotonic() - start:.0f}"
        details += ["", f"## {check.name}", "", "````", *(line[:200] for line in lines), "````"]
        print(f"{check.name}: {result}", file=sys.stderr, flush=True)
    print(write_summary())
    return all(row.startswith("passed") for row in rows.values())


def main() -> int:
    names = [*dict.fromkeys(check.group for check in CHECKS), *(check.name for check in CHECKS)]
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of: {', '.join(names)}")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="for summary.md and log.txt")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="for all checks together")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"there is no check called {min(unknown)}")
    try:
        machine = describe_machine()
    except (OSError, subprocess.CalledProcessError):
        parser.error("nvidia-smi finds no card")
    chosen = [check for check in CHECKS if not options.parts or {check.name, check.group} & set(options.parts)]
    return 0 if run_checks(chosen, machine, options.out, options.minutes) else 1


if __name__ == "__main__":
    sys.exit(main())
