"""What `finetune_from_model=` and `checkpoint=` can name."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mpipe.checkpoint.directory import find_checkpoint
from mpipe.checkpoint.manifest import read_manifest
from mpipe.checkpoint.slices import StoredCheckpoint
from mpipe.data.tokenize.tokenizer import Tokenizer, find_tokenizer, load_tokenizer
from mpipe.errors import Say, UserError, warn
from mpipe.interop.fairseq.checkpoint import FairseqCheckpoint
from mpipe.interop.hf import reader
from mpipe.interop.hf.base_files import BaseFiles, read_base_files
from mpipe.interop.hf.configs import mathematics
from mpipe.model import WeightSource
from mpipe.model.decoder.architecture import Architecture
from mpipe.model.decoder.lora import Merged
from mpipe.model.decoder.named import HUB_ARCHITECTURES, named_architecture
from mpipe.model.decoder.weights import CheckedFinite
from mpipe.utils.hub import Repository


def pretrained_architecture(name: str) -> Architecture:
    """Returns its shape. That needs no network for the shipped recipes' models, and only `config.json` for others."""
    if checkpoint := find_checkpoint(name):
        return read_manifest(checkpoint).decoder.plain
    if fairseq := FairseqCheckpoint.find(name):
        return fairseq.architecture
    if name in HUB_ARCHITECTURES and not Path(name).is_dir():
        return named_architecture(HUB_ARCHITECTURES[name])
    return reader.read_architecture(Repository(name))


def pretrained_weights(name: str, architecture: Architecture, say: Say = warn) -> WeightSource:
    """Returns the weights, and downloads them if need be. A checkpoint's adapters are merged in."""
    if checkpoint := find_checkpoint(name):
        stored = StoredCheckpoint.open(checkpoint)
        return Merged(stored, stored.manifest.decoder.lora, stored.manifest.decoder.tensors)
    if fairseq := FairseqCheckpoint.find(name):
        return CheckedFinite(fairseq.weights(), name)
    return CheckedFinite(reader.read_weights(Repository(name), architecture.plain, say), name)


def pretrained_tokenizer(name: str, say: Say = warn) -> Tokenizer | None:
    if checkpoint := find_checkpoint(name):
        stored = find_tokenizer(str(checkpoint))
        return _with_published_roles(stored, checkpoint, say) if stored and stored.is_hugging_face else stored
    if fairseq := FairseqCheckpoint.find(name):
        folder = fairseq.parts[0].absolute().parent
        return find_tokenizer(str(folder)) if (folder / "dict.txt").is_file() else None
    return find_tokenizer(name, say)


def pretrained_files(name: str, say: Say) -> BaseFiles:
    """Returns what came with the published model that this one is, or descends from."""
    if checkpoint := find_checkpoint(name):
        base = read_manifest(checkpoint).base
        return _files_of_format_1(checkpoint, say) if base is None else base
    return BaseFiles() if FairseqCheckpoint.find(name) else read_base_files(name, say)


def trained_length(name: str) -> int:
    """Returns the length of the samples that a model was last trained on, or 0 if that is not recorded."""
    if checkpoint := find_checkpoint(name):
        return read_manifest(checkpoint).setting("task", "tokens_per_sample") or 0
    fairseq = FairseqCheckpoint.find(name)
    return fairseq.tokens_per_sample if fairseq else 0


def _with_published_roles(stored: Tokenizer, checkpoint: Path, say: Say) -> Tokenizer:
    """Adds what format 1 left out beside `tokenizer.json`, from where the run took it, if that is still there."""
    for origin in () if stored.companions else _origins(checkpoint, "tokenizer", "finetune_from_model"):
        with suppress(UserError):
            published, known = load_tokenizer(origin, say), stored.encoder().vocabulary
            if published.end_id in known.values() and known.items() <= published.encoder().vocabulary.items():
                return replace(published, content=stored.content)
    return stored


def _files_of_format_1(checkpoint: Path, say: Say) -> BaseFiles:
    """Finds them again, and has the model also stop at the token that the run ended its documents with."""
    stored, manifest = find_tokenizer(str(checkpoint)), read_manifest(checkpoint)
    end_id = stored.end_id if stored else None
    origins = list(_origins(checkpoint, "finetune_from_model"))
    for origin in origins:
        with suppress(UserError):
            if mathematics(pretrained_architecture(origin)) == mathematics(manifest.decoder.plain):
                return pretrained_files(origin, say).stopping_at(end_id)
    if origins:
        say(
            f"Warning: {checkpoint} is in format 1, which lacks the generation config and the chat template of the "
            f"model that it started from, and {origins[0]} is no longer within reach. Put that back to keep them."
        )
    return BaseFiles().stopping_at(end_id)


def _origins(checkpoint: Path, *keys: str) -> Iterator[str]:
    """Yields what these settings named for a run, and for the earlier runs in format 1 that it started from."""
    pending, seen = [checkpoint], {checkpoint.resolve()}
    for folder in pending:
        manifest = read_manifest(folder)
        named = {key: manifest.setting("task" if key == "tokenizer" else "checkpoint", key) for key in keys}
        # Relative names are from the folder that the run was started in, which its own relative name gives away.
        save_dir, run = Path(manifest.setting("checkpoint", "save_dir") or ""), folder.resolve().parent.parent
        home = Path(*run.parts[: -len(save_dir.parts)]) if save_dir.parts and not save_dir.is_absolute() else Path()
        for name in filter(None, named.values()):
            origin = str(home / name) if (home / name).exists() else name
            with suppress(UserError):
                earlier = find_checkpoint(origin)
                if earlier is None or read_manifest(earlier).base is not None:
                    yield str(earlier or origin)
                elif earlier.resolve() not in seen:
                    seen.add(earlier.resolve())
                    pending.append(earlier)
