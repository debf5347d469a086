"""How much of the cards' summed speed a plan reaches, and how it compares with torch's schedules."""

from collections.abc import Sequence

from benchmarks.paced.cases import Case
from benchmarks.paced.ours import paced_update
from benchmarks.paced.rates import Rates
from benchmarks.paced.splits import best_split
from benchmarks.paced.timeline import LEGEND, draw
from benchmarks.paced.workers import Update
from benchmarks.runs import print_header, print_row
from mpipe.planner.cost.predict import Forecast
from mpipe.planner.plan import Shard


def paced(planned: Forecast) -> Update:
    return paced_update(planned.plan, Rates(planned.costs.profile, planned.costs.workload))


def report(cases: Sequence[Case], sample_counts: Sequence[int], with_timelines: bool) -> None:
    columns = ("Samples", "Tokens/s", "Of the solo speeds", "Of the units' rates", "Against 1F1B", "Against ZBV")
    print_header("Simulated", *columns)
    drawings = [LEGEND]
    for case in cases:
        for samples in sample_counts:
            planned = case.planned(samples)
            update, rates = paced(planned), Rates(planned.costs.profile, planned.costs.workload)
            speed, ceiling = samples / update.seconds, _unit_rates(rates)
            peers = (best_split(rates, is_v) for is_v in (False, True))
            ratios = [f"{peer[1].seconds / update.seconds:.2f}" if peer else "does not fit" for peer in peers]
            shares = (f"{speed / each:.3f}" for each in (_solo_speeds(case, samples) or ceiling, ceiling))
            print_row(case.name, samples, f"{rates.workload.tokens / update.seconds:,.0f}", *shares, *ratios)
            labels = [device.label for device in rates.profile.devices]
            drawings += [f"\n{case.name}, {samples} samples, {update.seconds:.3f} s", *draw(update, labels)]
    if with_timelines:
        print("", *drawings, sep="\n")


def _solo_speeds(case: Case, samples: int) -> float | None:
    """Returns the summed samples per second of each card's own plan, or None if no card can hold the model's state."""
    cards = case.devices.replace(";", ",").split(",")
    plans = {card: case._replace(devices=card).planned(samples) for card in dict.fromkeys(cards)}
    if all(
        sum(each.costs.workload.state_bytes(each.costs.profile.devices[0].precision)) > each.ranks[0].budget_bytes
        for each in plans.values()
    ):
        return None
    speeds = {card: samples / paced(planned).seconds for card, planned in plans.items()}
    return sum(speeds[card] for card in cards)


def _unit_rates(rates: Rates) -> float:
    """Returns the summed samples per second with unlimited memory, the best micro-batch size and no optimizer."""
    model = rates.workload.model

    def rate(rank: int, size: int) -> float:
        return size / sum(sum(rates.passes(Shard(rank, model.whole), unit, size)) for unit in model.units.values())

    ranks, sizes = range(len(rates.profile.devices)), rates.profile.micro_batch_sizes
    return sum(max(rate(rank, size) for size in sizes) for rank in ranks)
