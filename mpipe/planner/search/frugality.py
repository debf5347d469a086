"""Gives up a little speed for a large saving of host RAM."""

from collections import Counter
from collections.abc import Iterable

from mpipe.planner.cost.predict import Forecast
from mpipe.utils.sizes import GIB

FRUGAL_SPEED = 0.95
"""A plan that saves RAM must keep this share of the best speed."""
# A saving is worth any speed only if it is this share of all the RAM that a plan takes, and so many bytes.
_LEAST_SHARE_SAVED, _LEAST_BYTES_SAVED = 1 / 3, GIB


def most_frugal(fastest: Forecast, candidates: Iterable[Forecast]) -> Forecast:
    """Goes through ever slower candidates, and takes each that saves enough on the one taken before."""
    best = fastest
    for each in sorted(candidates, key=lambda each: each.seconds_per_update):
        is_fast_enough = each.tokens_per_second >= FRUGAL_SPEED * fastest.tokens_per_second
        if is_fast_enough and each.disk_bytes <= best.disk_bytes and _offloaded_bytes(each) <= worthwhile_offload(best):
            best = each
    return best


def worthwhile_offload(forecast: Forecast) -> int:
    """Returns the most that a slower plan may offload on a machine. It is below zero if there is too little to save."""
    if forecast.plan.uses_disk:
        return -1  # What it saved in RAM would go to the disk.
    return _offloaded_bytes(forecast) - max(int(_LEAST_SHARE_SAVED * forecast.host_bytes), _LEAST_BYTES_SAVED)


def _offloaded_bytes(forecast: Forecast) -> int:
    by_machine = Counter[int]()
    for device, rank in zip(forecast.costs.profile.devices, forecast.ranks):
        by_machine[device.machine] += rank.offloaded_bytes
    return max(by_machine.values())
