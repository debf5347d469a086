"""Imports run one way."""

import ast
from graphlib import TopologicalSorter

from tests.support.workers import ROOT

# Each may import only those before it. The other modules directly under mpipe/ come last.
ORDER = ["errors", "utils", "config", "hardware", "ops", "model", "data", "interop", "optim", "planner", "checkpoint"]
ORDER += ["distributed", "runtime", "measure", "report", "workers", "jobs", "planning", "training", "commands"]


def imports():
    found = {}
    for path in (ROOT / "mpipe").rglob("*.py"):
        own = found.setdefault(".".join(path.relative_to(ROOT).with_suffix("").parts), set())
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
