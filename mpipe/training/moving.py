"""Moves a run onto another plan through a checkpoint, as a restart would."""

import time
from typing import NoReturn

from mpipe.checkpoint.slices import StoredCheckpoint
from mpipe.distributed.link_check import LinkError
from mpipe.errors import SharedError
from mpipe.jobs.adapting import resumed_weights
from mpipe.jobs.job import Job
from mpipe.planner.cost.predict import Forecast, predict
from mpipe.planner.plan import Plan
from mpipe.planner.replanning import Replanner
from mpipe.planning.choice import confirm_plan, examine_plan, leave_room_for_checkpoints
from mpipe.training.placement import Placement
from mpipe.training.rehearsal import fit_engine, rehearsed_engine
from mpipe.training.run_logger import RunLogger
from mpipe.training.saving import RunState, Saver
from mpipe.training.startup import fill_engine
from mpipe.workers.worker import Worker


class Mover:
    """The old engine is freed only once its state is known to load. Every rank calls `move` together."""

    def __init__(self, worker: Worker, job: Job, placement: Placement, saver: Saver, logger: RunLogger) -> None:
        self._worker, self._job, self._placement, self._saver, self._logger = worker, job, placement, saver, logger

    def move(self, plan: Plan, replanner: Replanner, state: RunState) -> Plan | None:
        """Returns the plan in use afterwards, or None if the engine is still the same one."""
        start, old, planned = time.monotonic(), replanner.plan, None
        if self._worker.stopped_status():
            return None
        try:
            stored = self._store(state)
        except SharedError as error:
            self._warn(str(error))
        else:
            if not self._worker.stopped_status():
                planned = self._place(plan, replanner, stored)
        self._saver.remove_temporary()
        if planned is None:
            replanner.moved(old)
            return None
        seconds = self._worker.world.gather(time.monotonic() - start)[0]
        replanner.moved(planned.plan, seconds)
        self._logger.replanned(planned)
        if planned.plan != old:
            speeds = " + ".join(f"{1 / each:.0%}" for each in replanner.slowness)
            gain = predict(old, planned.costs).seconds_per_update / planned.seconds_per_update
            self._logger.note(
                f"Replanned after update {state.update}, for devices at {speeds} of their measured speeds. "
                f"The move took {seconds:.1f} s, and updates should be {gain:.2f} times as fast."
            )
        return planned.plan

    def _store(self, state: RunState) -> StoredCheckpoint:
        """Also finds and checks the base model, if the checkpoint refers to one."""
        world, path = self._worker.world, self._saver.save_for_move(state, self._worker.devices.precisions)
        return world.once_per_machine(lambda: resumed_weights(StoredCheckpoint.open(path), self._job.recipe, _unsaid))

    def _place(self, plan: Plan, replanner: Replanner, stored: StoredCheckpoint) -> Forecast:
        """Falls back to the old plan, and from that to whatever fits."""
        worker, job, once = self._worker, self._job, self._worker.world.once
        self._logger.begin("moving to a new plan")
        self._placement.free()
        try:
            leave_room_for_checkpoints(job, worker.devices, once)
            planned = confirm_plan(plan, job, worker.devices, once, replanner.correct)
            if planned is None or not replanner.is_worth_moving(planned.plan, None):
                obstacle = "Once it was measured, it did not fit or was no faster."
            elif self._load(planned, stored):
                return planned
            else:
                obstacle = "It ran out of memory in its rehearsal."
        except LinkError as error:
            self._give_up(error, stored)
        except SharedError as error:
            obstacle = str(error)
        self._warn(obstacle)
        self._placement.free()
        try:
            planned = examine_plan(replanner.plan, job, worker.devices, replanner.correct)
            if planned.fits and self._load(planned, stored):
                return planned
            planned, engine = fit_engine(worker, job, self._logger.note)
            self._placement.take(engine)
            self._fill(stored)
        except SharedError as error:
            self._give_up(error, stored)
        return predict(planned.plan, replanner.correct(planned.costs))

    def _give_up(self, error: SharedError, stored: StoredCheckpoint) -> NoReturn:
        """Lets a bad link restart the workers with safer settings, unless they would then begin all over again."""
        if self._job.recipe.settings.checkpoint.no_save:
            self._saver.remove_temporary()
            raise SharedError(str(error)) from None
        if isinstance(error, LinkError):
            raise error
        raise SharedError(f"{error} Update {stored.manifest.update} is saved, and the run resumes there.") from None

    def _load(self, planned: Forecast, stored: StoredCheckpoint) -> bool:
        """Returns False if a rank ran out of memory."""
        engine, _ = rehearsed_engine(self._worker, self._job, planned, _unsaid)
        if engine:
            self._placement.take(engine)
            self._fill(stored)
        return engine is not None

    def _fill(self, stored: StoredCheckpoint) -> None:
        self._worker.world.heartbeat.begin("loading the weights")
        fill_engine(self._worker.world, self._placement.engine, stored, stored)

    def _warn(self, obstacle: str) -> None:
        self._logger.note(
            f"Warning: the devices' speeds have changed, but the run cannot move to a new plan. {obstacle}"
        )


def _unsaid(_: str) -> None:
    """Drops a line that the run has said at its start."""
