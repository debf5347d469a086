"""Point-to-point channels, by which activations and their gradients pass between stages."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from mpipe.distributed.transport import Transfer, Transport
from mpipe.errors import UserError
from mpipe.hardware.meter import on_host

Message = Tensor | tuple["Message", ...] | None
"""As a whole message, None means that the sender has stopped."""
Arrival = Callable[[], Message]
"""Waits for the message and returns it."""

_HEADER_BYTES = 2048


class Channel(ABC):
    """Activations travel in the sender's type, so nothing overflows in transit, and arrive in the receiver's."""

    def __init__(self, transport: Transport, dtypes: Sequence[torch.dtype]) -> None:
        """Takes the type that each rank computes in."""
        self.transport, self._device = transport, transport.device.torch_device
        self._dtypes, self._dtype = dtypes, dtypes[transport.rank]

    @abstractmethod
    def send(self, message: Message, shape: tuple[int, ...], peer: int) -> list[Transfer]: ...

    @abstractmethod
    def receive(self, shape: tuple[int, ...], peer: int) -> Arrival: ...


class StaticChannel(Channel):
    """It carries one tensor whose shape both ends know, and nothing else."""

    def send(self, message: Message, shape: tuple[int, ...], peer: int) -> list[Transfer]:
        (tensor,) = message if isinstance(message, tuple) else (message,)
        if not isinstance(tensor, Tensor):
            tensor = torch.zeros(shape, dtype=self._dtype, device=self._device)
        return [self.transport.send(tensor.detach().contiguous(), peer)]

    def receive(self, shape: tuple[int, ...], peer: int) -> Arrival:
        transfer = self.transport.receive(torch.empty(shape, dtype=self._dtypes[peer], device=self._device), peer)
        return lambda: transfer.wait().to(self._dtype)


class DynamicChannel(Channel):
    """It carries any tensors, after a header with their shapes. That goes between the hosts, so no card waits."""

    def send(self, message: Message, shape: tuple[int, ...], peer: int) -> list[Transfer]:
        leaves, form = tree_flatten(message)
        entries = [None if each is None else [each.shape, str(each.dtype)[6:], each.requires_grad] for each in leaves]
        with on_host():
            text = pickle.dumps((form.unflatten(list(range(len(leaves)))), entries))
            if len(text) > _HEADER_BYTES:
                raise UserError(f"A layer passes on {len(leaves)} tensors, too many to send. Stack some of them.")
            header = torch.frombuffer(bytearray(text.ljust(_HEADER_BYTES)), dtype=torch.uint8)
        filled = (each.detach().contiguous() for each in leaves if each is not None and each.numel())
        first = self.transport.send(header, peer, between_hosts=True)
        return [first, *(self.transport.send(_as_bytes(each), peer) for each in filled)]

    def receive(self, shape: tuple[int, ...], peer: int) -> Arrival:
        with on_host():
            header = self.transport.receive(torch.empty(_HEADER_BYTES, dtype=torch.uint8), peer, between_hosts=True)
            form, entries = pickle.loads(header.wait().numpy().tobytes())
        tensors = [
            entry and torch.empty(entry[0], dtype=getattr(torch, entry[1]), device=self._device) for entry in entries
        ]
        transfers = [
            self.transport.receive(_as_bytes(each), peer) for each in tensors if each is not None and each.numel()
        ]

        def leaf(index: int) -> Tensor | None:
            if (tensor := tensors[index]) is None:
                return None
            # What autocast made in the sender's type, this rank's autocast would have made in its own.
            is_autocast = tensor.dtype == self._dtypes[peer] != torch.float32
            return (tensor.to(self._dtype) if is_autocast else tensor).requires_grad_(entries[index][2])

        def arrive() -> Message:
            for transfer in transfers:
                transfer.wait()
            return tree_map(leaf, form)

        return arrive


def _as_bytes(tensor: Tensor) -> Tensor:
    """Views it as bytes, since NCCL has no booleans or 16-bit integers. One element can have any stride."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
