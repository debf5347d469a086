"""One rank's part of a model laid out by a plan. Every rank calls the same methods in the same order."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from mpipe.config.settings import Precision
from mpipe.data.batching.collated import Batches
from mpipe.data.batching.samples import Batch, Samples
from mpipe.distributed.gradient_reduction import GradientReduction
from mpipe.distributed.tensor_parallel import TensorParallelGroup
from mpipe.distributed.transport import Transport
from mpipe.distributed.world import World
from mpipe.hardware.device import DTYPES, Device
from mpipe.hardware.kernels import Kernels
from mpipe.hardware.meter import on_host
from mpipe.model.decoder.decoding import Cache
from mpipe.model.decoder.units import share_rotary_table
from mpipe.model.parallel_group import ParallelGroup
from mpipe.model.sequential.description import SequentialModel
from mpipe.model.spec import Share
from mpipe.optim.slot import Step
from mpipe.planner.cost.profile import Workload
from mpipe.planner.cost.simulate import Span
from mpipe.planner.ownership import pieces
from mpipe.planner.plan import Plan, Replica
from mpipe.planner.schedule import lead
from mpipe.runtime.executor import Executor
from mpipe.runtime.stage import Pass
from mpipe.runtime.state.optimizer import RankOptimizer
from mpipe.runtime.state.parameters import Parameters
from mpipe.runtime.state.prefetch import AnyUnit
from mpipe.runtime.state.update_state import LayerState
from mpipe.utils.seeds import derive_seed

Progress = Callable[[float], None]


@dataclass(frozen=True)
class Gradients:
    """What all ranks know once an update's gradients are in."""

    loss: float
    """Nats a token."""
    norm: float
    factor: float
    """Turns the stored gradients into those of `loss`."""
    non_finite_ranks: Sequence[int]


def _share_of_each(batch: Batch | Batches) -> float:
    """Returns one token's weight in the mean. A batch in which none counts has a loss and gradients of zero."""
    return 1 / max(batch.token_count, 1)


def _ignore(_: object) -> None:
    pass


