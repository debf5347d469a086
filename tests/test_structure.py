"""Imports run one way, and the framework does not ask which kind of model it has."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

from tests.support.workers import ROOT

# Each may import only those before it. The other modules directly under mpipe/ come last.
ORDER = ["errors", "utils", "config", "hardware", "ops", "model", "data", "interop", "optim", "planner", "checkpoint"]
ORDER += ["distributed", "runtime", "measure", "report", "workers", "jobs", "planning", "training", "commands"]


def imports():
    found = {}
    for path in (ROOT / "mpipe").rglob("*.py"):
        own = found.setdefault(
            ".".join(path.relative_to(ROOT).with_suffix("").parts).replace(".model.__init__", ".model"), set()
        )
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("mpipe"):
                own |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return {name: own & found.keys() for name, own in found.items()}


def level(module):
    part = module.split(".")[1]
    return ORDER.index(part) if part in ORDER else len(ORDER)


def test_sub_packages_import_only_those_beneath_them():
    assert [(name, other) for name, own in imports().items() for other in own if level(other) > level(name)] == []


def test_no_modules_import_each_other():
    graph = imports()
    assert set(TopologicalSorter(graph).static_order()) == graph.keys()


def test_reading_a_recipe_and_the_command_line_needs_no_torch():
    code = "import sys, mpipe.cli, mpipe.config.recipe; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


def test_few_modules_lie_loose():
    assert len(list((ROOT / "mpipe").glob("*.py"))) <= 8


def test_the_planner_and_the_runtime_import_no_kind_of_model_or_job():
    shared = ("mpipe.planner.", "mpipe.runtime.", "mpipe.distributed.", "mpipe.optim.", "mpipe.report.")
    kinds = ("mpipe.model.decoder.", "mpipe.model.sequential.", "mpipe.model.transformers.", "mpipe.jobs.")
    uses = [(name, other) for name, own in imports().items() for other in own]
    assert [use for use in uses if use[0].startswith(shared) and use[1].startswith(kinds)] == []


def test_few_branches_ask_the_kind_of_model():
    kinds = {"Architecture", "SequentialModel", "TextJob", "SequentialJob", "TokenBatch", "CollatedBatch"}
    kinds |= {"DecoderUnit", "LayerUnit", "TrainingFeed", "CollatedFeed", "Layers", "TransformersModel"}
    asking = [
        f"{path.name}:{node.lineno}"
        for path in (ROOT / "mpipe").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "isinstance"
        if kinds & {getattr(part, "id", "") for part in ast.walk(node.args[1])}
    ]
    assert 0 < len(asking) <= 5, asking
