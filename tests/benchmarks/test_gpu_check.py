"""The script for a card's first run, as far as it runs without one."""

import re
import subprocess

import pytest

from benchmarks import gpu_check, one_card
from benchmarks.card_peers import SHAPES
from benchmarks.gpu_check import Check, run_checks
from mpipe.model.decoder.named import named_architecture
from tests.support.workers import ROOT

PYTEST_ARGUMENTS = {check.name: check.arguments for check in gpu_check.CHECKS if "pytest" in check.arguments}


def test_results_are_written_as_they_come_and_a_failure_or_a_hang_stops_nothing(tmp_path, capsys):
    def check(name, code, minutes=2):
        return Check(name, "tests", ["-c", code], r"\|.*", minutes)

    checks = [
        check("table", "print('noise'); print('| 1 | 2 |')"),
        check("broken", "raise ValueError('the cause')"),
        check("hung", "import time; time.sleep(600)", minutes=0.01),
        check("reader", f"print(open({str(tmp_path / 'summary.md')!r}).read())"),
    ]
    assert not run_checks(checks, ["- a card"], tmp_path, minutes=10)
    summary = (tmp_path / "summary.md").read_text()
    results = re.findall(r"^\| (\w+) \| ([^|]*[a-zE]|FAILED) \| \d* \|$", summary, re.MULTILINE)
    finished = [("table", "passed"), ("broken", "FAILED"), ("hung", "OUT OF TIME")]
    assert results == [*finished, ("reader", "passed"), *finished, ("reader", "not finished")]
    assert "ValueError: the cause" in summary and "noise" not in summary
    assert "noise" in (tmp_path / "log.txt").read_text() and summary in capsys.readouterr().out
    assert not run_checks(checks[:1], [], tmp_path, minutes=0)
    assert "| table | not run |" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize("name", PYTEST_ARGUMENTS)
def test_every_test_file_or_folder_that_a_check_runs_or_ignores_exists(name):
    """pytest says nothing of an `--ignore` that matches no file, and a card would then run those tests twice."""
    words = [word.removeprefix("--ignore=") for word in PYTEST_ARGUMENTS[name]]
    paths = [word for word in words if word.split("/")[0] == "tests"]
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_every_file_that_the_checks_name_exists():
    words = [word.removeprefix("--ignore=") for check in gpu_check.CHECKS for word in check.arguments]
    paths = [word for word in words if word.endswith(".py")]
    modules = [word.replace(".", "/") for word in words if word.startswith("benchmarks.")]
    assert paths and all((ROOT / path).is_file() for path in paths)
    assert modules and all((ROOT / f"{each}.py").is_file() or (ROOT / each).is_dir() for each in modules)


@pytest.mark.parametrize(("name", "arch"), [("gpt2_xl", "gpt2_xl"), ("qwen2_5_7b_lora", "qwen2_5_7b")])
def test_the_peers_train_the_shape_that_mpipe_does(name, arch):
    ours = named_architecture(arch)
    assert SHAPES[name][:6] == (ours.layers, ours.dim, ours.ffn_dim, ours.query_heads, ours.kv_heads, ours.vocab_size)


@pytest.mark.slow
def test_the_race_runs_on_a_tiny_model(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(one_card, "FORMS", ["eager"])
    monkeypatch.setattr(subprocess, "run", lambda *a, _run=subprocess.run, **k: _run(*a, **k, timeout=300))
    one_card.race("gpt2_xl", "cpu", is_tiny=True)
    rows = re.findall(r"^\| ([^|]+) \| [\d,]+ \| \d+% \|", capsys.readouterr().out, re.MULTILINE)
    assert rows == ["mpipe", "`transformers`, eager", "mpipe, `kernels=eager`"]
