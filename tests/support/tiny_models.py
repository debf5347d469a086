"""Makes a tiny model with random weights for any causal type in `transformers`, from that type's default config."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedModel, logging

from mpipe.model.transformers.config_changes import with_vocabulary
from mpipe.model.transformers.shrinking import VOCABULARY, shrunken
from mpipe.model.transformers.skeleton import Document, auto_class, config_document, parse_config, quietly

_DEPTHS = re.compile(r"^(num_(hidden_|decoder_)?layers|n_layers?|decoder_layers|encoder_layers|depth)$")
_MOST_PARAMETERS = 60_000_000
_HEADS = {"head_dim": 32, "num_key_value_heads": 2}
_CONVOLUTIONS = {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2}
_NO_SHARING = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
_SMALL_AUDIO = dict.fromkeys(["hidden_size", "ext_pw_out_channel", "depthwise_separable_out_channel"], 64)
_SMALL_AUDIO |= {"nemo_conv_channels": 16, "num_blocks": 1}
# What these types' defaults leave unset, and their published configs give.
_OPTIONS = {
    "dbrx": {"d_model": 2048, "attn_config": {"rope_theta": 1e4, "kv_n_heads": 4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    **dict.fromkeys(["lfm2", "lfm2_moe"], _CONVOLUTIONS),
    **dict.fromkeys(["hunyuan_v1_dense", "hunyuan_v1_moe", "ministral", "nemotron"], _HEADS),
    "gemma4": {"text_config": _NO_SHARING},
    "gemma4_text": _NO_SHARING,
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "phi4_multimodal": {"audio_config": _SMALL_AUDIO, "vision_config": {"hidden_size": 64}},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    # Unless its jitter is 0, this router samples its experts in training, and no two runs can be compared.
    "phimoe": {"router_jitter_noise": 0.0},
}


def tiny_model(model_type: str, layers: int = 4, tokens: int = VOCABULARY, **options: Any) -> PreTrainedModel:
    """Returns it in evaluation mode, with eager attention and experts. Raises `ValueError` if no small copy runs."""
    given = {"is_decoder": True} if hasattr(CONFIG_MAPPING[model_type], "is_decoder") else {}
    try:
        with quietly():
            default = AutoConfig.for_model(model_type, **given | _OPTIONS.get(model_type, {}) | options)
    except Exception as error:
        raise ValueError(f"its default config is not valid: {error!r}") from None
    failure: object = "each copy is too large"
    for small in shrunken(config_document(default)):
        resized = small if tokens == VOCABULARY else with_vocabulary(small, tokens, True)
        for depth in (layers, 2 * layers, 1000):
            try:
                if model := _built(_shallow(resized, depth)):
                    return model
            except Exception as error:
                failure = error
    raise ValueError(f"no tiny copy runs: {failure!r}")


def save_tiny_model(folder: Path, model_type: str, layers: int = 4, **options: Any) -> PreTrainedModel:
    model = tiny_model(model_type, layers, **options)
    logging.disable_progress_bar()
    with quietly():
        model.save_pretrained(folder)
    return model


def _built(document: Document) -> PreTrainedModel | None:
    def build() -> PreTrainedModel:
        choices = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
        return auto_class(document["model_type"]).from_config(parse_config(document), **choices).eval()

    with quietly(), torch.no_grad():
        with torch.device("meta"), suppress(NotImplementedError):
            if build().num_parameters() > _MOST_PARAMETERS:
                return None
        torch.manual_seed(0)
        model = build()
        for parameter in model.parameters():  # Zeros and ones would hide a bias or a norm that is left out.
            parameter.add_(torch.randn_like(parameter), alpha=0.03)
        if not model(input_ids=torch.arange(4, 12)[None], use_cache=False).logits.isfinite().all():
            raise ValueError("its logits are not finite")
    return model


def _shallow(options: Document, layers: int, is_a_tower: bool = False) -> Document:
    """Keeps the first and the last few layers of a text model, and one of any other tower."""
    depths = {key: value for key, value in options.items() if _DEPTHS.match(key) and type(value) is int}
    kept, changed = 1 if is_a_tower else layers, dict(options)
    for key, value in options.items():
        if key in depths:
            changed[key] = min(value, kept)
        elif isinstance(value, list) and len(value) in depths.values() and len(value) > kept:
            changed[key] = value[: kept // 2] + value[kept // 2 - kept :]
        elif key == "per_layer_config" and value and (depth := max(depths.values())) > kept:
            numbers = [*range(kept // 2), *range(depth - kept + kept // 2, depth)]
            changed[key] = {str(numbers.index(int(n))): own for n, own in value.items() if int(n) in numbers}
        elif isinstance(value, dict):
            changed[key] = _shallow(value, layers, is_a_tower or bool(re.search("vision|audio", key)))
    return changed
