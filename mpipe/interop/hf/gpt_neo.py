"""Describes EleutherAI's GPT-Neo as `transformers` stores it."""

from typing import Any, Literal

from mpipe.interop.fields import Count, Layers, Positive, Rate, check_divides
from mpipe.interop.hf import gpt2
from mpipe.interop.hf.family import ACTIVATIONS, ActivationName, Config, activation_name
from mpipe.interop.naming import Naming
from mpipe.model.decoder.architecture import Architecture
from mpipe.model.decoder.named import gpt_neo

_PROJECTIONS = {name: f"h.{{layer}}.attn.attention.{name}_proj.{{part}}" for name in ("q", "k", "v", "out")}
_OPTIONS = {"num_layers": "layers", "hidden_size": "dim", "num_heads": "kv_heads", "intermediate_size": "ffn_dim"}
_OPTIONS |= {"max_position_embeddings": "max_positions", "layer_norm_epsilon": "norm_eps"}
_OPTIONS |= {"resid_dropout": "dropout", "attention_dropout": "attention_dropout"}


class GptNeoConfig(Config):
    class_name, prefix, naming = "GPTNeoForCausalLM", "transformer.", Naming(gpt2.MODULES | _PROJECTIONS)
    options = _OPTIONS

    num_layers: Layers
    hidden_size: Count
    num_heads: Count
    intermediate_size: Count | None
    max_position_embeddings: Count
    attention_layers: list[Literal["global", "local"]]
    window_size: Count
    activation_function: ActivationName
    layer_norm_epsilon: Positive
    resid_dropout: Rate
    embed_dropout: Rate
    attention_dropout: Rate

    def architecture(self) -> Architecture:
        check_divides(self.num_heads, self.hidden_size, "hidden_size and num_heads")
        usual = gpt_neo(self.num_layers, self.hidden_size, self.num_heads)
        windows = tuple(self.window_size if kind == "local" else None for kind in self.attention_layers)
        return self.with_options(usual, windows=windows, activation=ACTIVATIONS[self.activation_function])

    def separate_dropout(self) -> str | None:
        return f"embed_dropout={self.embed_dropout}" if self.embed_dropout != self.resid_dropout else None

    @classmethod
    def document(cls, architecture: Architecture) -> dict[str, Any]:
        kinds = ["local" if architecture.window(layer) else "global" for layer in range(architecture.layers)]
        return super().document(architecture) | {
            "attention_types": [[kinds, 1]],
            "window_size": next(filter(None, architecture.windows), 256),
            "activation_function": activation_name(architecture.activation),
            "embed_dropout": architecture.dropout,
        }
