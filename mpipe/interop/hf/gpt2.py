"""Describes OpenAI's GPT-2 as `transformers` stores it."""

from typing import Any, Literal

from mpipe.interop.fields import Count, Layers, Positive, Rate, check_divides
from mpipe.interop.hf.family import ACTIVATIONS, ActivationName, Config, activation_name
from mpipe.interop.naming import Naming
from mpipe.model.decoder.architecture import Architecture
from mpipe.model.decoder.named import openai_gpt2

MODULES = {
    "embed.tokens": "wte.weight",
    "embed.positions": "wpe.weight",
    "attn.norm": "h.{layer}.ln_1.{part}",
    **dict.fromkeys("qkv", "h.{layer}.attn.c_attn.{part}"),
    "out": "h.{layer}.attn.c_proj.{part}",
    "mlp.norm": "h.{layer}.ln_2.{part}",
    "up": "h.{layer}.mlp.c_fc.{part}",
    "down": "h.{layer}.mlp.c_proj.{part}",
    "head.norm": "ln_f.{part}",
    "head": "lm_head.weight",
}
_OPTIONS = {"n_layer": "layers", "n_embd": "dim", "n_head": "kv_heads", "n_inner": "ffn_dim"}
_OPTIONS |= {"n_positions": "max_positions", "layer_norm_epsilon": "norm_eps"}
_OPTIONS |= {"resid_pdrop": "dropout", "attn_pdrop": "attention_dropout"}


class Gpt2Config(Config):
    class_name, prefix, naming = "GPT2LMHeadModel", "transformer.", Naming(MODULES, inputs_first=True)
    options = _OPTIONS

    n_layer: Layers
    n_embd: Count
    n_head: Count
    n_inner: Count | None
    n_positions: Count
    activation_function: ActivationName
    layer_norm_epsilon: Positive
    resid_pdrop: Rate
    embd_pdrop: Rate
    attn_pdrop: Rate
    scale_attn_weights: Literal[True]
    scale_attn_by_inverse_layer_idx: Literal[False]
    add_cross_attention: Literal[False]

    def architecture(self) -> Architecture:
        check_divides(self.n_head, self.n_embd, "n_embd and n_head")
        usual = openai_gpt2(self.n_layer, self.n_embd, self.n_head)
        return self.with_options(usual, activation=ACTIVATIONS[self.activation_function])

    def separate_dropout(self) -> str | None:
        return f"embd_pdrop={self.embd_pdrop}" if self.embd_pdrop != self.resid_pdrop else None

    @classmethod
    def document(cls, architecture: Architecture) -> dict[str, Any]:
        own = {"activation_function": activation_name(architecture.activation), "embd_pdrop": architecture.dropout}
        return super().document(architecture) | own
