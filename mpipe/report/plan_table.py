"""A plan as people read it."""

from collections.abc import Sequence
from itertools import groupby

from mpipe.model.model import Model
from mpipe.planner.cost.costs import Costs
from mpipe.planner.cost.predict import Forecast, Memory
from mpipe.planner.plan import Plan, Replica, Residency, Shard
from mpipe.utils.sizes import format_bytes


def describe_plan(plan: Plan, forecast: Forecast, costs: Costs) -> str:
    workload, devices = costs.workload, costs.profile.devices
    work = [
        [
            "rank",
            "device",
            "type",
            "replica",
            "units",
            "share",
            "recomputed",
            "offloaded",
            "deferred",
            "loss chunk",
            "busy",
        ]
    ]
    memory = [["rank", "peak", "budget", *Memory._fields, "on the host"]]
    for rank, (device, predicted) in enumerate(zip(devices, forecast.ranks)):
        own = [(replica, stage, shard) for replica, stage, shard in plan.placements() if shard.rank == rank]
        name = [str(rank), f"{device.label} ({device.name})", device.precision]
        if not own:
            work.append([*name, "", "none: left out", "", "", "", "", "", ""])
            continue
        replica, first, shard = own[0]
        units = [unit for _, stage, _ in own for unit in stage.units]
        recomputed = sum(len(stage.recompute) for _, stage, _ in own)
        number = str(plan.replicas.index(replica)) if len(plan.replicas) > 1 else ""
        share = _share(shard) if shard.share != workload.model.whole else ""
        spans = _spans(units, list(workload.model.units))
        work.append(
            [
                *name,
                number,
                spans,
                share,
                f"{recomputed} of {len(units)}",
                _offloaded(plan.residency(rank)),
                str(first.deferred or ""),
                str(shard.loss_chunk or ""),
                f"{predicted.busy:.0%}",
            ]
        )
        sizes = map(format_bytes, (predicted.peak_bytes, predicted.budget_bytes, *predicted.memory))
        memory.append([str(rank), *sizes, format_bytes(predicted.offloaded_bytes) * (predicted.offloaded_bytes > 0)])

    cuts = dict.fromkeys(
        _cut(replica, samples) for replica, samples in zip(plan.replicas, plan.split(workload.samples))
    )
    source = "Estimated from the catalogue, not measured" if costs.profile.estimated else "Predicted from measurements"
    count, tokens = workload.samples, workload.samples * workload.tokens_per_sample
    update = (
        f"{count:,} batch{'es' * (count > 1)}, {tokens:,} samples"
        if not costs.model.cuts_batches
        else f"{count:,} sample{'s' * (count > 1)}, {tokens:,} tokens, "
        f"{'each replica running' if len(plan.replicas) > 1 else 'run as'} {' or '.join(cuts)}"
    )
    if not costs.model.cuts_batches and count < 2 * len(devices) > 2:
        update += ". Batches are not cut, so with a lower batch_size and a higher update_freq the devices wait less"
    return "\n".join(
        [
            f"{_parameters(workload.model)}. An update is {update}.",
            "",
            *table(work),
            "",
            *table(memory),
            "",
            f"{source}: {forecast.tokens_per_second:,.0f} {workload.model.counted}/s, "
            f"{forecast.seconds_per_update:.3g} s an update, "
            f"{format_bytes(forecast.host_bytes)} of host memory.",
        ]
    )


def _cut(replica: Replica, samples: int) -> str:
    count = replica.micro_batches(samples)
    return (
        f"{count} micro-batch{'es' * (count != 1)} of {replica.micro_batch_size}"
        + f" in groups of {replica.group_size}" * (replica.group_size > 1)
    )


def _parameters(architecture: Model) -> str:
    every, trained = architecture.count_parameters(), architecture.count_parameters(trained_only=True)
    return f"{every:,} parameters" + f", of which {trained:,} learn" * (trained < every)


def _offloaded(residency: Residency) -> str:
    counts = zip(map(len, residency), ("optimizer", "streamed"))
    return ", ".join(f"{count} {place}" for count, place in counts if count)


def _share(shard: Shard) -> str:
    return f"{len(shard.share.kv_heads)} heads, {len(shard.share.ffn)} ffn, {len(shard.share.vocab)} vocab"


def _spans(units: Sequence[str], model: Sequence[str]) -> str:
    runs = [list(run) for held, run in groupby(model, set(units).__contains__) if held]
    return ", ".join(run[0] if len(run) == 1 else f"{run[0]} .. {run[-1]}" for run in runs)


def table(rows: list[list[str]]) -> list[str]:
    """Columns that no row fills are dropped."""
    columns = [column for column in zip(*rows) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["  ".join(cells).rstrip() for cells in zip(*padded)]
