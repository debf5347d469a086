"""Chooses what runs a published model: the built-in decoder if it can, or else `transformers`' own blocks."""

from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from mpipe.interop.hf import reader
from mpipe.interop.hf.blocks.reader import read_blocks
from mpipe.interop.hf.blocks.translation import BlocksTranslation
from mpipe.interop.hf.configs import FAMILIES, options_of, parse, read_config
from mpipe.interop.hf.decoder_translation import DecoderTranslation
from mpipe.interop.hf.quantization_config import without_nf4
from mpipe.interop.hf.translation import Translation
from mpipe.model.causal import CausalModel
from mpipe.model.decoder.architecture import Architecture
from mpipe.utils.hub import CONFIG_FILE, Repository

# `transformers` computes these in more ways than the decoder does.
_OPEN_OPTIONS = {"hidden_act", "activation_function", "rope_parameters", "scale_attn_weights"}
_OPEN_OPTIONS |= {"scale_attn_by_inverse_layer_idx", "layer_types"}


def translation_of(model: CausalModel) -> Translation:
    return DecoderTranslation(model) if isinstance(model, Architecture) else BlocksTranslation(model)


def computes_the_same(one: CausalModel, other: CausalModel) -> bool:
    return translation_of(one).mathematics == translation_of(other).mathematics


def read_model(repository: Repository) -> CausalModel:
    """Downloads no weights. Those already here may show that the head is not tied."""
    reader.refuse_adapter(replace(repository, downloads=False))
    document = repository.json(CONFIG_FILE)
    return read_blocks(repository) if document and _needs_blocks(document) else reader.read_architecture(repository)


def published_config(repository: Repository) -> dict[str, Any]:
    document = repository.json(CONFIG_FILE)
    return without_nf4(document) if document and _needs_blocks(document) else read_config(repository).to_diff_dict()


def _needs_blocks(document: dict[str, Any]) -> bool:
    if str(document.get("model_type")) not in FAMILIES:
        return True
    try:
        options_of(parse(document))
    except ValidationError as error:
        return all(problem["loc"] and problem["loc"][0] in _OPEN_OPTIONS for problem in error.errors())
    except ValueError:
        return bool(document.get("per_layer_config"))
    return False
