"""Reads fairseq's language models, in one `.pt` file or in the parts of a model-parallel run."""

import re
from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError, model_validator
from torch import Tensor

from mpipe.errors import UserError, first_problem
from mpipe.interop.fields import Count, Layers, Rate, check_divides
from mpipe.interop.naming import ForeignWeights, Naming
from mpipe.interop.pickles import load_mapped
from mpipe.interop.stores import Store
from mpipe.model.decoder.architecture import Architecture

_PART = re.compile(r"-model_part-\d+(?=\.pt$)")
_LAYER = "decoder.layers.{layer}."
_MODULES = {
    "embed.tokens": "decoder.embed_tokens.weight",
    "embed.positions": "decoder.embed_positions.weight",
    "attn.norm": _LAYER + "self_attn_layer_norm.{part}",
    **{name: f"{_LAYER}self_attn.{name}_proj.{{part}}" for name in ("q", "k", "v", "out")},
    "mlp.norm": _LAYER + "final_layer_norm.{part}",
    "up": _LAYER + "fc1.{part}",
    "down": _LAYER + "fc2.{part}",
    "head.norm": "decoder.layer_norm.{part}",
    "head": "decoder.output_projection.weight",
}
_OLDER_MODULES = {
    "attn.norm": _LAYER + "layer_norms.0.{part}",
    **dict.fromkeys("qkv", _LAYER + "self_attn.in_proj_{part}"),
    "mlp.norm": _LAYER + "layer_norms.2.{part}",
    "head": "decoder.embed_out",
}
# Bookkeeping, the copy of a tied matrix, and a norm that the file's version switches off.
_MAY_GO_UNUSED = re.compile(r"decoder\.(version|embed_positions\._float_tensor|output_projection\.|layer_norm\.)")
_UNSUPPORTED = (
    *("adaptive_input", "adaptive_softmax_cutoff", "character_embeddings", "no_token_positional_embeddings"),
    *("layernorm_embedding", "decoder_layers_to_keep", "base_layers", "cross_self_attention", "alibi"),
    *("scale_fc", "scale_attn", "scale_heads", "scale_resids", "decoder_xformers_att_config", "moe_freq"),
)


class _Options(BaseModel):
    """Holds a checkpoint's options, with the values that fairseq assumes for a file older than the option."""

    decoder_layers: Layers
    decoder_embed_dim: Count
    decoder_ffn_embed_dim: Count
    decoder_attention_heads: Count
    activation_fn: Literal["relu", "gelu", "gelu_accurate", "gelu_fast"] = "relu"
    decoder_learned_pos: bool = False
    share_decoder_input_output_embed: bool = False
    no_scale_embedding: bool = False
    decoder_normalize_before: bool = True
    no_decoder_final_norm: bool = False
    decoder_final_norm: bool = True
    dropout: Rate = 0.1
    attention_dropout: Rate = 0.0
    activation_dropout: Rate = 0.0
    relu_dropout: Rate = 0.0
    tokens_per_sample: Count = 1024
    model_parallel_size: Count = 1
    arch: str

    @model_validator(mode="after")
    def _check_heads(self) -> "_Options":
        names = "decoder_embed_dim and decoder_attention_heads"
        check_divides(self.decoder_attention_heads, self.decoder_embed_dim, names)
        return self


@dataclass(frozen=True)
class FairseqCheckpoint:
    parts: list[Path]
    architecture: Architecture
    tokens_per_sample: int

    @staticmethod
    def find(name: str) -> "FairseqCheckpoint | None":
        """Opens a `.pt` file, a model whose parts are such, or a folder of these. Any other name gives None."""
        path = Path(name).expanduser()
        model = _model_in(path) if path.is_dir() else path if path.suffix == ".pt" or path.is_file() else None
        return _open(_parts_of(model)) if model else None

    def weights(self) -> ForeignWeights:
        shards, source = [Store.open([part]) for part in self.parts], str(self.parts[0])
        stored = shards[0].entries
        older = {name: key for name, key in _OLDER_MODULES.items() if key.format(layer=0, part="weight") in stored}
        weights = ForeignWeights(Naming(_MODULES | older), shards)
        weights.check(self.architecture, source)
        for key in weights.unused_keys(self.architecture):
            if not _MAY_GO_UNUSED.match(key):
                raise UserError(f"{source} has {key}, which belongs to an option that mpipe does not support.")
        return weights


