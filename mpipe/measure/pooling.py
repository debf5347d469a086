"""Devices of one kind whose timings differ by less than their own scatter are taken to be equally fast.

A split made to suit that difference would suit only the moment at which it was measured.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from mpipe.planner.cost.profile import DeviceProfile, UnitCost

_MOST_SCATTER = 0.25


def pool_timings(devices: Sequence[DeviceProfile]) -> list[DeviceProfile]:
    pools: list[list[DeviceProfile]] = []
    for device in devices:
        if pool := next((pool for pool in pools if _is_alike(pool[0], device)), None):
            pool.append(device)
        else:
            pools.append([device])
    pooled = {device: each for pool in pools for device, each in zip(pool, _averaged(pool))}
    return [pooled[device] for device in devices]


def _is_alike(one: DeviceProfile, other: DeviceProfile) -> bool:
    common = [probe for probe in one.costs if probe in other.costs]
    faster, slower = sorted(sum(sum(each.costs[probe][:2]) for probe in common) for each in (one, other))
    scatter = min(one.jitter + other.jitter, _MOST_SCATTER)
    is_of_a_kind = (one.name, one.precision, one.kernels) == (other.name, other.precision, other.kernels)
    return is_of_a_kind and slower < (1 + scatter) * faster


def _averaged(pool: Sequence[DeviceProfile]) -> Iterator[DeviceProfile]:
    """Yields the devices with their mean times, and each with its own bytes."""
    seconds = {
        probe: tuple(map(fmean, zip(*(device.costs[probe][:2] for device in pool if probe in device.costs))))
        for probe in {probe for device in pool for probe in device.costs}
    }
    for device in pool:
        costs = {probe: UnitCost._make((*seconds[probe], *cost[2:])) for probe, cost in device.costs.items()}
        yield replace(device, costs=costs)
