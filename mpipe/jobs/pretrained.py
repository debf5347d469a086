"""What `finetune_from_model=` and `checkpoint=` can name."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mpipe.checkpoint.directory import find_checkpoint
from mpipe.checkpoint.manifest import read_manifest
from mpipe.checkpoint.reference import BaseReference
from mpipe.data.tokenize.hugging_face import VOCABULARY_FILES
from mpipe.data.tokenize.tokenizer import Tokenizer, find_tokenizer, load_tokenizer
from mpipe.errors import Say, UserError, warn
from mpipe.interop.fairseq.checkpoint import FairseqCheckpoint
from mpipe.interop.hf.adapters import TrainedUpdates
from mpipe.interop.hf.base_files import BaseFiles, read_base_files
from mpipe.interop.hf.blocks.named import HUB_CONFIGS
from mpipe.interop.hf.blocks.reader import model_from_config
from mpipe.interop.hf.models import computes_the_same, read_model, translation_of
from mpipe.interop.hf.peft_files import PeftAdapter, Updates
from mpipe.interop.hf.peft_model import PeftModel
from mpipe.jobs.base_model import open_checkpoint
from mpipe.model import WeightSource
from mpipe.model.causal import CausalModel, untied
from mpipe.model.decoder.named import HUB_ARCHITECTURES, named_architecture
from mpipe.model.decoder.options import Lora
from mpipe.model.decoder.weights import CheckedFinite
from mpipe.model.quantization import EitherFormat
from mpipe.utils.hub import CONFIG_FILE, Repository


class Pretrained(NamedTuple):
    """Both sources read any block's matrix in full or in NF4."""

    merged: WeightSource
    unadapted: WeightSource
    """The same without the updates."""
    updates: Updates | None = None
    reference: BaseReference | None = None


def pretrained_architecture(name: str, only_plans: bool = False) -> CausalModel:
    """Returns its shape. That needs no network for the shipped recipes' models, and only `config.json` for others."""
    if checkpoint := find_checkpoint(name):
        return read_manifest(checkpoint).decoder.merged
    if fairseq := FairseqCheckpoint.find(name):
        return fairseq.architecture
    if name in HUB_ARCHITECTURES and not Path(name).is_dir():
        return named_architecture(HUB_ARCHITECTURES[name])
    if only_plans and name in HUB_CONFIGS and not Repository(name, lenient=True, downloads=False).file(CONFIG_FILE):
        return model_from_config(HUB_CONFIGS[name], name)
    if adapter := PeftAdapter.find(name):
        return PeftModel.of(adapter).adapted.merged
    return read_model(Repository(name))


def pretrained_adapters(name: str) -> Lora | None:
    """Returns adapters that can hold those of a run or of a peft folder, in every block."""
    if checkpoint := find_checkpoint(name):
        adapted = read_manifest(checkpoint).decoder
    elif name not in HUB_ARCHITECTURES and not FairseqCheckpoint.find(name) and (adapter := PeftAdapter.find(name)):
        adapted = PeftModel.of(adapter).adapted
    else:
        return None
    # A run's adapters on the parts of one module are read as one update, of their summed rank.
    parts = max((site.place[1] for site in translation_of(adapted).sites()), default=1) if checkpoint else 1
    return adapted.lora and replace(adapted.lora, rank=adapted.lora.rank * parts, dropout=0.0)


def pretrained_weights(
    name: str, architecture: CausalModel, say: Say = warn, moved_base: str | None = None
) -> WeightSource:
    """Returns the weights with any adapters merged in."""
    return open_pretrained(name, architecture, say, moved_base).merged


