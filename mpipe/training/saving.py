"""Writes a run's checkpoints, keeps what they say of it true, and removes those that are surplus."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from mpipe.checkpoint.directory import CheckpointDirectory
from mpipe.checkpoint.manifest import Manifest
from mpipe.checkpoint.retention import is_far_worse
from mpipe.config.recipe import to_document
from mpipe.config.settings import Precision
from mpipe.data.batching.order import Position
from mpipe.distributed.world import World
from mpipe.errors import SharedError
from mpipe.jobs.disk_space import checkpoint_bytes
from mpipe.jobs.job import Job
from mpipe.optim.loss_scale import LossScale
from mpipe.training.placement import Placement
from mpipe.training.run_folder import RunFolder
from mpipe.training.run_logger import RunLogger
from mpipe.utils.sizes import format_bytes


class RunState(NamedTuple):
    """Where a run has got to, by the names of the manifest's fields."""

    update: int
    position: Position
    loss_scale: LossScale | None
    periodic: bool
    ends_epoch: bool
    train_loss: float | None
    valid_loss: float | None


class Saver:
    """Every rank calls these methods together."""

    def __init__(self, world: World, job: Job, placement: Placement, folder: RunFolder, logger: RunLogger) -> None:
        self._world, self._job, self._placement, self._folder, self._logger = world, job, placement, folder, logger
        self._newest = (
            RunState(*(getattr(job.resume.manifest, key) for key in RunState._fields)) if job.resume else None
        )
        self._has_surplus = False

    def save(self, state: RunState) -> bool:
        """Returns whether the weights were written. They are not if the newest checkpoint has them already."""
        if self._job.recipe.settings.checkpoint.no_save or not state.update:
            return False
        if self._folder.reclaim_if_moved():
            self._newest = None
            self._logger.note(
                f"Warning: {self._folder.path} was renamed or removed during the run. "
                "Checkpoints from now on go to a new folder of that name."
            )
        if self._newest is None or self._newest.update != state.update:
            path = self._write(state, self._folder.directory)
            self._newest, self._has_surplus = state, True
            self._logger.note(f"Saved {path}.")
            return True
        if self._newest.position != state.position:  # Batches were skipped since, and may have ended an epoch.
            valid_loss = self._newest.valid_loss if state.valid_loss is None else state.valid_loss
            moved = self._newest._replace(position=state.position, loss_scale=state.loss_scale, valid_loss=valid_loss)
            self._amend(moved._replace(ends_epoch=state.ends_epoch or moved.ends_epoch))
        return False

    def save_for_move(self, state: RunState, precisions: Sequence[Precision]) -> Path:
        """Returns a verified checkpoint of this state, which is temporary if the run saves none."""
        folder, is_temporary = self._folder, self._job.recipe.settings.checkpoint.no_save
        if is_temporary or not (self._newest and self._newest.update == state.update):
            self._check_room(precisions, 1 if is_temporary else 2)  # It must not take the room of the run's next one.
        directory = folder.temporary if is_temporary else folder.directory
        if is_temporary:
            self._write(state, directory)
        else:
            self.save(state)
        if faults := folder.faults_in(path := directory.path_of(state.update)):
            self._newest, self._has_surplus = None, False  # The earlier ones are still needed.
            self._tidy(lambda: directory.set_aside(path))
            raise SharedError(faults[0])
        return path

    def remove_temporary(self) -> None:
        self._world.once(self._folder.remove_temporary)

    def prune(self, next_loss: float | None = None) -> None:
        """Removes surplus checkpoints, once the newest one's weights have given this finite loss or the run is over."""
        if not (self._has_surplus and self._newest):
            return
        self._has_surplus, last_loss = False, self._newest.train_loss
        if next_loss is not None and last_loss is not None and is_far_worse(next_loss, last_loss):
            self._amend(self._newest._replace(train_loss=next_loss))  # Its last step did harm.
        self._tidy(lambda: self._folder.directory.prune(self._job.recipe.settings.checkpoint))

    def finish(self) -> None:
        self.prune()
        if self._newest and (good := self._world.once(self._folder.directory.before_divergence)):
            self._logger.note(f"Warning: the training loss has ended far higher than it was at {good}, which is kept.")

    def _check_room(self, precisions: Sequence[Precision], count: int) -> None:
        tensors, reference = self._job.architecture.tensors, self._folder.reference
        left_out = [tensors[name] for name in reference.checksums] if reference else []
        size, free = (
            count * checkpoint_bytes(self._job, precisions, left_out),
            self._world.once(self._folder.free_bytes),
        )
        if free < size:
            raise SharedError(
                f"That needs {format_bytes(size)} on the disk of {self._folder.path}, "
                f"which has {format_bytes(free)} free."
            )

    def _write(self, state: RunState, directory: CheckpointDirectory) -> Path:
        job, tokenizer, engine = self._job, self._job.tokenizer, self._placement.engine
        self._logger.begin("saving")
        self._logger.flush()
        manifest = Manifest(
            steps=engine.update_state.steps,
            recipe=to_document(job.resolved_settings),
            data=job.data_identity,
            tokenizer=tokenizer.filename if tokenizer else None,
            **state._asdict(),
            **job.provenance,
        )
        return self._folder.save(manifest, engine.parameters, tokenizer, directory)

    def _amend(self, state: RunState) -> None:
        self._newest = state
        self._tidy(lambda: self._folder.directory.amend(state.update, state._asdict()))

    def _tidy(self, work: Callable[[], object]) -> None:
        """Runs work on the stored checkpoints that training can go on without."""
        try:
            self._world.once(work)
        except SharedError as error:
            self._logger.note_once(f"Warning: cannot tidy the checkpoints. {error}")
