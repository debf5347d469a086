"""Tells a run of `mpipe.fit` from that of another script, which the same `save_dir` must not resume."""

import math

import torch
from torch import Tensor

from mpipe.checkpoint.manifest import Experiment
from mpipe.data.batching.collated import Collate, CollatedBatch, Dataset, Draw
from mpipe.hardware.meter import on_host
from mpipe.model import tensors_of
from mpipe.model.sequential.layers import Layers, Loss

_BATCHES = 4
_TOLERANCE = 1e-6


def describe_experiment(
    layers: Layers, loss: Loss, data: Dataset, collate: Collate | None, batch_size: int
) -> Experiment:
    """Leaves the weights out, since a script that sets no seed makes other ones each time."""
    count = min(_BATCHES * batch_size, len(data))
    spread = [index * len(data) // count for index in range(count)]
    draws = [
        Draw(spread[start : start + batch_size], 0) for start in range(0, max(count - batch_size, 0) + 1, batch_size)
    ]

    def sums() -> list[tuple[float, float]]:
        pairs = (batch.load() for batch in CollatedBatch(data, collate, draws).cut(1))
        return [_weighted_sum(tensor) for pair in pairs for part in pair for tensor in tensors_of(part)]

    with on_host():
        # What differs between two loads comes from a generator of the data's own, and says nothing.
        steady = [one if one == other and math.isfinite(one[1]) else None for one, other in zip(sums(), sums())]
    name = getattr(loss, "__name__", type(loss).__name__)
    return Experiment(modules=layers.module_classes, loss=name, batch_size=batch_size, data=steady)


def changes_between(before: Experiment, now: Experiment) -> list[str]:
    changes = [
        f"layer.{index} was {then} and is now {own}"
        for index, (then, own) in enumerate(zip(before.modules, now.modules))
        if then != own
    ][:1]
    if len(before.modules) != len(now.modules):
        changes.append(f"there were {len(before.modules)} layers and are now {len(now.modules)}")
    if before.loss != now.loss:
        changes.append(f"the loss was {before.loss} and is now {now.loss}")
    # Another processor may round what the data set computes differently.
    pairs = ((then, own) for then, own in zip(before.data, now.data) if then and own)
    if len(before.data) != len(now.data) or any(abs(then[0] - own[0]) > _TOLERANCE * then[1] for then, own in pairs):
        changes.append("the data has other values (if it is drawn at random, call torch.manual_seed first)")
    return changes


def _weighted_sum(tensor: Tensor) -> tuple[float, float]:
    """Gives each place a weight of its own, so that the same values in another order give another sum."""
    values = tensor.detach().cpu().flatten()
    values = (torch.view_as_real(values).flatten() if values.is_complex() else values).double().nan_to_num(0, 0, 0)
    weights = torch.arange(1, len(values) + 1, dtype=torch.float64).sin_()
    return float(values @ weights), float(values.norm())
