"""How what one stage has made of a micro-batch reaches the next."""

import pickle
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from mpipe.distributed.transport import Transfer, Transport
from mpipe.errors import UserError
from mpipe.hardware.meter import on_host
from mpipe.runtime.stage import Pass

Arrival = Callable[[], Any]
"""Waits for the message and returns it. None means that the sender has stopped."""

_HEADER_BYTES = 2048


class Channel(Protocol):
    def send(self, message: Any, work: Pass, peer: int) -> list[Transfer]:
        """A rank that has stopped sends None."""

    def receive(self, work: Pass, peer: int, dtype: torch.dtype) -> Arrival:
        """`dtype` is what the sender computes in."""


class HiddenStates:
    """Both ends know their shape from the batch, so nothing else is sent. They travel in the sender's type."""

    def __init__(self, transport: Transport, device: torch.device, dtype: torch.dtype, dim: int) -> None:
        self._transport, self._device, self._dtype, self._dim = transport, device, dtype, dim

    def send(self, message: Tensor | None, work: Pass, peer: int) -> list[Transfer]:
        tensor = self._buffer(work, self._dtype).zero_() if message is None else message.contiguous()
        return [self._transport.send(tensor, peer)]

    def receive(self, work: Pass, peer: int, dtype: torch.dtype) -> Arrival:
        transfer = self._transport.receive(self._buffer(work, dtype), peer)
        return lambda: transfer.wait().to(self._dtype)

    def _buffer(self, work: Pass, dtype: torch.dtype) -> Tensor:
        return torch.empty((*work.tokens.shape, self._dim), dtype=dtype, device=self._device)


class Described:
    """Any tensors, after a header with their shapes and types. That goes between the hosts, so no card waits."""

    def __init__(self, transport: Transport, device: torch.device, dtype: torch.dtype) -> None:
        self._transport, self._device, self._dtype = transport, device, dtype

    def send(self, message: Any, work: Pass, peer: int) -> list[Transfer]:
        leaves, form = tree_flatten(message)
        entries = [None if each is None else [each.shape, str(each.dtype)[6:], each.requires_grad] for each in leaves]
        with on_host():
            text = pickle.dumps((form.unflatten(list(range(len(leaves)))), entries))
            if len(text) > _HEADER_BYTES:
                raise UserError(f"A layer passes on {len(leaves)} tensors, too many to send. Stack some of them.")
            header = torch.frombuffer(bytearray(text.ljust(_HEADER_BYTES)), dtype=torch.uint8)
        filled = (each.detach().contiguous() for each in leaves if each is not None and each.numel())
        first = self._transport.send(header, peer, between_hosts=True)
        return [first, *(self._transport.send(_as_bytes(each), peer) for each in filled)]

    def receive(self, work: Pass, peer: int, dtype: torch.dtype) -> Arrival:
        with on_host():
            header = self._transport.receive(torch.empty(_HEADER_BYTES, dtype=torch.uint8), peer, between_hosts=True)
            form, entries = pickle.loads(header.wait().numpy().tobytes())
        tensors = [
            entry and torch.empty(entry[0], dtype=getattr(torch, entry[1]), device=self._device) for entry in entries
        ]
        transfers = [
            self._transport.receive(_as_bytes(each), peer) for each in tensors if each is not None and each.numel()
        ]

        def leaf(index: int) -> Tensor | None:
            if (tensor := tensors[index]) is None:
                return None
            # What autocast made in the sender's type, this rank's autocast would have made in its own.
            is_autocast = tensor.dtype == dtype != torch.float32
            return (tensor.to(self._dtype) if is_autocast else tensor).requires_grad_(entries[index][2])

        def arrive() -> Any:
            for transfer in transfers:
                transfer.wait()
            return tree_map(leaf, form)

        return arrive


def _as_bytes(tensor: Tensor) -> Tensor:
    """NCCL has no booleans or 16-bit integers. A dense tensor of one element can still have any stride."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