def _model_in(folder: Path) -> Path | None:
    names = sorted({_PART.sub("", path.name) for path in folder.glob("*.pt")})
    if not names or (folder / "config.json").exists():
        return None
    if len(names) > 1 and "checkpoint_last.pt" not in names:
        raise UserError(f"{folder} holds {len(names)} checkpoints. Name one, such as {folder / names[0]}.")
    return folder / (names[0] if len(names) == 1 else "checkpoint_last.pt")


def _parts_of(path: Path) -> list[Path]:
    if path.is_file() and not _PART.search(path.name):
        return [path]
    model = _PART.sub("", path.name)
    found = sum(other.name != model and _PART.sub("", other.name) == model for other in path.parent.glob("*.pt"))
    if not found:
        raise UserError(f"{path} does not exist, nor does {_part(path, 0).name}.")
    return _all_parts(path, found)


def _part(path: Path, rank: int) -> Path:
    return path.with_name(f"{_PART.sub('', path.name).removesuffix('.pt')}-model_part-{rank}.pt")


def _all_parts(path: Path, count: int) -> list[Path]:
    parts = [_part(path, rank) for rank in range(count)]
    if missing := [part for part in parts if not part.is_file()]:
        raise UserError(f"{missing[0]} is missing. A model-parallel checkpoint needs all its parts side by side.")
    return parts


def _open(parts: list[Path]) -> FairseqCheckpoint:
    path, document = parts[0], load_mapped(parts[0])
    options, state = _read_options(path, document), document.get("model")
    if not isinstance(state, dict) or not isinstance(tokens := state.get(_MODULES["embed.tokens"]), Tensor):
        raise UserError(f"{path} lacks {_MODULES['embed.tokens']}. If FSDP sharded it, consolidate it first.")
    if _PART.search(path.name):
        _all_parts(path, options.model_parallel_size)
    architecture = Architecture(
        options.decoder_layers,
        options.decoder_embed_dim,
        options.decoder_ffn_embed_dim,
        options.decoder_attention_heads,
        vocab_size=len(tokens) * len(parts),
        activation="gelu_accurate" if options.activation_fn == "gelu_fast" else options.activation_fn,
        scale_embedding=not options.no_scale_embedding,
        tied=options.share_decoder_input_output_embed,
        pre_norm=options.decoder_normalize_before,
        final_norm=_has_final_norm(options, state),
        init="megatron" if "megatron" in options.arch else "fairseq",
        dropout=options.dropout,
        attention_dropout=options.attention_dropout,
        activation_dropout=options.activation_dropout or options.relu_dropout,
    )
    if options.decoder_learned_pos:
        rows = len(state.get(_MODULES["embed.positions"], ()))
        positions = max(rows - architecture.first_position, 0) or options.tokens_per_sample
        architecture = replace(architecture, learned_positions=True, max_positions=positions)
    return FairseqCheckpoint(parts, architecture, options.tokens_per_sample)


def _has_final_norm(options: _Options, state: dict[str, Any]) -> bool:
    is_wanted = options.decoder_normalize_before and options.decoder_final_norm and not options.no_decoder_final_norm
    return is_wanted and float(state.get("decoder.version", 1)) > 2


def _read_options(path: Path, document: dict[str, Any]) -> _Options:
    cfg = _as_dict(document.get("cfg"))
    model = _as_dict(cfg.get("model"))
    grouped = _as_dict(cfg.get("common")) | _as_dict(cfg.get("task")) | {"arch": model.get("_name")} | model
    values = {key: value for key, value in (_as_dict(document.get("args")) or grouped).items() if value is not None}
    if "arch" not in values:
        raise UserError(f"{path} is not a fairseq checkpoint: it has neither args nor cfg.")
    if "transformer_lm" not in str(values["arch"]):
        raise UserError(f"{path} has arch={values['arch']}. mpipe loads fairseq's transformer_lm architectures.")
    width = values.get("decoder_embed_dim")
    projections = [key for key in ("decoder_input_dim", "decoder_output_dim") if values.get(key, width) != width]
    if refused := [*filter(values.get, _UNSUPPORTED), *projections]:
        raise UserError(f"{path} was trained with {refused[0]}={values[refused[0]]}, which mpipe does not support.")
    try:
        return _Options.model_validate(values)
    except ValidationError as error:
        raise UserError(f"The options of {path} are not supported: {first_problem(error)}.") from None


def _as_dict(group: Any) -> dict[str, Any]:
    return vars(group) if isinstance(group, Namespace) else group if isinstance(group, dict) else {}
