"""The `checkpoints/` folder of a run. A checkpoint has its final name only while it is whole."""

import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from mpipe.checkpoint.manifest import MANIFEST_FILE, Manifest, StoredTensor, amended_manifest, read_manifest
from mpipe.checkpoint.reference import BaseReference
from mpipe.checkpoint.retention import DIVERGED, Saved, by_merit, kept_updates, last_good
from mpipe.checkpoint.slices import Written
from mpipe.config.settings import Checkpoint
from mpipe.data.tokenize.tokenizer import Tokenizer
from mpipe.errors import UserError
from mpipe.utils.files import sync, write_atomically


class CheckpointDirectory:
    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"
        self._known: dict[Path, Saved] = {}

    def checkpoints(self) -> list[Path]:
        """Returns them, oldest first."""
        named = (path for path in self.folder.glob("update-*") if re.fullmatch(r"update-\d+", path.name))
        return sorted(named, key=lambda path: int(path.name.partition("-")[2]))

    def newest(self) -> Path | None:
        return next(reversed(self.checkpoints()), None)

    def begin(self, update: int) -> Path:
        building = _unfinished(self.path_of(update))
        building.mkdir(parents=True)
        return building

    def finish(self, manifest: Manifest, written: Iterable[Written], tokenizer: Tokenizer | None) -> Path:
        """Describes the slices, which are already on the disk, and gives the folder its name."""
        final = self.path_of(manifest.update)
        building = _unfinished(final)
        tensors = {spec.name: StoredTensor(shape=spec.shape, slices={}) for spec in manifest.held}
        for name, part, entry in written:
            tensors[name].slices.setdefault(part, []).append(entry)
        checksums = {name: zlib.crc32(content) for name, content in (tokenizer.files if tokenizer else {}).items()}
        if tokenizer:
            tokenizer.save(building)
        for name in checksums:
            sync(building / name)
        main = checksums.pop(tokenizer.filename) if tokenizer else None
        found = {"tensors": tensors, "tokenizer_crc32": main, "other_files": checksums}
        text = manifest.model_copy(update=found).to_json()
        (building / MANIFEST_FILE).write_text(text, encoding="utf-8")
        sync(building / MANIFEST_FILE)
        sync(building)
        building.rename(final)
        sync(self.folder)
        return final

    def amend(self, update: int, changes: dict[str, Any]) -> None:
        """Changes what a checkpoint says of the run. Its tensors stay as they are."""
        path = self.path_of(update)
        write_atomically(path / MANIFEST_FILE, amended_manifest(path, changes))
        self._known.pop(path, None)

    def relocate_base(self, reference: BaseReference) -> None:
        """Tells the checkpoints that refer to this same base where it is now."""
        for path in self.checkpoints():
            with suppress(UserError, OSError):
                old = (manifest := read_manifest(path)).reference
                if old and old != reference and old.checksums == reference.checksums:
                    self.amend(manifest.update, {"reference": reference})

    def check_writable(self) -> None:
        """Checks the folder if it is there. If not, it will be made in the run's, which is known to be writable."""
        try:
            if os.path.lexists(self.folder):
                Path(tempfile.mkdtemp(prefix=".update-", suffix=".tmp", dir=self.folder)).rmdir()
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.folder}: {error.strerror}. Make it writable, or choose another save_dir."
            ) from None

    def prune(self, options: Checkpoint) -> None:
        saved = self._describe()
        kept = kept_updates(list(saved.values()), options)
        for path, each in saved.items():
            if each.update not in kept:
                shutil.rmtree(path.rename(_unfinished(path)))

    def best(self) -> Path | None:
        """Returns the one with the lowest validation loss, or the last good one if all validation came after it."""
        paths = {each: path for path, each in self._describe().items()}
        best, good = next(iter(by_merit(list(paths))), None), last_good(list(paths), DIVERGED)
        if good and good.valid_loss is None and (best is None or best.update > good.update):
            return paths[good]
        return paths[best] if best else None

    def before_divergence(self) -> Path | None:
        """Returns the last good one, if that is not the newest."""
        paths = {each: path for path, each in self._describe().items()}
        good = last_good(list(paths), DIVERGED)
        return paths[good] if good and good.update < max(each.update for each in paths) else None

    def set_aside(self, checkpoint: Path) -> Path:
        """Moves it out of the run's way, but keeps it for its owner to judge."""
        names = (checkpoint.with_name(f"damaged-{n}-{checkpoint.name}") for n in count(1))
        return checkpoint.rename(next(path for path in names if not path.exists()))

    def _describe(self) -> dict[Path, Saved]:
        """Leaves out what cannot be read, which is then left alone."""
        for path in (paths := self.checkpoints()):
            if path not in self._known:
                with suppress(UserError):
                    manifest = read_manifest(path)
                    self._known[path] = Saved(*(getattr(manifest, field) for field in Saved._fields))
        self._known = {path: self._known[path] for path in paths if path in self._known}
        return self._known

    def remove_unfinished(self) -> None:
        for path in self.folder.glob(".update-*.tmp"):
            shutil.rmtree(path, ignore_errors=True)

    def path_of(self, update: int) -> Path:
        return self.folder / f"update-{update:08d}"


def _unfinished(path: Path) -> Path:
    return path.with_name(f".{path.name}.tmp")


def find_checkpoint(name: str) -> Path | None:
    """Returns the checkpoint that `name` is, or a run folder's newest. `RUN/best` is that run's best."""
    path = Path(name).expanduser()
    if path.name == "best" and not path.exists() and (directory := CheckpointDirectory(path.parent)).newest():
        if best := directory.best():
            return best
        raise UserError(f"No checkpoint of {path.parent} was validated, so none is the best. Name the run folder.")
    found = path if (path / MANIFEST_FILE).is_file() else CheckpointDirectory(path).newest()
    if not found and (path / "recipe.yaml").is_file() and (path / "plan.yaml").is_file():
        raise UserError(f"{path} is a run folder, but has no checkpoint: none was saved, or they have been moved.")
    return found
