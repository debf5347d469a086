"""What a user's layers need kept between updates, beside their weights."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor

from mpipe.distributed.world import World
from mpipe.hardware.meter import on_host
from mpipe.model.sequential.description import SequentialModel


class LayerState:
    def __init__(self, stack: SequentialModel, tensors: Mapping[str, Tensor], world: World) -> None:
        self._world = world
        self._own = set[str]()
        self.steps: dict[str, int] = {}
        """By parameter. As in torch, one without a gradient sits an update out: no decay, momentum or count."""
        for name, tensor in tensors.items():
            if tensor.requires_grad:
                tensor.register_post_accumulate_grad_hook(partial(_note, self._own, name))
        changing = {
            held.name for layer in stack.layers if layer.keeps_state for held in layer.tensors if held.buffer_type
        }
        self._buffers, self._before = [tensors[name] for name in tensors if name in changing], list[Tensor]()

    def begin_update(self) -> None:
        self._own.clear()
        with on_host():
            self._before = [buffer.to("cpu", copy=True) for buffer in self._buffers]

    def drop_update(self) -> None:
        for buffer, before in zip(self._buffers, self._before):
            buffer.copy_(before)

    def count_step(self) -> dict[str, int]:
        """The step that each parameter with a gradient on any rank is now to take."""
        stepping = {
            name: self.steps.get(name, 0) + 1 for name in sorted(set[str]().union(*self._world.gather(self._own)))
        }
        self.steps |= stepping
        return stepping


def _note(names: set[str], name: str, _: Tensor) -> None:
    names.add(name)
