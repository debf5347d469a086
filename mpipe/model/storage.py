"""How each tensor of a parameter is stored: a format, which says how it is encoded, and a tier, which says where."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from mpipe.hardware.disk import ScratchFile
from mpipe.hardware.meter import on_host
from mpipe.model.spec import TensorSpec
from mpipe.utils.sizes import MIB


@dataclass(frozen=True)
class Format:
    """An encoding of a tensor's elements. The planner counts `nbytes`, and the runtime allocates `zeros`."""

    dtype: torch.dtype

    def nbytes(self, elements: int) -> int:
        return elements * self.dtype.itemsize

    def zeros(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=device)


FP32 = Format(torch.float32)


class Tier(NamedTuple):
    """A place for tensors."""

    device: torch.device | None
    """None: the rank's own device."""
    scope: Callable[[], AbstractContextManager[object]]
    """Tensors that are made in this scope count against the tier's memory."""


DEVICE, HOST = Tier(None, nullcontext), Tier(torch.device("cpu"), on_host)
DISK = Tier(torch.device("meta"), on_host)


class Storage(NamedTuple):
    format: Format
    tier: Tier

    def zeros(self, shape: tuple[int, ...], rank_device: torch.device, disk: ScratchFile | None = None) -> Tensor:
        if self.tier is DISK:
            assert disk
            return disk.zeros(shape, self.format.dtype)
        with self.tier.scope():
            return self.format.zeros(shape, self.tier.device or rank_device)


class Tiers(NamedTuple):
    """Where a unit's tensors stay between uses."""

    weights: Tier
    """The gradients stay with them."""
    optimizer: Tier


Place = Literal["resident", "optimizer", "streamed", "disk_optimizer", "streamed_disk_optimizer", "disk"]
TIERS: dict[Place, Tiers] = {
    "resident": Tiers(DEVICE, DEVICE),
    "optimizer": Tiers(DEVICE, HOST),
    "streamed": Tiers(HOST, HOST),
    "disk_optimizer": Tiers(DEVICE, DISK),
    "streamed_disk_optimizer": Tiers(HOST, DISK),
    "disk": Tiers(DISK, DISK),
}
PLACES = {tiers: place for place, tiers in TIERS.items()}
STAGED = [place for place, tiers in TIERS.items() if tiers.optimizer is DISK or tiers.weights is not tiers.optimizer]
"""The host updates these through staging buffers."""
BOUNCE_BYTES = 8 * MIB
"""Weights and gradients pass between the disk and the device through a pinned buffer of at most this size."""
PREFETCH_BUFFERS = 2
"""Streamed units take turns in so many buffers on the device."""


class ParameterStorage(NamedTuple):
    """The storage of each tensor of one parameter. None marks those that it does not have."""

    weight: Storage
    gradient: Storage | None = None
    master: Storage | None = None
    state: Storage | None = None
    """The update rule may choose another format for any of its tensors."""


class Formats(NamedTuple):
    """The formats that one rank uses."""

    weight: Format = FP32
    gradient: Format = FP32
    master: Format = FP32
    """The most exact copy of the weights, which checkpoints store. It is a tensor of its own if `weight` differs."""

    def storage(self, spec: TensorSpec, place: Place = "resident") -> ParameterStorage:
        weights, optimizer = TIERS[place]
        if spec.buffer_type:
            return ParameterStorage(Storage(Format(getattr(torch, spec.buffer_type)), weights))
        if not spec.trained:
            return ParameterStorage(Storage(FP32 if spec.stays_fp32 else self.weight, weights))
        weight = Storage(self.weight, weights)
        master = None if self.master == self.weight else Storage(self.master, optimizer)
        return ParameterStorage(weight, Storage(self.gradient, weights), master, Storage(FP32, optimizer))
