"""The options of the built-in decoder. Checkpoints store them under these names."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from mpipe.model.quantization import Nf4


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...]
    """The matrices of a block by name, and `embed` and `head`."""
    dropout: float = 0.0
    """The rate on each adapter's input. The embedding's has none."""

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


Activation = Literal["relu", "gelu", "gelu_accurate", "swiglu"]


@dataclass(frozen=True)
class DecoderOptions:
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
    """Only the last so many blocks learn. With 0 the model is for inference, and any adapters are frozen too."""
    lora: Lora | None = None
    """Only adapters learn, in the blocks that `train_layers` allows."""
    block: tuple[str, ...] = ("attn", "mlp")
    """The types of the units in each block."""
    qk_norm: bool = False
    """Each head of the queries and keys goes through an RMSNorm before it is rotated."""
    nf4: Nf4 | None = None

    @property
    def frozen_layers(self) -> int:
        return 0 if self.train_layers is None else max(self.layers - self.train_layers, 0)

    @property
    def query_heads(self) -> int:
        return self.kv_heads * self.queries_per_head

    @property
    def head_dim(self) -> int:
        return self.head_size or self.dim // self.query_heads

    def window(self, layer: int) -> int | None:
        return self.windows[layer % len(self.windows)]
