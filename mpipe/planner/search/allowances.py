"""Shares each machine's RAM and disk among its ranks, so that the search can take each stage by itself.

Once every device is full, moving a cut only moves offloaded bytes from one rank to another. So nearly any
shares fit if some do, and those that suit an even load are the ones to try.
"""

from collections import defaultdict
from collections.abc import Sequence

from mpipe.planner.cost.costs import Costs
from mpipe.planner.search.bounds import state_bytes
from mpipe.planner.search.layouts import Layouts
from mpipe.planner.search.offload_levels import Allowance

Allowances = tuple[Allowance, ...]
"""By rank."""


def ram_allowances(costs: Costs) -> list[Allowances]:
    """Returns first each machine's whole room for every rank, then shares of it that add up."""
    rooms, state = _ram(costs), sum(state_bytes(costs.workload, costs.profile.devices[0].precision))
    shares = (_shared(rooms, weights, costs) for weights in (_needs(state, costs), [1.0] * len(rooms)))
    return [tuple(map(Allowance, sizes)) for sizes in (rooms, *dict.fromkeys(shares))]


def frugal_allowances(costs: Costs, most_bytes: int) -> Allowances:
    """Returns shares that add up to no more than so many bytes of each machine's RAM."""
    state = sum(state_bytes(costs.workload, costs.profile.devices[0].precision))
    rooms = [min(room, most_bytes) for room in _ram(costs)]
    return tuple(map(Allowance, _shared(rooms, _needs(state, costs), costs)))


def disk_allowances(costs: Costs, weights_to_disk: bool) -> list[Allowances]:
    """Returns shares that add up. RAM follows the weights and gradients, since those gain most from it."""
    devices, state = costs.profile.devices, state_bytes(costs.workload, costs.profile.devices[0].precision)
    disks = [disk.room if device.host and (disk := costs.disk(rank)) else 0 for rank, device in enumerate(devices)]
    even = [1.0] * len(devices)
    found = []
    for of_ram, of_disk in ((_needs(state.weights + state.gradients, costs), _needs(sum(state), costs)), (even, even)):
        shares = zip(_shared(_ram(costs), of_ram, costs), _shared(disks, of_disk, costs))
        found.append(tuple(Allowance(ram, disk, weights_to_disk) for ram, disk in shares))
    return list(dict.fromkeys(found))


def _ram(costs: Costs) -> tuple[int, ...]:
    return tuple(costs.host_room(device.machine) if device.host else 0 for device in costs.profile.devices)


def _needs(state: int, costs: Costs) -> list[float]:
    """Returns what each device could not hold, if it had a part of so many bytes that suits its speed."""
    devices, speeds = costs.profile.devices, Layouts(costs).speeds
    return [
        max(state * speed / sum(speeds) - 0.7 * device.budget_bytes, 0.01 * state / len(devices))
        for device, speed in zip(devices, speeds)
    ]


def _shared(rooms: Sequence[int], weights: Sequence[float], costs: Costs) -> tuple[int, ...]:
    devices, totals = costs.profile.devices, defaultdict[int, float](float)
    for device, weight in zip(devices, weights):
        totals[device.machine] += weight * bool(device.host)
    return tuple(room and int(room * w / totals[device.machine]) for room, w, device in zip(rooms, weights, devices))