class Engine:
    def __init__(
        self,
        plan: Plan,
        workload: Workload,
        build_unit: Callable[[str, Share, torch.dtype, Kernels, ParallelGroup], AnyUnit],
        precisions: Sequence[Precision],
        world: World,
        transport: Transport,
        device: Device,
        should_stop: Callable[[], bool],
    ) -> None:
        """The plan's routes must be open. Nothing here talks to another rank."""
        self._plan, self._workload, self._world, self._transport = plan, workload, world, transport
        self._device, self._shares = device, plan
        precision, dtypes = precisions[world.rank], [DTYPES[precision] for precision in precisions]
        self.pieces = pieces(plan, workload.architecture)

        self._replica: Replica | None = None
        units: dict[int, list[AnyUnit]] = {}
        for replica, stage, shard in plan.placements():
            if shard.rank == world.rank:
                self._replica = replica
                partners = TensorParallelGroup(transport, stage.ranks) if len(stage.shards) > 1 else ParallelGroup()
                kernels = device.traits.kernels(precision, shard.loss_chunk)
                built = [build_unit(name, shard.share, DTYPES[precision], kernels, partners) for name in stage.units]
                units[replica.stages.index(stage)] = built
        self.units = [unit for own in units.values() for unit in own]
        share_rotary_table(self.units, workload.tokens_per_sample, device.torch_device)
        gradient_dtype, residency = DTYPES[workload.gradient_precision(precision)], plan.residency(world.rank)
        stored, model = [DTYPES[workload.weight_precision(each)] for each in precisions], workload.architecture
        self.parameters = Parameters(self.units, device, stored[world.rank], gradient_dtype, residency)
        self.layer_state = (
            LayerState(model, self.parameters.by_name, world) if isinstance(model, SequentialModel) else None
        )
        prefetcher = self.parameters.prefetcher
        self._executor = (
            Executor(self._replica, model, units, prefetcher, transport, device, dtypes, should_stop)
            if self._replica
            else None
        )
        owned = [piece for piece in self.pieces if piece.owner == world.rank]
        self.parameters.own(owned, workload.optimizer, DTYPES[workload.master_precision(precision)])
        self._sharing = GradientReduction(
            self.pieces,
            self.parameters.weight,
            self.parameters.gradient,
            transport,
            device,
            stored,
            workload.bucket_elements,
        )
        self._optimizer = RankOptimizer(self.parameters.slots_by_place(), workload, device)

    def rehearse(self) -> None:
        """Fill this rank's pipeline with the largest micro-batches, before the weights are loaded.

        Nothing is sent, so a rank that runs out of memory leaves no other waiting for it. A user's layers
        cannot run on zeros, and have each run on this device with real values.
        """
        if not (replica := self._replica) or not self._executor or self.layer_state:
            return
        samples = self._plan.split(self._workload.samples)[self._plan.replicas.index(replica)]
        later = len(replica.stages) - 1 - [self._world.rank in stage.ranks for stage in replica.stages].index(True)
        groups = lead(later, replica.overlap) + max(
            len(replica.stages) > 1, *(each.deferred for each in replica.stages)
        )
        samples, length = (
            min(samples, groups * replica.group_size * replica.micro_batch_size),
            self._workload.tokens_per_sample,
        )
        batch = Batch(Samples(np.zeros(samples * length + 1, np.int32), length), range(samples))
        passes = [Pass(micro, seed=0) for micro in batch.cut(replica.micro_batch_size)]
        with self._transport.muted():
            self._executor.run(passes, self._workload.learns, _ignore, _ignore)

    def compute_gradients(
        self, batch: Batch | Batches, seed: int, loss_scale: float, progress: Progress
    ) -> Gradients | None:
        """None if a rank was asked to stop before it had finished."""
        self.parameters.zero_gradients()
        if self.layer_state:
            self.layer_state.begin_update()
        loss = self._run(batch, seed, loss_scale, True, progress)
        with self._on_card("summing the gradients"):
            self._sharing.reduce_gradients()
            squared = self._optimizer.squared_gradient_norm()
        stopped, losses, squares = self._world.gather_numbers([loss is None, loss or 0.0, squared])
        if self.layer_state and (any(stopped) or not math.isfinite(sum(squares) + sum(losses))):
            self.layer_state.drop_update()
        if any(stopped):
            return None
        # The losses were summed, not averaged, so micro-batches and replicas weigh in by their tokens.
        share = _share_of_each(batch)
        non_finite = [rank for rank, square in enumerate(squares) if not math.isfinite(square)]
        return Gradients(
            sum(losses) * share, math.sqrt(sum(squares)) * share / loss_scale, share / loss_scale, non_finite
        )

    def first_not_finite(self, batch: Batch | Batches, seed: int, loss_scale: float) -> tuple[str, bool, int] | None:
        """Runs the batch again. The unit where the trouble starts, whether in the backward pass, and its rank."""
        own: set[tuple[str, bool]] = set()
        self.parameters.zero_gradients()
        self._run(batch, seed, loss_scale, True, _ignore, own)
        order = [unit for stage in self._plan.replicas[0].stages for unit in stage.units]
        passes = [*((unit, False) for unit in order), *((unit, True) for unit in reversed(order))]
        found = self._world.gather(own)
        return next(((*each, rank) for each in passes for rank, theirs in enumerate(found) if each in theirs), None)

    def collect_failures(self) -> list[tuple[Exception, str]]:
        """Returns the list to which a pass adds its error from now on. All ranks then stop with their state whole."""
        failures: list[tuple[Exception, str]] = []
        if self._executor:
            self._executor.failures = failures
        return failures

    def share_samples(self, plan: Plan) -> None:
        """Of a plan that differs in nothing else."""
        self._shares = plan

    def spans(self) -> list[Span]:
        return self._executor.spans() if self._executor else []

    def synchronize(self) -> None:
        with self._world.heartbeat.waiting("waiting for its card"):
            self._device.synchronize()

    def step(self, update: int, lr: float, gradient_factor: float, seed: int) -> None:
        self._world.heartbeat.beat("the optimizer's step")
        counts = self.layer_state.count_step() if self.layer_state else None
        self._optimizer.step(Step(update, lr, gradient_factor, derive_seed(seed, "rounding", self._world.rank), counts))
        self.broadcast_weights()

    def broadcast_weights(self) -> None:
        with self._on_card("handing out the weights"):
            self._sharing.broadcast_weights()

    def _on_card(self, action: str) -> AbstractContextManager[None]:
        """A thread that waits for its card spins, which must not pass for progress."""
        return self._world.heartbeat.waiting(action) if self._device.card else nullcontext()

    def evaluate(self, batch: Batch | Batches, progress: Progress) -> float | None:
        """Nats a token, or None if a rank was asked to stop."""
        loss = self._run(batch, 0, 1.0, False, progress)
        stopped, losses = self._world.gather_numbers([loss is None, loss or 0.0])
        return None if any(stopped) else sum(losses) * _share_of_each(batch)

    def next_logits(self, ids: Sequence[int], cache: Cache | None) -> Tensor | None:
        """On the host, for the token after these and those in the cache. None if a rank was asked to stop."""
        finished, own = True, list[Tensor]()
        if self._executor and self._replica is self._plan.replicas[0]:
            batch = Batch(Samples(np.array([*ids, 0]), len(ids)), [0])
            finished = self._executor.run([Pass(batch, 0, decodes=True, cache=cache)], False, _ignore, own.append)
        self.synchronize()
        if cache:
            cache.advance(len(ids))
        with on_host():
            outcomes = self._world.gather((finished, [logits[0].cpu().numpy() for logits in own]))
            if not all(finished for finished, _ in outcomes):
                return None
            shards = sorted(self._plan.replicas[0].stages[-1].shards, key=lambda shard: shard.share.vocab.start)
            return torch.from_numpy(np.concatenate([outcomes[shard.rank][1][0] for shard in shards]))

    def _run(
        self,
        batch: Batch | Batches,
        seed: int,
        loss_scale: float,
        training: bool,
        progress: Progress,
        non_finite: set[tuple[str, bool]] | None = None,
    ) -> float | None:
        if self._replica is None or self._executor is None:
            return 0.0
        edges = list(pairwise(accumulate(self._shares.split(len(batch.indices)), initial=0)))
        start, stop = edges[self._plan.replicas.index(self._replica)]
        micro_batches: Sequence[Batch | Batches] = batch.part(start, stop).cut(self._replica.micro_batch_size)
        passes = [
            Pass(micro, derive_seed(seed, start, index), loss_scale, non_finite=non_finite)
            for index, micro in enumerate(micro_batches)
        ]
        loss = torch.zeros((), dtype=torch.float64, device=self._device.torch_device)
        if not self._executor.run(passes, training, progress, loss.add_):
            return None
        self.synchronize()
        return loss.item() if self._world.rank == self._replica.stages[-1].ranks[0] else 0.0  # Partners repeat it.
