"""Reads the config and the weights of a model that runs on `transformers`' own blocks, or refuses it by name."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from mpipe.errors import Say, UserError, first_line
from mpipe.interop.hf.blocks.weights import ConvertedWeights
from mpipe.interop.hf.quantization_config import (
    Matrices,
    check_planned,
    declared_format,
    nf4_options,
    refusal,
    stored_format,
    without_nf4,
)
from mpipe.interop.hf.reader import open_weights, refuse_adapter
from mpipe.model.decoder.architecture import MOST_LAYERS
from mpipe.model.quantization import Nf4
from mpipe.model.transformers.config_changes import text_options
from mpipe.model.transformers.description import TransformersModel
from mpipe.model.transformers.layers import is_inputs_first
from mpipe.model.transformers.skeleton import Document, Unsplittable, auto_class, config_document, parse_config
from mpipe.utils.hub import CONFIG_FILE, Repository

# They say where the config has been, or name code and kernels to download. None changes what the model computes.
_INCIDENTAL = ("_name_or_path", "transformers_version", "auto_map", "attn_implementation", "_attn_implementation")
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers")


def read_blocks(repository: Repository) -> TransformersModel:
    model = model_from_config(document := repository.json(CONFIG_FILE) or {}, repository.name)
    if declared := nf4_options(document):
        model = replace(model, nf4=declared_format(declared, _matrices(model)))
    with suppress(UserError):
        if model.tied or declared:
            weights = _open(replace(repository, downloads=False), model)
            is_tied = model.tied and not weights.has_own_head()
            return replace(model, tied=is_tied, nf4=_format(weights) if declared else None)
    return model


def _matrices(model: TransformersModel) -> Matrices:
    paths = {name: model.blueprint.path_of(packing.dense) for name, packing in model.packable.items()}
    return {name: [path.removesuffix(".weight")] for name, path in paths.items()}


def _format(weights: ConvertedWeights) -> Nf4:
    entries = {name: weights.store.entries[key] for name, key in weights.unconverted.items()}
    return stored_format(_matrices(weights.model), lambda module: entries.get(f"{module}.weight"))


def model_from_config(document: Document, name: str) -> TransformersModel:
    model_type, document = str(document.get("model_type")), without_nf4(document)
    try:
        _check_unread(document, model_type)
        return TransformersModel.of(_without_incidentals(config_document(parse_config(_without_incidentals(document)))))
    except MemoryError as error:
        raise UserError(f"Cannot open {name}. {error}") from None
    except Exception as error:  # The checks of `transformers` raise every kind.
        reason = error if isinstance(error, Unsplittable) else f"its {CONFIG_FILE} is not valid: {first_line(error)}"
        raise UserError(f"mpipe cannot run {name} (model_type {model_type}): {reason}.") from None


def _check_unread(document: Document, model_type: str) -> None:
    """Refuses what `transformers` would take long over, or would read as some other model."""
    import transformers

    options, classes = text_options(document), document.get("architectures") or []
    if document.get("auto_map") and not (
        model_type in transformers.CONFIG_MAPPING and all(hasattr(transformers, each) for each in classes)
    ):
        raise Unsplittable("it comes with its own code, which mpipe never runs")
    auto_class(model_type)
    if quantization := options.get("quantization_config"):
        raise Unsplittable(f"its {refusal(quantization)} (quantization_config), so start from a 16-bit copy of it")
    if document.get("is_encoder_decoder"):
        raise Unsplittable("it is an encoder-decoder model")
    if skips := [key for key in ("layerdrop", "decoder_layerdrop") if options.get(key)]:
        raise Unsplittable(f"it skips blocks at random. Set {skips[0]} to 0 in its {CONFIG_FILE}")
    if any(type(options.get(key)) is int and options[key] > MOST_LAYERS for key in _DEPTHS):
        raise Unsplittable(f"it has more than {MOST_LAYERS} blocks")


def _without_incidentals(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_incidentals(each) for key, each in value.items() if key not in _INCIDENTAL}


def read_weights(repository: Repository, model: TransformersModel, say: Say) -> ConvertedWeights:
    refuse_adapter(repository)
    name, document = repository.name, repository.json(CONFIG_FILE) or {}
    described = model_from_config(document, name)
    if described.transformers_config != model.transformers_config:
        raise UserError(f"The {CONFIG_FILE} of {name} is not the one that mpipe planned with. Run the command again.")
    weights = _open(repository, described)
    weights.check(name, say)
    check_planned(model.nf4, _format(weights) if nf4_options(document) else None, name)
    if described.tied and weights.has_own_head():
        finding = f"{name} has tie_word_embeddings in its {CONFIG_FILE}, but a head of its own"
        if model.tied:
            raise UserError(f"{finding}, which was not planned for. It is downloaded now: run the command again.")
        say(f"Note: {finding}. As in transformers, that head is used.")
    if document.get("auto_map"):
        say(f"Note: {name} comes with code of its own, which is not run. That of transformers takes its place.")
    return weights


def _open(repository: Repository, model: TransformersModel) -> ConvertedWeights:
    weights = ConvertedWeights(model, store := open_weights(repository, model.published.get("transformers_weights")))
    for name, key in weights.unconverted.items() if any(entry.nf4 for entry in store.entries.values()) else ():
        if is_inputs_first(model.blueprint.skeleton.get_submodule(name.rpartition(".")[0])):
            store.entries[key] = store.entries[key].inputs_first()
    return weights
