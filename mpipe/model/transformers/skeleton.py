"""Builds a model of `transformers` on the meta device, where its weights take no memory."""

import json
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from mpipe.hardware.meter import on_host

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

Document = dict[str, Any]
"""The contents of a `config.json`."""
OWN_KERNELS = "mpipe"
"""`transformers` knows mpipe's attention and experts by this name."""


class Unsplittable(ValueError):
    """Says why mpipe cannot run a model as a chain of units."""


@contextmanager
def quietly() -> Iterator[None]:
    """Keeps `transformers` from remarking on a config once for each process that reads it."""
    from transformers import logging

    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(before)


def parse_config(document: Document) -> "PreTrainedConfig":
    """Reads it as `from_pretrained` does, but never runs code that came with the model."""
    from transformers import AutoConfig

    with tempfile.TemporaryDirectory() as folder, quietly():
        (Path(folder) / "config.json").write_text(json.dumps(document), encoding="utf-8")
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = ""
    return config


def config_document(config: "PreTrainedConfig") -> Document:
    """Returns every option, so that none depends on the defaults of a later release."""
    document: Document = json.loads(config.to_json_string(use_diff=False))
    return document


def auto_class(model_type: str) -> Any:
    """Returns the class with which a user loads this type. For some multimodal types, that gives the text part."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.models.auto import modeling_auto

    if model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return AutoModelForCausalLM
    if model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return AutoModelForImageTextToText
    raise Unsplittable("the installed transformers has no causal language model of that type")


def build_skeleton(document: Document, attention: str | None, experts: str) -> "PreTrainedModel":
    """Returns the model in evaluation mode. An `attention` of None is the model's default."""
    from transformers import initialization

    choices = {"attn_implementation": attention, "experts_implementation": experts, "dtype": torch.float32}
    with on_host(), quietly(), torch.device("meta"), initialization.meta_device_safe_creation_ops():
        model = auto_class(document["model_type"]).from_config(
            parse_config(document), trust_remote_code=False, **choices
        )
    return model.eval()


def text_decoder(model: "PreTrainedModel") -> "PreTrainedModel":
    """Returns the part that has the blocks, without the head or any other tower."""
    decoder: Any = model.get_decoder()
    # One type calls its head the decoder.
    return cast("PreTrainedModel", decoder if hasattr(decoder, "config") else model.base_model)


def compute_constants(model: "PreTrainedModel") -> None:
    """Gives values to the buffers that no checkpoint holds, such as rotary frequencies, as `from_pretrained` does."""
    with on_host(), quietly(), torch.random.fork_rng(devices=[]):
        for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
            replace_tensor(model, name, torch.zeros_like(buffer, device="cpu"))
        for module in model.modules():
            vars(module).pop("_is_hf_initialized", None)
        model.initialize_weights()


def replace_tensor(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(path), attribute, tensor)


def stored_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the parameters and buffers that a checkpoint holds, each under its first name."""
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        first.setdefault(id(tensor), (name, tensor))
    return {name: tensor for name, tensor in first.values() if tensor.numel()}
