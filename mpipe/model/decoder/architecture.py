"""The options of the one decoder, and the named architectures that fix them."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from mpipe.errors import UserError, did_you_mean


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class Rotary:
    """Positions as rotations of queries and keys. A scaling slows them to fit a longer context."""

    theta: float
    context: int
    """The length that the model is meant for. It limits nothing."""
    scaling: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0
    original_context: int = 0
    turns: tuple[float, float] = (0.0, 0.0)
    """Rotations with fewer turns than the first in the original context are slowed fully. Above the second, not."""
    truncate: bool = True
    """YaRN's blend begins and ends on whole features."""
    gain: float = 1.0
    """YaRN's factor on both queries and keys."""

    @property
    def longest(self) -> int:
        """The longest sample that the model was made for. YaRN's configs often give the length before scaling."""
        return max(self.context, int(self.factor * self.original_context) if self.scaling == "yarn" else 0)


MOST_LAYERS = 512

Activation = Literal["relu", "gelu", "gelu_accurate", "swiglu"]


@dataclass(frozen=True)
class Architecture:
    layers: int
    dim: int
    ffn_dim: int
    kv_heads: Annotated[int, Field(alias="heads")]
    """Each key/value head, with its queries, is the least that a rank can hold. Checkpoints store it as `heads`."""
    vocab_size: int = 50264
    activation: Activation = "gelu"
    learned_positions: bool = False
    max_positions: int | None = None
    """How many learned positions there are. None until the length of a sample decides it."""
    first_position: int = 2
    """The row of a sample's first token. fairseq keeps rows 0 and 1 for padding."""
    rotary: Rotary | None = None
    """With neither this nor learned positions, they are sinusoidal."""
    scale_embedding: bool = True
    tied: bool = False
    queries_per_head: int = 1
    head_size: int | None = None
    """None: the width, shared out among the query heads."""
    scale_scores: bool = True
    windows: tuple[int | None, ...] = (None,)
    """The tokens that a query sees, itself included, by layer and repeating. None: all before it."""
    qkv_bias: bool = True
    attention_out_bias: bool = True
    mlp_bias: bool = True
    norm: Literal["layer", "rms"] = "layer"
    norm_eps: float = 1e-5
    pre_norm: bool = True
    final_norm: bool = True
    init: Literal["fairseq", "gpt2", "megatron", "llama"] = "fairseq"
    dropout: float = 0.1
    attention_dropout: float = 0.1
    activation_dropout: float = 0.0
    train_layers: int | None = None
    """Only the last so many blocks learn. With 0 the model is for inference."""
    lora: Lora | None = None
    """Only adapters learn, in the blocks that `train_layers` allows."""

    def check(self) -> None:
        """For one that was read from a file."""
        sizes = (self.dim, self.ffn_dim, self.kv_heads, self.vocab_size, self.queries_per_head, self.head_size or 1)
        if not 0 < self.layers <= MOST_LAYERS or not all(0 < size < 2**31 for size in sizes) or not self.windows:
            raise ValueError(f"the model must have 1 to {MOST_LAYERS} blocks, and sizes above 0")
        if self.learned_positions and not self.max_positions:
            raise ValueError("the model has learned positions, but no number of them")

    @property
    def frozen_layers(self) -> int:
        return 0 if self.train_layers is None else max(self.layers - self.train_layers, 0)

    @property
    def plain(self) -> "Architecture":
        """With no adapters and nothing frozen."""
        return replace(self, train_layers=None, lora=None)

    @property
    def for_inference(self) -> "Architecture":
        return replace(self.plain, train_layers=0, dropout=0.0, attention_dropout=0.0, activation_dropout=0.0)

    @property
    def query_heads(self) -> int:
        return self.kv_heads * self.queries_per_head

    @property
    def head_dim(self) -> int:
        return self.head_size or self.dim // self.query_heads

    def window(self, layer: int) -> int | None:
        return self.windows[layer % len(self.windows)]


def _gpt3(layers: int, dim: int, heads: int) -> Architecture:
    shape = Architecture(layers, dim, 4 * dim, heads)
    return replace(shape, learned_positions=True, tied=True, dropout=0.0, attention_dropout=0.0)


def openai_gpt2(layers: int, dim: int, heads: int) -> Architecture:
    return Architecture(
        layers,
        dim,
        4 * dim,
        heads,
        vocab_size=50257,
        activation="gelu_accurate",
        learned_positions=True,
        max_positions=1024,
        first_position=0,
        scale_embedding=False,
        tied=True,
        init="gpt2",
    )


