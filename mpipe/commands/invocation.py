"""Holds a parsed command line, as each command's `run` function gets it."""

from dataclasses import dataclass

from mpipe.config.recipe import Recipe
from mpipe.errors import UserError
from mpipe.workers.signals import StopRequest
from mpipe.workers.supervision import Command, Report, run_on_workers


@dataclass(frozen=True)
class Invocation:
    words: list[str]
    """These are the whole command line, with which workers are started."""
    recipe: Recipe
    arguments: dict[str, str]
    flags: frozenset[str]
    stop: StopRequest
    report: Report

    def required(self, name: str, example: str) -> str:
        if not self.arguments.get(name):
            raise UserError(f"{name}= is missing: mpipe {self.words[0]} {example}.")
        return self.arguments[name]

    def on_workers(self, command: Command, recipe: Recipe | None = None) -> int:
        program = ["-P", "-m", "mpipe", *self.words]
        return run_on_workers(command, recipe or self.recipe, program, self.stop, self.report)
