"""Describes Llama, Mistral, Qwen2 and Qwen3 as `transformers` stores them. They differ in biases, windows and norms."""

from dataclasses import replace
from typing import Any, Literal

from mpipe.interop.fields import Count, Layers, Positive, Rate, check_divides
from mpipe.interop.hf.family import Config
from mpipe.interop.hf.rope import RopeParameters, rope_document
from mpipe.interop.naming import Naming
from mpipe.model.decoder.architecture import Architecture
from mpipe.model.decoder.named import llama

_MODULES = {
    "embed.tokens": "embed_tokens.weight",
    "attn.norm": "layers.{layer}.input_layernorm.{part}",
    **{name: f"layers.{{layer}}.self_attn.{name[0]}_proj.{{part}}" for name in ("q", "k", "v", "out")},
    **{f"attn.{name}": f"layers.{{layer}}.self_attn.{name}.{{part}}" for name in ("q_norm", "k_norm")},
    "mlp.norm": "layers.{layer}.post_attention_layernorm.{part}",
    **{name: f"layers.{{layer}}.mlp.{name}_proj.{{part}}" for name in ("gate", "up", "down")},
    "head.norm": "norm.{part}",
    "head": "lm_head.weight",
}
_OPTIONS = {"num_hidden_layers": "layers", "hidden_size": "dim", "intermediate_size": "ffn_dim"}
_OPTIONS |= {"num_key_value_heads": "kv_heads", "rms_norm_eps": "norm_eps", "attention_dropout": "attention_dropout"}


class _SharedConfig(Config):
    prefix, naming, options = "model.", Naming(_MODULES), _OPTIONS
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")

    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Layers
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Count | None = None
    hidden_act: Literal["silu", "swish"]
    rms_norm_eps: Positive
    attention_dropout: Rate | None
    max_position_embeddings: Count
    rope_parameters: RopeParameters

    def architecture(self) -> Architecture:
        dim, queries = self.hidden_size, self.num_attention_heads
        heads, size = self.num_key_value_heads, self.head_dim or dim // queries
        check_divides(heads, queries, "num_attention_heads and num_key_value_heads")
        if size % 2 or not size:
            raise ValueError(f"head_dim is {size}, and rotary positions need pairs of features")
        rotary = self.rope_parameters.rotary(self.max_position_embeddings)
        usual = llama(self.num_hidden_layers, dim, self.intermediate_size, queries, heads, rotary)
        return self.with_options(usual, head_size=size)

    @classmethod
    def document(cls, architecture: Architecture) -> dict[str, Any]:
        own = {"num_attention_heads": architecture.query_heads, "head_dim": architecture.head_dim, "hidden_act": "silu"}
        rope = rope_document(architecture.rotary) if architecture.rotary else {}
        return super().document(architecture) | own | rope


class LlamaConfig(_SharedConfig):
    class_name = "LlamaForCausalLM"

    attention_bias: bool
    mlp_bias: bool
    rope_interleaved: Literal[False] = False

    def architecture(self) -> Architecture:
        bias = self.attention_bias
        return replace(super().architecture(), qkv_bias=bias, attention_out_bias=bias, mlp_bias=self.mlp_bias)

    @classmethod
    def document(cls, architecture: Architecture) -> dict[str, Any]:
        biases = {"attention_bias": architecture.qkv_bias, "mlp_bias": architecture.mlp_bias}
        return super().document(architecture) | biases


class MistralConfig(_SharedConfig):
    class_name = "MistralForCausalLM"

    sliding_window: Count | None
    layer_types: None = None

    def architecture(self) -> Architecture:
        return replace(super().architecture(), windows=(self.sliding_window,))

    @classmethod
    def document(cls, architecture: Architecture) -> dict[str, Any]:
        return super().document(architecture) | {"sliding_window": architecture.window(0)}


class Qwen2Config(_SharedConfig):
    class_name = "Qwen2ForCausalLM"

    sliding_window: Count | None
    layer_types: list[Literal["full_attention", "sliding_attention"]]

    def architecture(self) -> Architecture:
        windows = tuple(self.sliding_window if kind == "sliding_attention" else None for kind in self.layer_types)
        return replace(super().architecture(), qkv_bias=True, windows=windows if any(windows) else (None,))

    @classmethod
    def document(cls, architecture: Architecture) -> dict[str, Any]:
        windows = [architecture.window(layer) for layer in range(architecture.layers)]
        return super().document(architecture) | {
            "use_sliding_window": any(windows),
            "sliding_window": next(filter(None, windows), None),
            "max_window_layers": windows.count(None),
            "layer_types": ["sliding_attention" if window else "full_attention" for window in windows],
        }


class Qwen3Config(Qwen2Config):
    class_name = "Qwen3ForCausalLM"

    attention_bias: bool

    def architecture(self) -> Architecture:
        bias = self.attention_bias
        return replace(super().architecture(), qkv_bias=bias, attention_out_bias=bias, qk_norm=True)

    @classmethod
    def document(cls, architecture: Architecture) -> dict[str, Any]:
        return super().document(architecture) | {"attention_bias": architecture.qkv_bias}
