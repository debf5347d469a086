"""A run's folder: claiming it, and saving checkpoints into it from all ranks."""

import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TextIO, TypeVar

from mpipe.checkpoint.directory import CheckpointDirectory
from mpipe.checkpoint.manifest import DamagedError, Manifest
from mpipe.checkpoint.reference import BaseReference
from mpipe.checkpoint.slices import StoredCheckpoint, write_slices
from mpipe.data.tokenize.tokenizer import Tokenizer
from mpipe.distributed.world import World
from mpipe.errors import Say, SharedError, UserError, describe_os_error
from mpipe.hardware.disk import nearest_existing
from mpipe.runtime.state.parameters import Parameters
from mpipe.utils.sizes import format_bytes

T = TypeVar("T")

_LOCK_FILE, _TEMPORARY_FOLDER = ".lock", ".moving"
_CANNOT_SAVE = "Cannot save the checkpoint."
_SECONDS_FOR_ORPHANS = 1800


class RunFolder:
    def __init__(self, path: Path, world: World) -> None:
        self.path, self._world, self.directory = path, world, CheckpointDirectory(path)
        self.temporary = CheckpointDirectory(path / _TEMPORARY_FOLDER)
        """A run that saves nothing keeps its state here while it moves to another plan."""
        self._lock: TextIO | None = None
        self.reference: BaseReference | None = None

    def claim(self, saves: bool) -> None:
        """Keeps other runs out, and makes sure that every rank sees this same folder and can save in it."""
        token = self._world.once(self._lock_folder)

        def check_visible() -> None:
            if not (self.path / token).exists():
                raise UserError(
                    f"save_dir {self.path.resolve()} is not the folder that rank 0 sees. Every rank writes its "
                    "part of each checkpoint, so give all the same name, and put save_dir on a shared file system."
                )

        try:
            self._world.each(check_visible)
        finally:
            if self._world.rank == 0:
                (self.path / token).unlink()
        if saves:
            self._world.each(self.directory.check_writable)

    def reclaim_if_moved(self) -> bool:
        """Returns whether the folder was renamed or removed under the run, which then has a new one of the old name."""

        def is_moved() -> bool:
            assert self._lock is not None
            path = self.path / _LOCK_FILE
            return not (path.exists() and os.path.samestat(path.stat(), os.fstat(self._lock.fileno())))

        if was_moved := self._world.once(is_moved):
            self.release()
            self.claim(saves=True)
        return was_moved

    def refer_to(self, reference: BaseReference) -> None:
        """Leaves the base's tensors out of the checkpoints from now on."""
        self.reference = seen = self._world.once(lambda: reference.seen_from(self.directory.folder))
        self._world.once(lambda: self.directory.relocate_base(seen))

    def release(self) -> None:
        if self._lock:
            self._lock.close()

    def remove_temporary(self) -> None:
        shutil.rmtree(self.path / _TEMPORARY_FOLDER, ignore_errors=True)

    def free_bytes(self) -> int:
        return shutil.disk_usage(nearest_existing(self.directory.folder)).free  # It may be a link to another disk.

    def check_room(self, size: int) -> None:
        if (free := self.free_bytes()) < size:
            raise UserError(
                f"A checkpoint takes {format_bytes(size)}, and the disk of {self.path} has {format_bytes(free)} free. "
                "Make room, choose another save_dir, or set no_save=true."
            )

    def fall_back_if_damaged(self, say: Say) -> None:
        """Sets damaged checkpoints aside until the newest is sound. If none is, all stay where they are."""
        world, damaged = self._world, dict[Path, str]()
        for path in reversed(world.once(self.directory.checkpoints)):
            if not (faults := self.faults_in(self.directory.folder / path.name)):
                for unsound, fault in damaged.items():
                    kept = world.once(partial(self.directory.set_aside, unsound))
                    say(f"Warning: {fault} It is now {kept.name}, and the run falls back to {path.name}.")
                return
            damaged[path] = faults[0]
        if damaged:
            raise SharedError(
                f"{next(iter(damaged.values()))} No earlier one is sound. Restore it, or choose another save_dir."
            )

    def faults_in(self, checkpoint: Path) -> list[str]:
        """Reads it through, a part on each rank."""
        self._world.heartbeat.begin(f"checking {checkpoint.name}")
        return list(filter(None, self._world.each(partial(self._fault_in, checkpoint))))

    def save(
        self, manifest: Manifest, parameters: Parameters, tokenizer: Tokenizer | None, directory: CheckpointDirectory
    ) -> Path:
        world = self._world
        manifest = manifest.model_copy(update={"reference": self.reference})
        stored = {piece: parts for piece, parts in parameters.stored().items() if not manifest.refers_to(piece.spec)}
        size = sum(world.gather(sum(tensor.nbytes for parts in stored.values() for tensor in parts.values())))

        def writing(work: Callable[[], T]) -> Callable[[], T]:
            def explained() -> T:
                try:
                    return work()
                except OSError as error:
                    raise UserError(f"{_CANNOT_SAVE} {describe_os_error(error)}") from None

            return explained

        try:
            name = world.once(writing(lambda: directory.begin(manifest.update).name))
            written = world.each(
                writing(lambda: write_slices(directory.folder / name, stored, world.rank, world.heartbeat.beat))
            )
            world.each(parameters.check_disk)
            return world.once(writing(lambda: directory.finish(manifest, chain(*written), tokenizer)))
        except SharedError as error:
            world.once(directory.remove_unfinished)
            if _CANNOT_SAVE not in str(error):
                raise
            raise SharedError(
                f"{error} It needs {format_bytes(size)}, and the disk has {format_bytes(world.once(self.free_bytes))} "
                "free. Earlier checkpoints are untouched."
            ) from None

    def _fault_in(self, checkpoint: Path) -> str | None:
        try:
            StoredCheckpoint.open(checkpoint).verify(self._world.rank, self._world.size)
        except DamagedError as error:
            return str(error)
        return None

    def _lock_folder(self) -> str:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / _LOCK_FILE).open("w")
        except OSError as error:
            raise UserError(f"Cannot write to save_dir {self.path}: {error.strerror}. Choose another.") from None
        # torchrun restarts a killed launcher at once, while that one's workers may still be saving.
        is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        deadline = time.monotonic() + _SECONDS_FOR_ORPHANS * is_restart
        while not _try_to_lock(self._lock):
            if time.monotonic() > deadline:
                raise UserError(f"Another run is using {self.path}. Stop it, or choose another save_dir.")
            self._world.heartbeat.beat("waiting for the previous attempt to end")
            time.sleep(0.1)
        self.directory.remove_unfinished()
        self.remove_temporary()
        for leftover in self.path.glob(".visible-*"):
            leftover.unlink()
        token = f".visible-{uuid.uuid4().hex}"
        (self.path / token).touch()
        return token


def _try_to_lock(file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
