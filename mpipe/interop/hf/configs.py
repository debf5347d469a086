"""Converts between mpipe's architectures and the `config.json` that `transformers` reads and writes."""

from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError

from mpipe.errors import UserError, first_line, first_problem
from mpipe.interop.fields import Layers
from mpipe.interop.hf.family import Config
from mpipe.interop.hf.gpt2 import Gpt2Config
from mpipe.interop.hf.gpt_neo import GptNeoConfig
from mpipe.interop.hf.llama import LlamaConfig, MistralConfig, Qwen2Config, Qwen3Config
from mpipe.interop.hf.quantization_config import without_nf4
from mpipe.model.decoder.architecture import Architecture
from mpipe.model.transformers.skeleton import quietly
from mpipe.utils.hub import CONFIG_FILE, Repository

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

FAMILIES: dict[str, type[Config]] = {
    "gpt2": Gpt2Config,
    "gpt_neo": GptNeoConfig,
    "llama": LlamaConfig,
    "mistral": MistralConfig,
    "qwen2": Qwen2Config,
    "qwen3": Qwen3Config,
}


class _Depth(BaseModel):
    """Checks the numbers of layers before `transformers` makes lists of those lengths."""

    num_hidden_layers: Layers = 1
    attention_types: list[tuple[list[str], Layers]] | None = None


def read_config(repository: Repository) -> "PreTrainedConfig":
    """Returns a config that `options_of` accepts, or refuses it by the name of an option."""
    document = repository.json(CONFIG_FILE)
    if document is None:
        raise UserError(f"{repository.name} has no {CONFIG_FILE}, and is neither an mpipe nor a fairseq checkpoint.")
    model_type = str(document.get("model_type"))
    if model_type not in FAMILIES:
        raise UserError(f"{repository.name} has model_type {model_type}, which is not what mpipe planned with.")
    try:
        if missing := [key for key in FAMILIES[model_type].sizes if key not in document]:
            raise ValueError(f"it lacks {missing[0]}")
        options_of(config := parse(document)).architecture()
        return config
    except ValueError as error:
        reason = _describe(error) if isinstance(error, ValidationError) else error
    raise UserError(f"The {CONFIG_FILE} of {repository.name} (model_type {model_type}) is not supported: {reason}.")


def parse(document: dict[str, Any]) -> "PreTrainedConfig":
    """Has `transformers` fill in its defaults, and resolve aliases and older spellings."""
    from transformers import AutoConfig

    _Depth.model_validate(document)
    try:
        with quietly():
            config: PreTrainedConfig = AutoConfig.for_model(**deepcopy(without_nf4(document)))
            if getattr(config, "rope_parameters", None):
                config.standardize_rope_params()  # As the model does again, when every key has been set.
    except Exception as error:  # Its checks raise every kind.
        raise ValueError(first_line(error)) from None
    return config


def options_of(config: "PreTrainedConfig") -> Config:
    family = FAMILIES[config.model_type]
    if config.is_heterogeneous:
        raise ValueError("per_layer_config: the layers must be alike")
    return family.model_validate({key: getattr(config, key) for key in family.model_fields if hasattr(config, key)})


def config_for(architecture: Architecture, base: dict[str, Any]) -> "PreTrainedConfig | None":
    """Returns the `base` config with what has changed, or else one of the first type that computes the same."""
    documents = [_document(model_type, architecture) for model_type in FAMILIES]
    with suppress(ValueError, KeyError):
        model_type = base["model_type"]
        before, now = _document(model_type, options_of(parse(base)).architecture()), _document(model_type, architecture)
        changed = {key: value for key, value in now.items() if key == "architectures" or before[key] != value}
        # The code and the weights that those two name do not come along.
        kept = {key: value for key, value in base.items() if key not in ("auto_map", "transformers_weights")}
        documents = [kept | changed, kept | now, *documents]
    for document in documents:
        with suppress(ValueError):
            if mathematics(options_of(config := parse(document)).architecture()) == mathematics(architecture):
                return config
    return None


def to_document(config: "PreTrainedConfig") -> dict[str, Any]:
    """Adds the older spellings, without which earlier releases of `transformers` silently use their defaults."""
    document: dict[str, Any] = config.to_diff_dict()
    if rope := dict(document.get("rope_parameters") or {}):
        document["rope_theta"] = rope.pop("rope_theta")
        document["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    return document | {"torch_dtype": document.get("dtype"), "tie_word_embeddings": config.tie_word_embeddings}


def mathematics(architecture: Architecture) -> Architecture:
    """Returns the architecture in one spelling, and without what only training or storage depends on."""
    windows = tuple(map(architecture.window, range(architecture.layers)))
    spelled = replace(architecture, windows=windows, head_size=architecture.head_dim, nf4=None)
    return replace(spelled, init="gpt2", dropout=0.0, attention_dropout=0.0, activation_dropout=0.0)


def _document(model_type: str, architecture: Architecture) -> dict[str, Any]:
    family = FAMILIES[model_type]
    shared = {"vocab_size": architecture.vocab_size, "tie_word_embeddings": architecture.tied}
    return {"model_type": model_type, "architectures": [family.class_name], **family.document(architecture), **shared}


def _describe(error: ValidationError) -> str:
    value = error.errors()[0]["input"]
    return first_problem(error) + (f", not {value!r}" if isinstance(value, str | float | int) else "")
