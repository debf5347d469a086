"""Converts Adam's moments between 32 bits and 8, a chunk at a time, for a run that resumes with the other width."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from mpipe.ops.moments import Moment, MomentCoder, scales_shape, split_blocks
from mpipe.optim.adam import IS_SIGNED
from mpipe.optim.slot import SCALES

_CHUNK = 2**18
_HOST = torch.device("cpu")


def convert_moments(stored: Callable[[str], Iterator[Tensor]], state: Mapping[str, Tensor]) -> None:
    """Fills state of one width, in any tier. `stored` yields the elements of a part of the other width's, in order."""
    coder = MomentCoder(_CHUNK, _HOST)
    for name, is_signed in IS_SIGNED.items():
        if name + SCALES in state:
            _encode(_Stream(stored(name)), Moment(state[name], state[name + SCALES], is_signed), coder)
        else:
            _decode(_Stream(stored(name)), _Stream(stored(name + SCALES)), is_signed, state[name], coder)


class _Stream:
    """Hands out elements in other portions than they come in."""

    def __init__(self, blocks: Iterator[Tensor]) -> None:
        self._blocks, self._left = blocks, torch.empty(0)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        taken = torch.empty(shape, dtype=dtype, device=_HOST)
        room = taken.view(-1)
        while len(room):
            if not len(self._left):
                self._left = next(self._blocks)
            count = min(len(room), len(self._left))
            room[:count].copy_(self._left[:count])
            room, self._left = room[count:], self._left[count:]
        return taken

    def finish(self) -> None:
        """Lets the source end, which is when it compares its checksum."""
        surplus = next(self._blocks, self._left)
        assert not len(surplus)


def _encode(values: _Stream, moment: Moment, coder: MomentCoder) -> None:
    width = moment.codes.shape[-1]
    for codes, scales in zip(split_blocks(moment.codes, width, _CHUNK), split_blocks(moment.scales, width, _CHUNK)):
        own = Moment(_like(codes), _like(scales), moment.is_signed)
        coder.encode_(values.take(codes.shape, torch.float32), own)
        codes.copy_(own.codes)
        scales.copy_(own.scales)
    values.finish()


def _decode(codes: _Stream, scales: _Stream, is_signed: bool, moment: Tensor, coder: MomentCoder) -> None:
    for part in split_blocks(moment, moment.shape[-1], _CHUNK):
        own = Moment(
            codes.take(part.shape, torch.uint8), scales.take(scales_shape(part.shape), torch.float32), is_signed
        )
        coder.decode(own, values := _like(part))
        part.copy_(values)
    codes.finish()
    scales.finish()


def _like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=_HOST)
