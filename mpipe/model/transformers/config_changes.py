"""Applies mpipe's settings to a config of `transformers`, whose types each have names of their own for them."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mpipe.model.transformers.skeleton import Document

# Other towers' options stay as they are.
_TEXT_PARTS = ("text_config", "attn_config", "ffn_config")
ADAPTIVE_ROPE = ("longrope", "dynamic")
"""These rotary types choose their frequencies by the longest sequence in a call."""


def text_options(document: Document) -> Document:
    return {key: value for options in _parts(document) for key, value in options.items()}


def _parts(document: Document) -> Iterator[Document]:
    yield document
    for key in _TEXT_PARTS:
        if isinstance(document.get(key), dict):
            yield from _parts(document[key])


def fixed_rotary_length(document: Document) -> int | None:
    """Returns the length up to which adaptive rotary frequencies stay the same, if the model has such."""
    options = text_options(document)
    rope = options.get("rope_parameters") or {}
    by_layer_type = [each for each in (rope, *rope.values()) if isinstance(each, dict)]
    lengths = (
        each["original_max_position_embeddings"] if kind == "longrope" else options["max_position_embeddings"]
        for each in by_layer_type
        if (kind := each.get("rope_type")) in ADAPTIVE_ROPE
    )
    return min(lengths, default=None)


def _changed(document: Document, change: Callable[[str, Any], Any]) -> Document:
    return {
        key: _changed(value, change) if key in _TEXT_PARTS and isinstance(value, dict) else change(key, value)
        for key, value in document.items()
    }


def with_vocabulary(document: Document, size: int, is_tied: bool) -> Document:
    def change(key: str, value: Any) -> Any:
        return size if key == "vocab_size" else value and is_tied if key == "tie_word_embeddings" else value

    return _changed(document, change)


def dropout_setting(key: str, value: object) -> str | None:
    """Returns which of mpipe's settings stands for an option, if that is a rate of dropout."""
    if not re.search("dropout|pdrop", key) or type(value) not in (int, float) or "classifier" in key:
        return None
    return "attention_dropout" if "att" in key else "activation_dropout" if "activation" in key else "dropout"


def with_dropout(document: Document, rates: Mapping[str, float | None]) -> Document:
    def change(key: str, value: Any) -> Any:
        rate = rates.get(dropout_setting(key, value) or "")
        return value if rate in (None, value) else rate  # MPT's config takes 0, but not 0.0.

    return _changed(document, change)


def with_router_loss(document: Document, coefficient: float | None) -> Document:
    def change(key: str, value: Any) -> Any:
        if key == "output_router_logits":
            return bool(coefficient)
        return coefficient if key.endswith("aux_loss_coef") else value

    return document if coefficient is None else _changed(document, change)
