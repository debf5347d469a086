"""Makes small copies of a config that keep its structure: every layer, and every option that is not a size."""

import re
from collections.abc import Iterator
from typing import Any

from mpipe.model.transformers.config_changes import ADAPTIVE_ROPE
from mpipe.model.transformers.skeleton import Document, config_document, parse_config

VOCABULARY = 96
_WINDOW, _SCAN, _INNER_WIDTH, _EXPERTS, _USUAL_HEAD = 4, 8, 32, 8, 64

_WINDOWS = re.compile(r"window(_size|_len)?$|^attention_chunk_size$|^local_attention$|^floor_scale$|_floor$")
_VOCABULARIES = re.compile(r"vocab_size(_base|_per_layer_input)?$")
_INNER_WIDTHS = re.compile(r"intermediate_size|ffn_dim$|ffn_hidden_size$|^[dn]_inner$|^dff$|^dim_ff$|lora_rank$")
_SCANS = re.compile(r"^(mamba_)?(chunk_size|d_state|(ssm_)?state_size)$")
_EXPERT_COUNTS = re.compile(r"^(moe_)?(num|n)_(local_|routed_)?experts$")
_HEAD_COUNTS = re.compile(r"(^|_)(heads|n_head)$")
_BY_HEAD = re.compile(rf"{_HEAD_COUNTS.pattern}|d_ssm$|^(mamba_)?n_groups$")


def shrunken(document: Document) -> Iterator[Document]:
    """Yields ever larger copies, since some models have constraints between their sizes that the smaller ones break.

    Windows shrink too, so that a few tokens reach beyond them.
    """
    config = parse_config(document)
    whole, text = config_document(config), config.get_text_config(decoder=True)
    others = {key for key in config.sub_configs if getattr(config, key) is not text and text is not config}
    options = text.to_dict()
    width, heads = (options.get(text.attribute_map.get(name, name)) for name in ("hidden_size", "num_attention_heads"))
    heads = heads if type(heads) is int else (width or 0) // _USUAL_HEAD
    ratios = [count / heads for count in (2, 4) if count < heads]
    for ratio, is_thorough in [*((ratio, True) for ratio in ratios), (1.0, True), (1.0, False)]:
        kept = {key: value for key, value in whole.items() if key in others}
        yield _shrink({key: whole[key] for key in whole if key not in others}, width, ratio, is_thorough) | kept


def _shrink(options: Document, width: int | None, ratio: float, is_thorough: bool) -> Document:
    """Multiplies the width and the numbers of heads by `ratio`. If `is_thorough`, the MLP and experts shrink too."""
    per_token = [
        value for key, value in options.items() if re.search("experts_per_tok(en)?$|^(moe_)?top_?k$|^moe_k$", key)
    ]
    groups = options.get("n_group") or options.get("num_expert_group") or 1
    fewest_experts = max(_EXPERTS, 4 * groups, *(2 * count for count in per_token if type(count) is int))

    def shrink(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _shrink(value, width, ratio, is_thorough)
        if isinstance(value, list):
            return [shrink(key, each) for each in value]
        if type(value) is not int:
            return value
        if _WINDOWS.search(key):
            return min(value, _WINDOW)
        if key == "original_max_position_embeddings" and options.get("rope_type", "longrope") not in ADAPTIVE_ROPE:
            return _WINDOW
        if _VOCABULARIES.search(key):
            return min(value, VOCABULARY)
        if key == "pad_token_id":
            return min(value, VOCABULARY - 1)
        if is_thorough and _INNER_WIDTHS.search(key):
            return min(value, _INNER_WIDTH)
        if is_thorough and _SCANS.search(key):
            return min(value, _SCAN)
        if is_thorough and _EXPERT_COUNTS.search(key):
            return min(value, fewest_experts)
        is_a_width = value in (width, 2 * (width or 0)) and re.search("size$|dim$|d_model|embd$|width$", key)
        return max(round(value * ratio), 1) if is_a_width or _BY_HEAD.search(key) else value

    return {key: shrink(key, value) for key, value in options.items()}


def most_heads_ratio(real: Document, small: Document) -> float:
    """Returns how many times more heads of any kind the real config has than its copy, at most."""
    large, little = (parse_config(each).get_text_config(decoder=True).to_dict() for each in (real, small))
    counts = (key for key, value in little.items() if _HEAD_COUNTS.search(key) and type(value) is int and value)
    return max((large[key] / little[key] for key in counts), default=1.0)
