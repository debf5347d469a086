"""Plans a changed job without any device: the decoder from traced sizes, and a user's layers as measured."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from mpipe.config.keys import split_words
from mpipe.config.settings import Precision
from mpipe.errors import UserError
from mpipe.hardware.traits import Traits, choose_precisions
from mpipe.jobs.job import Job
from mpipe.measure.probes import widths
from mpipe.measure.trace import Tracer
from mpipe.model.sequential.description import SequentialModel
from mpipe.planner.cost.costs import Costs
from mpipe.planner.cost.profile import Probe, Profile, UnitCost, Workload
from mpipe.planner.cost.sorts import CostKey, count_sorts, example_of
from mpipe.planner.search.layouts import widest_group
from mpipe.planner.search.pipeline import Bindings
from mpipe.planner.search.search import check_bindings, search
from mpipe.utils.sizes import MIB

# Traced sizes miss a card's workspaces, and free memory moves a little from one launch to the next.
_CARD_WORKSPACE_BYTES, _BUDGET_SHARE, _PROCESS_SHARE = 64 * MIB, 0.98, 1.1
_LONGEST_TRIED = 2**20


def least_state(workload: Workload, precisions: Sequence[Precision]) -> tuple[int, int, int]:
    """The weights, gradients and optimizer state of one copy of the model, in the narrowest of these types."""
    return min(map(workload.state_bytes, set(precisions)), key=sum)


def capacity(profile: Profile, workload: Workload, bindings: Bindings) -> tuple[int, int]:
    """The devices' budgets, and the host RAM that they could offload to."""
    machines = {device.machine for device in profile.devices if device.host and bindings.offload != "none"}
    return sum(device.budget_bytes for device in profile.devices), sum(
        map(Costs(profile, workload).host_room, machines)
    )


def narrow_down(holds: Callable[[int], bool], low: int, high: int, tolerance: float) -> tuple[int, int]:
    """Brings together a number for which it does not hold and a larger one for which it does."""
    while high - low > max(tolerance * high, 1):
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return low, high


class WhatIf:
    def __init__(self, job: Job, outline: Profile, traits: Sequence[Traits]) -> None:
        self._job, self._outline, self._traits = job, outline, traits
        self._traced = cache(self._trace)

    def fits(self, words: Sequence[str], extra_bytes: int = 0) -> bool:
        """With these settings added, and every device so much larger."""
        try:
            job = self._job.with_recipe(self._job.recipe.with_overrides(split_words(words, ())[1]))
            workload, settings = job.workload, job.recipe.settings
            check_bindings(bindings := Bindings.of(settings), workload, len(self._traits))
        except UserError:
            return False
        precisions, outline = choose_precisions(self._traits, settings), self._outline
        margin = 1.0 if outline.estimated else _BUDGET_SHARE
        devices = [
            replace(
                device,
                precision=precision,
                kernels=traits.kernels(precision),
                budget_bytes=int(device.budget_bytes * margin) + extra_bytes,
                fixed_bytes=0 if traits.is_cpu else _CARD_WORKSPACE_BYTES,
                process_bytes=int(device.process_bytes * (1.0 if outline.estimated else _PROCESS_SHARE)),
            )
            for device, traits, precision in zip(outline.devices, self._traits, precisions)
        ]
        is_changed = settings.parallel.host_memory != self._job.recipe.settings.parallel.host_memory
        host_memory = dict.fromkeys(outline.host_memory, settings.parallel.host_memory or 0)
        profile = replace(outline, devices=devices, host_memory=host_memory if is_changed else outline.host_memory)
        if sum(least_state(workload, precisions)) > sum(capacity(profile, workload, bindings)):
            return False
        costs = cache(lambda precision, traits: self._costs(workload, precision, traits))
        devices = [
            replace(device, costs=device.costs or costs(device.precision, traits))
            for device, traits in zip(devices, self._traits)
        ]
        return search(Costs(replace(profile, devices=devices), workload), bindings, effort=1) is not None

    def longest_sample(self) -> int | None:
        """The most `tokens_per_sample` that fit, to within 1%, and no more than the model has positions for."""

        def is_too_long(length: int) -> bool:
            return length > _LONGEST_TRIED or not self.fits(length_words(self._job, length))

        low, high = 0, self._job.recipe.settings.task.tokens_per_sample
        while not is_too_long(high):
            low, high = high, 2 * high
            if is_too_long(low + 1):  # The usual end for a model with learned positions.
                return low
        return narrow_down(is_too_long, low, high, 0.01)[0] or None

    def _costs(self, workload: Workload, precision: Precision, traits: Traits) -> dict[Probe, UnitCost]:
        if isinstance(architecture := workload.architecture, SequentialModel):
            return {}
        partners = min(len(self._traits), widest_group(architecture), 8)
        # Neither the optimizer nor the size of an update changes a unit's activations.
        plain = Workload(
            architecture, workload.tokens_per_sample, 1, workload.memory_efficient, workload.fp32_gradients
        )
        return {
            Probe(sort, 1, width): self._traced(_shallow(plain, sort), precision, traits, Probe(sort, 1, width))
            for sort in count_sorts(architecture)
            for width in widths(architecture, sort, partners)
        }

    @staticmethod
    def _trace(workload: Workload, precision: Precision, traits: Traits, probe: Probe) -> UnitCost:
        return UnitCost(1.0, 2.0, *Tracer(workload, precision, traits).trace(probe).sizes)


def length_words(job: Job, length: int) -> list[str]:
    """A batch must hold one sample at least."""
    max_tokens = job.recipe.settings.dataset.max_tokens
    return [f"tokens_per_sample={length}"] + [f"max_tokens={length}"] * (max_tokens is not None and max_tokens < length)


def _shallow(workload: Workload, sort: CostKey) -> Workload:
    """So that models that differ only in depth share their traces. Two blocks show an alternating pattern."""
    architecture, _ = example_of(workload.decoder, sort)
    frozen = architecture.train_layers and 1
    return replace(
        workload, architecture=replace(architecture, layers=min(architecture.layers, 2), train_layers=frozen)
    )
