"""Runs this rank's part of a schedule. One loop serves CPU and CUDA, gloo and NCCL."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from mpipe.distributed.transport import Transfer, Transport
from mpipe.hardware.device import Device
from mpipe.model.decoder.units import Unit
from mpipe.model.sequential.description import SequentialModel
from mpipe.model.spec import Model, runs_backward
from mpipe.planner.cost.simulate import Span
from mpipe.planner.plan import Replica
from mpipe.planner.routes import handovers
from mpipe.planner.schedule import PASSES, Action, Op, evaluation_actions, training_actions
from mpipe.runtime.channels import Arrival, Channel, Described, HiddenStates
from mpipe.runtime.layer_stage import LayerRunner
from mpipe.runtime.stage import Member, Parcel, Pass, StageRunner
from mpipe.runtime.state.prefetch import Prefetcher, Visit

_Key = tuple[int, int, int]
"""A message's source stage, destination stage and group."""


class _Abandon(Exception):
    pass


class Executor:
    """To stop in mid-update, a rank skips its compute but still makes every transfer.

    So the ranks need not agree on a point to stop at, and none is left waiting for a message.
    """

    def __init__(
        self,
        replica: Replica,
        architecture: Model,
        units: Mapping[int, Sequence[Any]],
        prefetcher: Prefetcher,
        transport: Transport,
        device: Device,
        dtypes: Sequence[torch.dtype],
        should_stop: Callable[[], bool],
    ) -> None:
        """`units` has this rank's by the index of their stage, and `dtypes` the type that each rank computes in."""
        self._replica, self._transport, self._device, self._dtypes = replica, transport, device, dtypes
        self._prefetcher, self._should_stop = prefetcher, should_stop
        ends = (transport, device.torch_device, dtypes[transport.rank])
        self._courier: Channel = (
            Described(*ends) if isinstance(architecture, SequentialModel) else HiddenStates(*ends, architecture.dim)
        )
        runner = LayerRunner if isinstance(architecture, SequentialModel) else StageRunner
        self._runners: dict[int, Any] = {
            index: runner(own, replica.stages[index].recompute, device, self._around_unit)
            for index, own in units.items()
        }
        self._learns = [runs_backward(architecture, stage.units[-1]) for stage in replica.stages]
        self._deferred = [stage.deferred * learns for stage, learns in zip(replica.stages, self._learns)]
        self._partners = replica.stages[next(iter(units))].ranks
        self._results: dict[int, list[Parcel]] = {}
        self._sending: dict[_Key, list[Transfer]] = {}
        self._arriving: dict[_Key, list[Arrival]] = {}
        self._on_unit: Callable[[], None] = lambda: None
        self._abandoned, self._doing = False, ""
        self.failures: list[tuple[Exception, str]] | None = None
        """If set, an error in a pass goes here, with what the rank was doing, and the run stops as for a signal."""
        self._origin: Any = None
        self._marks: list[tuple[int, int, Op, Any, Any]] = []

    def run(
        self,
        passes: Sequence[Pass],
        training: bool,
        on_progress: Callable[[float], None],
        on_result: Callable[[Tensor], object],
    ) -> bool:
        """`on_result` gets what the last unit makes of each pass. False if it stopped early."""
        stages, size = len(self._replica.stages), self._replica.group_size
        groups = [passes[start : start + size] for start in range(0, len(passes), size)]
        visits = sum(
            len(runner.units) + training * len(runner.learning) * (2 if self._deferred[stage] else 1)
            for stage, runner in self._runners.items()
        )
        done, self._origin, self._marks = count(1), self._device.mark_time(), []
        self._on_unit, self._abandoned = lambda: on_progress(next(done) / visits / len(groups)), False
        with self._computing(), self._prefetcher.serving(self._visits(len(groups), training), training):
            for op, stage, index in self._actions(len(groups), training):
                if op in (Op.SEND_OUTPUT, Op.SEND_GRADIENT):
                    self._transfer((stage, stage + 1 if op is Op.SEND_OUTPUT else stage - 1, index), groups[index])
                elif stage not in self._runners:
                    continue
                elif op in PASSES:
                    self._compute(op, stage, index, groups[index], training)
                    if op is Op.FORWARD and stage == stages - 1 and not self._abandoned:
                        for parcel in self._results.pop(stage):
                            on_result(parcel.take())
                else:
                    self._release((stage, stage + 1 if op is Op.RELEASE_OUTPUT else stage - 1, index))
        self._results.clear()
        return not self._abandoned

    def spans(self) -> list[Span]:
        """Of the latest run. This waits for the device."""
        since = partial(self._device.seconds_between, self._origin)
        return [Span(stage, group, op, since(start), since(stop)) for stage, group, op, start, stop in self._marks]

    def _computing(self) -> AbstractContextManager[None]:
        """A card's work queues up behind NCCL's, so any launch may turn out to be a wait for another rank."""
        return self._transport.heartbeat.waiting("computing") if self._device.card else nullcontext()

    def _actions(self, groups: int, training: bool) -> Iterator[Action]:
        """Stages before the first that learns get no gradients."""
        stages = len(self._replica.stages)
        if not training:
            yield from evaluation_actions(stages, groups)
            return
        for action in training_actions(stages, groups, self._replica.overlap, self._deferred):
            is_gradient = action.op in (Op.SEND_GRADIENT, Op.RELEASE_GRADIENT)
            if not (is_gradient or action.op is Op.BACKWARD) or self._learns[action.stage - is_gradient]:
                yield action

    def _visits(self, groups: int, training: bool) -> Iterator[Visit]:
        for op, stage, _ in self._actions(groups, training):
            if stage in self._runners and op in (Op.FORWARD, Op.BACKWARD):
                runner = self._runners[stage]
                units = runner.units if op is Op.FORWARD else runner.learning[::-1]
                yield from (Visit(unit.name, op is Op.BACKWARD) for unit in units)

    def _compute(self, op: Op, stage: int, index: int, group: Sequence[Pass], training: bool) -> None:
        source = (stage - 1 if op is Op.FORWARD else stage + 1, stage, index)
        self._doing = f"the {op.name.lower()} pass"
        parcels = self._results[stage] = [Parcel() for _ in group]
        arriving = self._arriving.pop(source, [])
        for parcel in parcels[: len(arriving)]:
            parcel.put(arriving.pop(0)())
            self._abandoned |= parcel.is_empty
        if not self._abandoned:
            # Partners meet inside every unit, so they must all run a pass or all skip it.
            stop = self._should_stop()
            self._abandoned = self._transport.any(stop, self._partners) if len(self._partners) > 1 else stop
        if not self._abandoned:
            members = list(map(Member, count(index * self._replica.group_size), group, parcels))
            start = self._device.mark_time()
            with self._abandoning_on_error(), suppress(_Abandon):
                if op is Op.FORWARD:
                    self._runners[stage].forward_group(members, training)
                elif op is Op.WEIGHTS:
                    self._runners[stage].catch_up()
                elif self._deferred[stage]:
                    self._runners[stage].backward_group(members, defers=True)
                else:
                    self._runners[stage].backward_group(members)
            self._marks.append((stage, index, op, start, self._device.mark_time()))
        if self._abandoned:
            self._results.clear()
            for runner in self._runners.values():
                runner.forget()

    @contextmanager
    def _abandoning_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Tensor-parallel ranks would wait for this one inside the unit, and a card that has failed cannot be read.
            if self.failures is None or len(self._partners) > 1 or isinstance(error, torch.AcceleratorError):
                raise
            traceback.clear_frames(error.__traceback__)  # They hold the pass's tensors.
            self.failures.append((error, str(self._transport.heartbeat)))
            self._abandoned = True

    @contextmanager
    def _around_unit(self, unit: Unit) -> Iterator[None]:
        self._transport.heartbeat.beat(f"{self._doing} of {unit.name}")
        with self._prefetcher.visiting(unit):
            yield
        self._after_unit()

    def _after_unit(self) -> None:
        self._on_unit()
        if len(self._partners) == 1 and self._should_stop():
            self._abandoned = True
            raise _Abandon

    def _transfer(self, key: _Key, group: Sequence[Pass]) -> None:
        source, destination, _ = key
        senders, receivers = self._replica.stages[source].ranks, self._replica.stages[destination].ranks
        rank, ways = self._transport.rank, handovers(senders, receivers)
        if source in self._runners:
            messages = [None] * len(group) if self._abandoned else [each.take() for each in self._results.pop(source)]
            self._sending[key] = [
                transfer
                for sender, peer in ways
                for message, work in zip(messages, group)
                for transfer in (self._courier.send(message, work, peer) if sender == rank else ())
            ]
        elif destination in self._runners:
            peer = next(sender for sender, receiver in ways if receiver == rank)
            self._arriving[key] = [self._courier.receive(work, peer, self._dtypes[peer]) for work in group]

    def _release(self, key: _Key) -> None:
        for transfer in self._sending.pop(key):
            transfer.wait()
