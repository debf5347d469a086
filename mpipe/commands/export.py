"""`mpipe export` writes any model that mpipe can load as a folder that `transformers` can load."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from mpipe.commands.invocation import Invocation
from mpipe.config.recipe import Recipe
from mpipe.data.tokenize.tokenizer import Tokenizer, load_tokenizer
from mpipe.errors import Say, UserError
from mpipe.hardware.device import DTYPES
from mpipe.interop.hf.base_files import with_ids
from mpipe.interop.hf.configs import FAMILIES, config_for, to_document
from mpipe.interop.hf.family import Config
from mpipe.interop.hf.folding import Folded, folded_architecture
from mpipe.interop.hf.shards import write_shards
from mpipe.interop.hf.tokenizer_export import convert, write_tokenizer
from mpipe.jobs.pretrained import (
    pretrained_architecture,
    pretrained_files,
    pretrained_tokenizer,
    pretrained_weights,
    trained_length,
)
from mpipe.jobs.vocabulary import replacing_own
from mpipe.model import WeightSource
from mpipe.model.decoder.architecture import Architecture
from mpipe.report.display import say
from mpipe.utils.files import building_folder
from mpipe.utils.hub import CONFIG_FILE
from mpipe.utils.sizes import GIB

_SHARD_BYTES = GIB
_FEWEST_POSITIONS = 1024


def run(call: Invocation) -> int:
    checkpoint, out = (call.required(name, "checkpoint=X out=DIR") for name in ("checkpoint", "out"))
    dtype = _export_type(call)
    if idle := sorted(call.recipe.typed - {"precision", "tokenizer", "data"}):
        say(f"Note: export has no use for {', '.join(idle)}.")
    export(checkpoint, Path(out), say, call.recipe.settings.task.tokenizer or _dictionary_in(call.recipe), dtype)
    return 0


def export(
    checkpoint: str, out: Path, say: Say, other_tokenizer: str | None = None, dtype: torch.dtype | None = None
) -> None:
    """Writes a model to `out`, which appears only once it is whole. Without a `dtype`, no weight is rounded."""
    out = out.expanduser()
    _check_free(out)
    original, base = pretrained_architecture(checkpoint), pretrained_files(checkpoint, say)
    architecture = _as_exported(original, trained_length(checkpoint))
    config = config_for(architecture, base.config)
    if config is None:
        raise UserError(
            f"{checkpoint} cannot be exported: {_obstacle(original)}. mpipe eval and mpipe generate take it as it is."
        )
    family = FAMILIES[config.model_type]
    tokenizer = _other_tokenizer(other_tokenizer, checkpoint, original) or pretrained_tokenizer(checkpoint, say)
    weights = Folded(pretrained_weights(checkpoint, original, say), original)
    say(f"Exporting {checkpoint}: {architecture.count_parameters():,} parameters, as {family.class_name}.")
    try:
        with building_folder(out.resolve()) as folder:
            config.dtype = write_shards(folder, _stored_tensors(weights, architecture, family, dtype), _SHARD_BYTES)
            document = to_document(config)
            _write_config(folder, document)
            ids = _add_tokenizer(folder, tokenizer, checkpoint, say)
            ids = {key: index for key, index in ids.items() if index < architecture.vocab_size}
            # A type's default ids are those of some other tokenizer, so they give way.
            document |= {} if base.config else dict.fromkeys(("bos_token_id", "eos_token_id")) | ids
            document["eos_token_id"] = with_ids(document.get("eos_token_id"), ids.get("eos_token_id"))
            _write_config(folder, document)
            base.stopping_at(ids.get("eos_token_id")).write_beside_config(folder, ids)
            _check_free(out)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {out}: {getattr(error, 'strerror', None) or error}.") from None
    say(f"Wrote {out}. Load it with AutoModelForCausalLM.from_pretrained({str(out)!r}).")


def _export_type(call: Invocation) -> torch.dtype | None:
    """Returns the type that `dtype=` or `precision=` names. With neither, or `auto`, every tensor keeps its own."""
    asked = {call.recipe.settings.common.precision} if "precision" in call.recipe.typed else set[str]()
    names = sorted((asked | {call.arguments.get("dtype", "auto")}) - {"auto"})
    types = [dtype for name, dtype in DTYPES.items() if name in names]
    if len(names) > 1 or len(types) < len(names):
        raise UserError(f"An export has one dtype, of {', '.join(DTYPES)}, not {' and '.join(names)}.")
    return next(iter(types), None)


def _dictionary_in(recipe: Recipe) -> str | None:
    path = Path(recipe.settings.task.data or "").expanduser() / "dict.txt"
    return str(path) if recipe.settings.task.data and path.is_file() else None


def _check_free(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists and is not an empty folder. Remove it, or choose another out.")


def _as_exported(original: Architecture, length: int) -> Architecture:
    """Returns the architecture to export. Servers cut input at its length, so that must cover training's."""
    architecture = folded_architecture(original, max(length, _FEWEST_POSITIONS))
    if architecture.rotary and length > architecture.rotary.longest:
        return replace(architecture, rotary=replace(architecture.rotary, context=length))
    return architecture


def _obstacle(architecture: Architecture) -> str:
    if not architecture.pre_norm:
        return "it is post-norm (decoder_normalize_before=false), and GPT-2 is pre-norm"
    if not architecture.final_norm:
        return "it has no final norm (no_decoder_final_norm=true), and GPT-2 has one"
    return f"none of {', '.join(FAMILIES)} has its mix of positions, norms, biases and activation"


def _stored_tensors(
    weights: WeightSource, architecture: Architecture, family: type[Config], dtype: torch.dtype | None
) -> Iterator[tuple[str, Tensor]]:
    for spec in architecture.tensors.values():
        for key, tensor in family.naming.stored(spec, weights.read(spec, range(spec.shape[0]))):
            if dtype and (largest := max(tensor.max().item(), -tensor.min().item())) > torch.finfo(dtype).max:
                raise UserError(f"{key} holds {largest:.3g}, which is too large for {dtype}. Export in bf16 or fp32.")
            yield key if spec.name == "head.weight" else family.prefix + key, tensor.to(dtype or tensor.dtype)


def _write_config(folder: Path, document: dict[str, Any]) -> None:
    (folder / CONFIG_FILE).write_text(json.dumps(document, indent=2, sort_keys=True), encoding="utf-8")


def _other_tokenizer(name: str | None, checkpoint: str, architecture: Architecture) -> Tokenizer | None:
    if name is None:
        return None
    tokenizer = load_tokenizer(name)
    if (size := tokenizer.encoder().vocab_size) > architecture.vocab_size:
        raise UserError(f"{name} has {size:,} tokens, and {checkpoint} has only {architecture.vocab_size:,}.")
    return replacing_own(tokenizer, name, checkpoint, architecture)


def _add_tokenizer(folder: Path, tokenizer: Tokenizer | None, checkpoint: str, say: Say) -> dict[str, int]:
    if tokenizer is None:
        say(f"Note: {checkpoint} has no tokenizer, so neither has the export.")
        return {}
    if (converted := convert(tokenizer)) is None:
        tokenizer.save(folder)
        say(f"Note: {tokenizer.filename} has no exact equivalent for AutoTokenizer, so it is copied as it is.")
        return {}
    return write_tokenizer(folder, converted, say)
