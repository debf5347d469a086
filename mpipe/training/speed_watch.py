"""Gives the replanner a run's timings, and makes the searches that it asks for."""

from collections.abc import Sequence

from mpipe.jobs.job import Job
from mpipe.measure.speed import SpeedBenchmark
from mpipe.planner.cost.costs import Costs
from mpipe.planner.cost.predict import Forecast
from mpipe.planner.plan import Plan
from mpipe.planner.replanning import Replanner
from mpipe.planner.search.pipeline import Bindings
from mpipe.planner.search.search import search
from mpipe.training.failures import attempt_on_all_ranks
from mpipe.training.run_logger import RunLogger
from mpipe.workers.worker import Worker


class SpeedWatch:
    """Every rank calls these methods together."""

    def __init__(self, worker: Worker, job: Job, planned: Forecast, logger: RunLogger) -> None:
        self._world, self._logger, self._bindings = worker.world, logger, Bindings.of(job.recipe.settings)
        self.replanner = Replanner(planned.plan, planned.costs, is_inherited=bool(job.resume))
        self._benchmark = SpeedBenchmark(worker.device, worker.devices.budgets[worker.world.rank])
        self._corrected: Costs | None = None

    def benchmark(self, if_idle: bool) -> float:
        """Returns this rank's slowness, or 0 if none is wanted now of the ranks that are idle, or of those at work."""
        is_idle = self._world.rank not in self.replanner.plan.ranks
        return self._benchmark.slowness(is_idle) if self.replanner.wants_benchmark and is_idle == if_idle else 0.0

    def observe(self, busy: Sequence[float], samples: int, benchmark: Sequence[float]) -> None:
        self._corrected = self.replanner.observe(busy, samples, benchmark if self.replanner.wants_benchmark else None)

    def better_plan(self, updates_left: int | None) -> Plan | None:
        """Returns a plan that is worth a move, if the latest update has called for a search."""
        if (costs := self._corrected) is None:
            return None
        self._corrected = None
        self._logger.begin("planning again")
        # If the search fails, the run is saved before it ends.
        own = attempt_on_all_ranks(self._world, lambda: None if self._world.rank else search(costs, self._bindings))
        plan = self._world.gather(own)[0]
        return plan if plan and self.replanner.is_worth_moving(plan, updates_left) else None
