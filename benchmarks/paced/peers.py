"""Runs torch's pipeline schedules on paced devices. Each stage is one small layer with the time of all its units."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleZBVZeroBubble, schedules

from benchmarks.paced.device import PacedDevice
from benchmarks.paced.links import PacedWorld
from benchmarks.paced.rates import Passes
from benchmarks.paced.workers import Update, on_workers
from mpipe.distributed.world import RankInfo

Order = list[tuple[str, int]]
"""One rank's passes, each with its stage."""


class Pipeline(NamedTuple):
    """With twice as many stages as ranks it is a V, which runs ZBV. Any other runs 1F1B."""

    stages: list[Passes]
    sends: list[float]
    """The seconds of a transfer between each rank and the next."""
    after: list[float]
    """By rank, the seconds of the tied matrix's all-reduce and of the optimizer's step."""
    micro_batches: int

    def rank_of(self, stage: int) -> int:
        return min(stage, 2 * len(self.after) - 1 - stage)


def paced_update(pipeline: Pipeline) -> tuple[Update, list[Order]]:
    views, orders = zip(*on_workers(len(pipeline.after), partial(_run_rank, pipeline)))
    return Update.of_ranks(views), list(orders)


def _run_rank(pipeline: Pipeline, rank_info: RankInfo, store: dist.Store) -> tuple[Update, Order]:
    device, rank, order, count = PacedDevice(rank_info.rank), rank_info.rank, Order(), len(pipeline.stages)
    world = PacedWorld(rank_info, store, device, [0] * rank_info.size)  # No two of its pairs share the network.

    def take_time(stage: int, kind: str) -> None:
        device.compute(kind, getattr(pipeline.stages[stage], kind))
        order.append((kind, stage))

    own = [index for index in range(count) if pipeline.rank_of(index) == rank]
    stages = [PipelineStage(_Layer(partial(take_time, index)), index, count, torch.device("cpu")) for index in own]
    options: Any = (pipeline.micro_batches, nn.functional.mse_loss)
    schedule = Schedule1F1B(stages[0], *options) if len(own) == 1 else ScheduleZBVZeroBubble(list(stages), *options)
    samples = torch.ones(pipeline.micro_batches, 1)

    def update() -> int:
        schedule.step(*[samples][: 0 in own], target=samples if count - 1 in own else None, return_outputs=False)
        device.synchronize()
        world.barrier()  # Clipping needs every rank's gradient norm.
        device.compute("step", pipeline.after[rank])
        device.synchronize()
        return world.barrier()

    start = update()  # This one also infers the shapes.
    order.clear()
    with mock.patch.object(schedules, "_batch_p2p", partial(_paced, schedules._batch_p2p, world, pipeline.sends)):
        stop = update()
    world.work_out_times()
    return Update.between(start, stop, device), order


class _Work(NamedTuple):
    wait: Callable[[], None]


def _paced(start: Any, world: PacedWorld, sends: Sequence[float], operations: list[Any], desc: Any = None) -> list[Any]:
    """Gives each direction of a link a stream of its own."""
    paced = []
    for each in operations:
        ends = (world.rank, each.peer) if each.op is dist.isend else (each.peer, world.rank)
        paced.append(_Work(world.post(ends, sends[min(ends)], ends)))
    return [*start(operations, desc), *paced]


class _Layer(nn.Module):
    """Its weight's gradient is a branch of the graph by itself, which ZBV can defer."""

    def __init__(self, take_time: Callable[[str], None]) -> None:
        super().__init__()
        self.weight, self._take_time = nn.Parameter(torch.ones(1)), take_time

    def forward(self, x: Tensor) -> Tensor:
        self._take_time("forward")
        weight = _Timed.apply(self.weight, partial(self._take_time, "weights"))
        return _Timed.apply(x * weight, partial(self._take_time, "backward"))


class _Timed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, in_backward: Callable[[], None]) -> Tensor:
        ctx.in_backward = in_backward
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.in_backward()
        return gradient, None
