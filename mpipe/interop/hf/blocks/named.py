"""The shapes of the shipped recipes' models that run on `transformers`' own blocks, for planning with no network."""

from mpipe.model.transformers.skeleton import Document

_GEMMA3_4B_TEXT = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}

HUB_CONFIGS: dict[str, Document] = {
    "google/gemma-3-4b-it": {
        "model_type": "gemma3",
        "text_config": _GEMMA3_4B_TEXT | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "vision_config": _SIGLIP | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
    },
}