def gpt_neo(layers: int, dim: int, heads: int) -> Architecture:
    return replace(
        openai_gpt2(layers, dim, heads),
        max_positions=2048,
        scale_scores=False,
        windows=(None, 256),
        qkv_bias=False,
        dropout=0.0,
        attention_dropout=0.0,
    )


def llama(layers: int, dim: int, ffn_dim: int, query_heads: int, kv_heads: int, rotary: Rotary) -> Architecture:
    return Architecture(
        layers,
        dim,
        ffn_dim,
        kv_heads,
        activation="swiglu",
        first_position=0,
        rotary=rotary,
        scale_embedding=False,
        queries_per_head=query_heads // kv_heads,
        head_size=dim // query_heads,
        qkv_bias=False,
        attention_out_bias=False,
        mlp_bias=False,
        norm="rms",
        init="llama",
        dropout=0.0,
        attention_dropout=0.0,
    )


ARCHITECTURES = {
    # Pre-norm, as up to fairseq 0.10. Later releases made this one architecture post-norm.
    "transformer_lm": Architecture(6, 512, 2048, 8, activation="relu", attention_dropout=0.0),
    "transformer_lm_big": Architecture(12, 1024, 4096, 16, activation="relu", attention_dropout=0.0),
    "transformer_lm_gpt": Architecture(12, 768, 3072, 12),
    "transformer_lm_gpt2_tiny": Architecture(2, 64, 64, 1),
    "transformer_lm_gpt2_small": Architecture(24, 1024, 4096, 16),
    "transformer_lm_gpt2_medium": Architecture(36, 1280, 5120, 20),
    "transformer_lm_gpt2_big": Architecture(48, 1600, 6400, 25),
    "transformer_lm_gpt2_big_wide": Architecture(24, 2048, 8192, 32),
    "transformer_lm_gpt2_bigger": Architecture(48, 2048, 8192, 32),
    "transformer_lm_gpt3_small": _gpt3(12, 768, 12),
    "transformer_lm_gpt3_medium": _gpt3(24, 1024, 16),
    "transformer_lm_gpt3_large": _gpt3(24, 1536, 16),
    "transformer_lm_gpt3_xl": _gpt3(24, 2048, 32),
    "transformer_lm_gpt3_2_7": _gpt3(32, 2560, 32),
    "transformer_lm_gpt3_6_7": _gpt3(32, 4096, 32),
    "transformer_lm_gpt3_13": _gpt3(40, 5120, 40),
    "transformer_lm_gpt3_175": _gpt3(96, 12288, 96),
    "transformer_lm_megatron": Architecture(72, 3072, 12288, 32, tied=True, init="megatron"),
    "transformer_lm_megatron_11b": Architecture(72, 3072, 18432, 32, 51200, tied=True, init="megatron"),
    "gpt2": openai_gpt2(12, 768, 12),
    "gpt2_medium": openai_gpt2(24, 1024, 16),
    "gpt2_large": openai_gpt2(36, 1280, 20),
    "gpt2_xl": openai_gpt2(48, 1600, 25),
    "gpt_neo_125m": gpt_neo(12, 768, 12),
    "gpt_neo_1_3b": gpt_neo(24, 2048, 16),
    "gpt_neo_2_7b": gpt_neo(32, 2560, 20),
    "smollm2_135m": replace(llama(30, 576, 1536, 9, 3, Rotary(1e5, 8192)), vocab_size=49152, tied=True),
    "qwen2_5_7b": replace(
        llama(28, 3584, 18944, 28, 4, Rotary(1e6, 131072)), vocab_size=152064, qkv_bias=True, norm_eps=1e-6
    ),
}

HUB_ARCHITECTURES = {
    "openai-community/gpt2": "gpt2",
    "openai-community/gpt2-medium": "gpt2_medium",
    "openai-community/gpt2-large": "gpt2_large",
    "openai-community/gpt2-xl": "gpt2_xl",
    "EleutherAI/gpt-neo-125m": "gpt_neo_125m",
    "EleutherAI/gpt-neo-1.3B": "gpt_neo_1_3b",
    "EleutherAI/gpt-neo-2.7B": "gpt_neo_2_7b",
    "HuggingFaceTB/SmolLM2-135M": "smollm2_135m",
    "Qwen/Qwen2.5-7B": "qwen2_5_7b",
}
"""Pretrained models whose shape is known without the network."""


def named_architecture(name: str) -> Architecture:
    if name not in ARCHITECTURES:
        raise UserError(f"Unknown arch {name}.{did_you_mean(name, ARCHITECTURES)}")
    return ARCHITECTURES[name]