def open_pretrained(name: str, architecture: CausalModel, say: Say, moved_base: str | None = None) -> Pretrained:
    """Downloads the weights if need be. `moved_base` is where the base of a LoRA checkpoint is now."""
    if checkpoint := find_checkpoint(name):
        stored = open_checkpoint(checkpoint, moved_base)
        adapted = stored.manifest.decoder
        updates = TrainedUpdates(translation_of(adapted).sites(), stored) if adapted.lora else None
        unadapted = EitherFormat(untied(adapted, stored), adapted.merged.packings)
        merged = EitherFormat(adapted.merge(unadapted)) if adapted.lora else unadapted
        return Pretrained(merged, unadapted, updates, stored.manifest.reference)
    if moved_base:
        raise UserError(
            f"finetune_from_model names the moved base of a run, which {name} is not. "
            "For a peft adapter, set base_model_name_or_path in its adapter_config.json."
        )
    if fairseq := FairseqCheckpoint.find(name):
        weights = CheckedFinite(fairseq.weights(), name)
    elif adapter := PeftAdapter.find(name):
        return _open_adapter(adapter, architecture, say)
    else:
        weights = CheckedFinite(translation_of(architecture).read_weights(Repository(name), say), name)
    either = EitherFormat(weights, architecture.packings)
    return Pretrained(either, either)


def _open_adapter(adapter: PeftAdapter, planned: CausalModel, say: Say) -> Pretrained:
    model = PeftModel.of(adapter)
    weights = model.unadapted_weights(say)
    if not computes_the_same(model.adapted.merged, planned):
        raise UserError(f"{adapter.name} or its base has changed since mpipe planned. Run the command again.")
    merged, unadapted = (CheckedFinite(each, adapter.name) for each in (model.merged_weights(weights), weights))
    stored = EitherFormat(unadapted, model.adapted.packings)
    return Pretrained(EitherFormat(merged), stored, adapter) if adapter.modules else Pretrained(stored, stored)


def pretrained_tokenizer(name: str, say: Say = warn) -> Tokenizer | None:
    if checkpoint := find_checkpoint(name):
        stored = find_tokenizer(str(checkpoint))
        return _with_published_roles(stored, checkpoint, say) if stored and stored.is_hugging_face else stored
    if fairseq := FairseqCheckpoint.find(name):
        folder = fairseq.parts[0].absolute().parent
        return find_tokenizer(str(folder)) if (folder / "dict.txt").is_file() else None
    if (adapter := PeftAdapter.find(name)) and not any(map(Repository(name, lenient=True).file, VOCABULARY_FILES)):
        return find_tokenizer(adapter.base.name, say)
    return find_tokenizer(name, say)


def pretrained_files(name: str, say: Say) -> BaseFiles:
    """Returns what came with the published model that this one is, or descends from."""
    if checkpoint := find_checkpoint(name):
        base = read_manifest(checkpoint).base
        return _files_of_format_1(checkpoint, say) if base is None else base
    if FairseqCheckpoint.find(name):
        return BaseFiles()
    adapter = PeftAdapter.find(name)
    return read_base_files(adapter.base.name, say, name) if adapter else read_base_files(name, say)


def trained_length(name: str) -> int:
    """Returns the length of the samples that a model was last trained on, or 0 if that is not recorded."""
    if checkpoint := find_checkpoint(name):
        return read_manifest(checkpoint).setting("task", "tokens_per_sample") or 0
    fairseq = FairseqCheckpoint.find(name)
    return fairseq.tokens_per_sample if fairseq else 0


def started_from(checkpoint: Path) -> str | None:
    """Returns what `finetune_from_model` named for a run, as a name that works from here."""
    return next(_origins(checkpoint, "finetune_from_model"), None)


def published_origin(name: str, moved_base: str | None = None) -> Repository | None:
    """Returns the model of `transformers` that this one is, or descends from through adapters and earlier runs."""
    origin, seen = moved_base or name, set()
    while (checkpoint := find_checkpoint(origin)) and checkpoint not in seen:
        seen.add(checkpoint)
        if reference := read_manifest(checkpoint).reference:
            places = reference.places(checkpoint)
            return next((each for each in places if each.is_local), places[0])
        if (earlier := started_from(checkpoint)) is None:
            return None
        origin = earlier
    return adapter.base if (adapter := PeftAdapter.find(origin)) else Repository(origin)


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
            if computes_the_same(pretrained_architecture(origin), manifest.decoder):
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
