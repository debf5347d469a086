"""Which devices the search may take for one another, so that it works out each table and pipeline once."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from mpipe.planner.cost.costs import Costs
from mpipe.planner.cost.profile import DeviceProfile
from mpipe.planner.plan import DeviceGroup

# Equal cards differ a little in what the driver and NCCL take. So few are searched quickly even as unlike ones.
_NEARLY_EQUAL, _FEW = 0.99, 4


def device_likeness(device: DeviceProfile) -> Hashable:
    return device.kind, device.budget_bytes - device.fixed_bytes


def link_likeness(ranks: Sequence[int], costs: Costs) -> int:
    """Tells NVLink from PCIe, and mostly not one measurement of a link from another."""
    own = tuple(ranks)
    return round(math.log2(costs.slowest_link(own, own).bytes_per_second)) if len(own) > 1 else 0


def likeness(shards: DeviceGroup, costs: Costs) -> Hashable:
    """Returns a value that is equal for device groups that compute and hold the same, over like links."""
    ranks = [shard.rank for shard in shards]
    devices = [costs.profile.devices[rank] for rank in ranks]
    widths = [tuple(map(len, shard.share)) for shard in shards]
    machines = [device.machine - devices[0].machine for device in devices]
    return tuple(zip(map(device_likeness, devices), widths, machines)), link_likeness(ranks, costs)


def with_equal_budgets(costs: Costs) -> Costs:
    """Gives cards of a kind whose room is nearly equal the least of it. What fits those fits the real ones."""
    devices = list(costs.profile.devices)
    rooms = [device.budget_bytes - device.fixed_bytes for device in devices]
    tightest: dict[Hashable, int] = {}
    for rank in sorted(range(len(devices)), key=rooms.__getitem__) if len(devices) > _FEW else ():
        device = devices[rank]
        other = tightest.setdefault(device.kind, rank)
        if device.is_cpu or rooms[other] < _NEARLY_EQUAL * rooms[rank]:
            tightest[device.kind] = rank
        elif rooms[other] < rooms[rank]:
            devices[rank] = replace(
                device, budget_bytes=devices[other].budget_bytes, fixed_bytes=devices[other].fixed_bytes
            )
    if devices == list(costs.profile.devices):
        return costs
    return costs.with_profile(replace(costs.profile, devices=devices))
