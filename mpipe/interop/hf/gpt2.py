"""Describes OpenAI's GPT-2 as `transformers` stores it."""

from dataclasses import replace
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


class Gpt2Config(Config):
    class_name, prefix, naming = "GPT2LMHeadModel", "transformer.", Naming(MODULES, inputs_first=True)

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
        return replace(
            openai_gpt2(self.n_layer, self.n_embd, self.n_head),
            ffn_dim=self.n_inner or 4 * self.n_embd,
            vocab_size=self.vocab_size,
            max_positions=self.n_positions,
            activation=ACTIVATIONS[self.activation_function],
            norm_eps=self.layer_norm_epsilon,
            tied=self.tie_word_embeddings,
            dropout=self.resid_pdrop,
            attention_dropout=self.attn_pdrop,
        )

    def separate_dropout(self) -> str | None:
        return f"embd_pdrop={self.embd_pdrop}" if self.embd_pdrop != self.resid_pdrop else None

    @classmethod
    def document(cls, architecture: Architecture) -> dict[str, Any]:
        return {
            "n_layer": architecture.layers,
            "n_embd": architecture.dim,
            "n_head": architecture.kv_heads,
            "n_inner": architecture.ffn_dim,
            "n_positions": architecture.max_positions,
            "activation_function": activation_name(architecture.activation),
            "layer_norm_epsilon": architecture.norm_eps,
            "embd_pdrop": architecture.dropout,
            "resid_pdrop": architecture.dropout,
            "attn_pdrop": architecture.attention_dropout,
        }
