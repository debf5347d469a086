"""Reads a config's `quantization_config`, of which mpipe takes bitsandbytes' NF4 alone."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from mpipe.errors import UserError
from mpipe.interop.stores import Entry
from mpipe.model.quantization import Nf4
from mpipe.utils.hub import CONFIG_FILE

_KEY = "quantization_config"
Matrices = Mapping[str, list[str]]
"""For each tensor that could be held in NF4, the full names of its modules."""


def quantization_method(options: Any) -> str:
    """Names the format that a `quantization_config` describes."""
    if not isinstance(options, dict):
        return "an unknown format"
    method = options.get("quant_method")
    if method in (None, "bitsandbytes") and options.get("load_in_4bit", options.get("_load_in_4bit")):
        return f"bitsandbytes' {options.get('bnb_4bit_quant_type', 'fp4')}"
    if method == "bitsandbytes" or options.get("load_in_8bit"):
        return "bitsandbytes' 8-bit format"
    return str(method or "an unknown format")


def refusal(options: Any) -> str:
    return f"weights are quantized in {quantization_method(options)}, and mpipe reads only bitsandbytes' nf4"


def nf4_options(document: dict[str, Any]) -> dict[str, Any] | None:
    text = document.get("text_config")
    options = document.get(_KEY) or (text.get(_KEY) if isinstance(text, dict) else None)
    return options if quantization_method(options) == "bitsandbytes' nf4" else None


def without_nf4(document: dict[str, Any]) -> dict[str, Any]:
    """Returns the config of the dequantised model. Any other quantisation stays, to be refused."""

    def stripped(options: dict[str, Any]) -> dict[str, Any]:
        kept = ((key, value) for key, value in options.items() if key not in (_KEY, "_pre_quantization_dtype"))
        return {key: stripped(value) if isinstance(value, dict) else value for key, value in kept}

    return stripped(document) if nf4_options(document) else document


def declared_format(options: dict[str, Any], matrices: Matrices) -> Nf4:
    """Returns what the config says, for planning before the weights are downloaded."""
    patterns = [str(each) for each in options.get("llm_int8_skip_modules") or ()]
    skipped = (name for name, modules in matrices.items() if any(_is_named(each, patterns) for each in modules))
    return Nf4(bool(options.get("bnb_4bit_use_double_quant")), tuple(skipped))


def _is_named(module: str, patterns: list[str]) -> bool:
    """A pattern is the end of a module's name, or a regular expression for it or for a module around it."""
    for pattern in patterns:
        with suppress(re.error):
            if module.endswith(pattern) or re.match(rf"(?:{pattern})(\.|$)", module):
                return True
    return False


def stored_format(matrices: Matrices, entry_of: Callable[[str], Entry | None]) -> Nf4:
    """Returns what the files hold. A tensor with any matrix in another format is held dequantised."""

    def is_double(module: str) -> bool | None:
        entry = entry_of(module)
        return entry.nf4.nested is not None if entry and entry.nf4 else None

    kinds = {name: set(map(is_double, modules)) for name, modules in matrices.items()}
    double = {False} not in kinds.values()
    return Nf4(double, tuple(name for name, own in kinds.items() if own != {double}))


def check_planned(planned: Nf4 | None, stored: Nf4 | None, source: str) -> None:
    if planned != stored:
        raise UserError(
            f"The {CONFIG_FILE} of {source} does not say which of its matrices are in NF4 as mpipe had planned. "
            "They are downloaded now: run the command again."
        )
