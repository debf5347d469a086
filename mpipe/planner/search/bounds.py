"""What no plan on some ranks can do better than, whatever its stages, shares and replicas."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from mpipe.config.settings import Precision
from mpipe.model import Model
from mpipe.planner.cost.costs import Costs
from mpipe.planner.cost.profile import DeviceProfile
from mpipe.planner.cost.workload import StateBytes, Workload


@lru_cache(maxsize=4)
def state_bytes(workload: Workload, precision: Precision) -> StateBytes:
    """Remembers it, since it takes a pass over every tensor."""
    return workload.state_bytes(precision)


def least_offloaded_bytes(costs: Costs, ranks: Sequence[int]) -> int:
    """Returns how much of one copy of the state these ranks cannot hold."""
    devices = [costs.profile.devices[rank] for rank in ranks]
    state = min(sum(state_bytes(costs.workload, precision)) for precision in {each.precision for each in devices})
    return max(state - sum(each.budget_bytes for each in devices), 0)


def offload_room(costs: Costs, ranks: Sequence[int], with_disk: bool) -> int:
    devices, disks = costs.profile.devices, costs.profile.disks if with_disk else {}
    machines = {devices[rank].machine for rank in ranks if devices[rank].host}
    return sum(costs.host_room(each) + (disks[each].room if each in disks else 0) for each in machines)


class LeastSeconds:
    """A bound on the update: every rank always computes, at its best rate, and then all share the optimizer's step."""

    def __init__(self, costs: Costs, may_offload: bool) -> None:
        self._costs, self._may_offload, model = costs, may_offload, costs.model
        by_kind = {device.kind: device for device in costs.profile.devices}
        seconds = {kind: _seconds_per_sample(device, model) for kind, device in by_kind.items()}
        self._seconds = np.array([seconds[device.kind] for device in costs.profile.devices])
        self._parameters = model.count_parameters(trained_only=True)

    def __call__(self, ranks: Sequence[int]) -> float:
        """Returns infinity if they cannot hold the state, or run some unit."""
        costs, seconds = self._costs, self._seconds[list(ranks)]
        room = offload_room(costs, ranks, with_disk=True) if self._may_offload else 0
        if least_offloaded_bytes(costs, ranks) > room or np.isinf(seconds).all(0).any():
            return math.inf
        # The busiest rank takes no less than any weighted mean of all, and each unit adds least to that on some rank.
        weights = 1 / np.maximum(np.where(np.isinf(seconds), seconds.min(0), seconds).sum(1), 1e-12)
        compute = costs.workload.samples * (weights[:, None] * seconds).min(0).sum() / weights.sum()
        steps = [_least_step_seconds(costs.profile.devices[rank]) for rank in ranks]
        return float(compute) + (self._parameters / sum(1 / each for each in steps) if all(steps) else 0.0)


def _seconds_per_sample(device: DeviceProfile, model: Model) -> list[float]:
    """Returns by cost key the least time for all of its units, at any size of micro-batch and in any shares."""
    least = dict.fromkeys(model.key_counts, math.inf)
    for (key, size, width, _), cost in device.costs.items():
        if key in least:
            part = width / len(model.whole.along(model.examples[key].axis))
            least[key] = min(least[key], (cost.forward_seconds + cost.backward_seconds) / (size * part))
    return [count * least[key] for key, count in model.key_counts.items()]


def _least_step_seconds(device: DeviceProfile) -> float:
    return min(device.step_seconds("resident"), device.step_seconds("optimizer"), device.step_seconds("streamed"))
