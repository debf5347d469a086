"""What a model needs kept across an update, beside its weights and optimizer state."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor

from mpipe.distributed.world import World
from mpipe.hardware.meter import on_host
from mpipe.model import Model


class UpdateState:
    def __init__(self, model: Model, tensors: Mapping[str, Tensor], world: World) -> None:
        self._world, self._counts_steps, self._with_gradient = world, not model.is_static, set[str]()
        self.steps: dict[str, int] = {}
        """Each parameter's steps, if one can lack a gradient. As in torch, it then gets no decay, momentum or count."""
        for name, tensor in tensors.items():
            if self._counts_steps and tensor.requires_grad:
                tensor.register_post_accumulate_grad_hook(partial(_note, self._with_gradient, name))
        stateful = (unit for unit in model.units.values() if unit.keeps_state)
        changing = {spec.name for unit in stateful for spec in unit.tensors if spec.buffer_type}
        self._buffers, self._before = [tensors[name] for name in tensors if name in changing], list[Tensor]()

    def begin_update(self) -> None:
        self._with_gradient.clear()
        with on_host():
            self._before = [buffer.to("cpu", copy=True) for buffer in self._buffers]

    def drop_update(self) -> None:
        for buffer, before in zip(self._buffers, self._before):
            buffer.copy_(before)

    def count_step(self) -> dict[str, int] | None:
        """Returns the next step of each parameter with a gradient on any rank, or None if all step alike."""
        if not self._counts_steps:
            return None
        names = sorted(set[str]().union(*self._world.gather(self._with_gradient)))
        stepping = {name: self.steps.get(name, 0) + 1 for name in names}
        self.steps |= stepping
        return stepping


def _note(names: set[str], name: str, _: Tensor) -> None:
    names.add(name)
