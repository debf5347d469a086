"""Resolves `lora_targets`, given in mpipe's names or in peft's, for any model."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from mpipe.errors import UserError, did_you_mean
from mpipe.interop.hf.peft_config import is_named

ALL_LINEAR = "all-linear"


class Adaptable(NamedTuple):
    """A matrix that can have an adapter."""

    target: str
    """The model's own name for it, which is the same in every block."""
    module: str
    """The full name of its module in `transformers`."""
    in_block: bool = True


def resolve_targets(names: Sequence[str], matrices: Sequence[Adaptable]) -> set[str]:
    """Returns the model's own names. Refuses a name that matches nothing, or only some of the blocks."""
    found = {each for name in names for each in _matching(name, matrices)}
    targets = {each.target for each in found}
    if left_out := [each.module for each in matrices if each.target in targets and each not in found]:
        raise UserError(
            f"lora_targets leaves out {left_out[0]}, but names the same matrix of another block. "
            "Name it for all blocks, and choose the last few with train_layers."
        )
    return targets


def _matching(name: str, matrices: Sequence[Adaptable]) -> list[Adaptable]:
    if name.lower() == ALL_LINEAR:
        return [each for each in matrices if each.in_block]
    try:
        pattern = [name] if re.fullmatch(r"[\w.-]+", name) else name
        found = [each for each in matrices if each.target == name or is_named(each.module, pattern)]
    except re.error:
        found = []
    if not found:
        known = list(dict.fromkeys(each.module.rpartition(".")[2] for each in matrices))
        raise UserError(
            f"The model has no matrix that lora_targets={name} names.{did_you_mean(name, known)} "
            f"Choose {ALL_LINEAR}, or from {', '.join(known)}."
        )
    return found
