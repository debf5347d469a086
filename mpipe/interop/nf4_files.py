"""Finds and checks the matrices that bitsandbytes has saved in NF4, each as several tensors under its weight's key."""

import math
from collections.abc import Iterator
from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from mpipe.errors import UserError, first_problem
from mpipe.interop.stores import Entry, Nf4Entries, Store
from mpipe.ops.launch import blocks
from mpipe.ops.nf4 import BLOCK, LEVELS, NESTED_BLOCK, NESTED_LEVELS
from mpipe.ops.quantize import NF4_LEVELS

_STATE = ".quant_state.bitsandbytes__"
_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


class _State(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    quant_type: Literal["nf4"]
    blocksize: Literal[64]
    shape: tuple[PositiveInt, PositiveInt]
    nested_blocksize: Literal[256] | None = None
    nested_offset: float | None = None


def gather_nf4(store: Store, source: str, is_declared: bool) -> None:
    """Turns the tensors of each quantised matrix into one entry of its [out, in] shape."""
    states = {key.partition(_STATE)[0]: key for key in store.entries if _STATE in key}
    if states and not is_declared:
        raise UserError(
            f"{source} holds weights that bitsandbytes has quantized, such as {min(states)}, but its config.json has "
            "no quantization_config. Put back the config that was saved with them."
        )
    try:
        for key in _weights_with_scales(store):
            if key not in states:
                raise ValueError(f"{key}{_STATE}nf4 is missing")
        for key, state_key in states.items():
            store.entries[key] = _gathered(store, key, state_key)
    except ValueError as error:
        raise UserError(f"The NF4 weights of {source} are damaged or incomplete: {error}. Fetch them again.") from None


def _weights_with_scales(store: Store) -> Iterator[str]:
    split = (key.rpartition(".") for key in store.entries)
    return (weight for weight, _, part in split if part in _PARTS and weight.endswith(".weight"))


def _gathered(store: Store, key: str, state_key: str) -> Entry:
    try:
        state = _State.model_validate_json(store.whole(state_key).view(torch.uint8).numpy().tobytes())
    except ValidationError as error:
        raise UserError(
            f"mpipe cannot read {state_key} in {store.entries[state_key].path}: {first_problem(error)}."
        ) from None
    del store.entries[state_key]

    def take(part: str, length: int, is_bytes: bool = False) -> Entry:
        entry = store.entries.get(name := f"{key}.{part}")
        if (
            entry is None
            or entry.shape != (length,)
            or (store.read(name, 0, range(1)).dtype == torch.uint8) != is_bytes
        ):
            raise ValueError(f"there is no {name} of {length} {'bytes' if is_bytes else 'numbers'}")
        if part == "quant_map" and not store.whole(name).float().allclose(torch.tensor(NF4_LEVELS), atol=4e-3):
            raise ValueError(f"{name} does not hold the levels of NF4")
        return store.entries.pop(name)

    elements, is_double = (
        math.prod(state.shape),
        f"{key}.nested_absmax" in store.entries or bool(state.nested_blocksize),
    )
    if is_double and state.nested_offset is None:
        raise ValueError(f"{state_key} has no nested_offset")
    codes, size = store.entries.get(key), blocks(elements, 2)
    # `bnb_4bit_quant_storage` has the same bytes saved as a wider type.
    if not (codes and codes.shape and math.prod(codes.shape) == blocks(size, store.read(key, 0, range(1)).itemsize)):
        raise ValueError(f"there is no {key} of {size} bytes")
    take("quant_map", LEVELS)
    absmax, nested = take("absmax", count := blocks(elements, BLOCK), is_double), None
    if state.nested_offset is not None and is_double:
        levels, nested_absmax = (
            take("nested_quant_map", NESTED_LEVELS),
            take("nested_absmax", blocks(count, NESTED_BLOCK)),
        )
        nested = levels, state.nested_offset, nested_absmax
    return Entry(codes.path, codes.key, state.shape, Nf4Entries(absmax, nested))
