"""The units of a model and the tensors in each, as plain data.

Every tensor that tensor parallelism can split is stored with that axis first. Any share of any tensor is
therefore one run of rows, which is all that ownership, transfers and checkpoints have to deal with.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple, get_args

from mpipe.model.decoder.architecture import Architecture
from mpipe.model.sequential.description import SequentialModel

Model = Architecture | SequentialModel
Kind = Literal["embed", "attn", "mlp", "head", "layer"]
KINDS: tuple[Kind, ...] = get_args(Kind)
RECOMPUTABLE: tuple[Kind, ...] = ("attn", "mlp")
"""The embedding saves next to nothing, and the head takes its gradient during the forward pass."""

TOKEN_TABLE = "embed.tokens"


class Share(NamedTuple):
    """The key-value heads, FFN columns and vocabulary rows that one rank computes."""

    kv_heads: range
    ffn: range
    vocab: range

    @staticmethod
    def whole(architecture: Model) -> "Share":
        if isinstance(architecture, SequentialModel):
            return Share(range(1), range(1), range(1))
        return Share(range(architecture.kv_heads), range(architecture.ffn_dim), range(architecture.vocab_size))

    def of(self, kind: Kind) -> range:
        return self.kv_heads if kind == "attn" else self.ffn if kind == "mlp" else self.vocab


class Matrix(NamedTuple):
    """One of the matrices that a tensor interleaves, such as attention's keys."""

    name: str
    rows: range
    """Its place among the `rows_each` rows of every head or column."""


@dataclass(frozen=True)
class TensorSpec:
    name: str
    """The global name, the same on every rank and in checkpoints."""
    role: str
    """The attribute that holds it in its unit."""
    shape: tuple[int, ...]
    rows_each: int = 0
    """Rows for each head, column or token of a share. 0: every rank of the stage holds it whole."""
    matrices: tuple[Matrix, ...] = ()
    """What other libraries store apart, and LoRA and Adafactor treat apart. Empty outside the linear layers."""
    trained: bool = True
    partial: bool = False
    """Every rank of the stage holds it whole, but has only a part of its gradient."""
    buffer_type: str | None = None
    """torch's name for it, if this is a buffer of a user's layer."""
    buffer_item_bytes: int = 0
    is_vocabulary: bool = False
    """It has a row for each token."""

    @property
    def row_size(self) -> int:
        return math.prod(self.shape[1:])

    def rows(self, part: range) -> range:
        if not self.rows_each:
            return range(self.shape[0])
        return range(part.start * self.rows_each, part.stop * self.rows_each)

    def rows_in_memory(self, part: range, vocabulary_multiple: int) -> int:
        """Counts the rows of zeros that pad a vocabulary. Nothing but the head's products sees them."""
        rows = len(self.rows(part))
        return rows + -rows % vocabulary_multiple if self.is_vocabulary else rows

    def part(self, rows: range) -> range:
        """The heads, columns or tokens that these rows of a splittable tensor touch."""
        return range(rows.start // self.rows_each, math.ceil(rows.stop / self.rows_each))


def unit_names(architecture: Model) -> list[str]:
    if isinstance(architecture, SequentialModel):
        return architecture.units
    blocks = [f"{kind}.{layer}" for layer in range(architecture.layers) for kind in ("attn", "mlp")]
    return ["embed", *blocks, "head"]


def kind_of(unit: str) -> Kind:
    return KINDS[KINDS.index(unit.partition(".")[0])]


def costliest_of_kind(architecture: Architecture, kind: Kind) -> str:
    """The unit that is measured for all of its kind. It learns if the last block does.

    Local attention takes what global attention does, and a mask. If every local layer is frozen, the layer
    that would come next in the pattern stands for them.
    """
    if kind not in RECOMPUTABLE:
        return kind
    last = architecture.layers - 1
    layers = [*range(last, architecture.frozen_layers - 1, -1), *range(last, last + len(architecture.windows))]
    return f"{kind}.{next((layer for layer in layers if kind == 'attn' and architecture.window(layer)), last)}"


def can_recompute(architecture: Model, unit: str) -> bool:
    """A layer that changes its buffers might give something else the second time."""
    return (
        not architecture[unit].keeps_state
        if isinstance(architecture, SequentialModel)
        else kind_of(unit) in RECOMPUTABLE
    )


def can_stream(architecture: Model, unit: str) -> bool:
    if not isinstance(architecture, SequentialModel):
        return kind_of(unit) in RECOMPUTABLE
    tensors = architecture[unit].tensors
    is_tied_down = architecture[unit].keeps_state or any(held.buffer_type for held in tensors)
    return bool(tensors) and not is_tied_down and not architecture.sharers(unit)


def runs_backward(architecture: Model, unit: str) -> bool:
    """False for the decoder's units before the first one that learns, which keep no activations."""
    if isinstance(architecture, SequentialModel):
        return True
    kind, _, layer = unit.partition(".")
    if kind == "embed":
        return architecture == architecture.plain
    last = architecture.layers - 1
    return architecture.frozen_layers <= (min(int(layer), last) if layer else last)


def unit_tensors(architecture: Model, unit: str) -> list[TensorSpec]:
    if isinstance(architecture, SequentialModel):
        return [
            TensorSpec(
                held.name,
                "",
                held.shape or (1,),
                trained=held.trained,
                buffer_type=held.buffer_type,
                buffer_item_bytes=held.item_bytes * bool(held.buffer_type),
            )
            for held in architecture[unit].tensors
        ]
    specs = _base_tensors(architecture, unit)
    learns = runs_backward(architecture, unit) and kind_of(unit) in RECOMPUTABLE
    if architecture == architecture.plain or (learns and not architecture.lora):
        return specs
    adapters = [adapter for spec in specs if learns for _, *pair in adapters_of(architecture, spec) for adapter in pair]
    return [*(replace(spec, trained=False) for spec in specs), *adapters]


def adapters_of(architecture: Architecture, spec: TensorSpec) -> Iterator[tuple[Matrix, TensorSpec, TensorSpec]]:
    """Each adapted matrix of a tensor, with the `rows` and `columns` whose product LoRA adds to it."""
    lora, unit = architecture.lora, spec.name.rpartition(".")[0]
    for matrix in spec.matrices:
        if lora and len(spec.shape) == 2 and matrix.name in lora.targets and runs_backward(architecture, unit):
            rows, columns = f"lora_{matrix.name}_rows", f"lora_{matrix.name}_columns"
            height = spec.shape[0] // spec.rows_each * len(matrix.rows)
            yield (
                matrix,
                TensorSpec(f"{unit}.{rows}", rows, (height, lora.rank), len(matrix.rows)),
                TensorSpec(f"{unit}.{columns}", columns, (lora.rank, spec.shape[1]), partial=True),
            )


def _base_tensors(architecture: Architecture, unit: str) -> list[TensorSpec]:
    dim, vocab = architecture.dim, architecture.vocab_size

    def tensor(role: str, *shape: int) -> TensorSpec:
        return TensorSpec(f"{unit}.{role}", role, shape)

    def linear(role: str, count: int, heights: dict[str, int], *columns: int) -> TensorSpec:
        """`heights` has the rows that each matrix takes for each of `count` heads or columns."""
        edges = [0, *accumulate(heights.values())]
        matrices = tuple(Matrix(name, range(*rows)) for name, rows in zip(heights, pairwise(edges)))
        return TensorSpec(f"{unit}.{role}", role, (count * edges[-1], *columns), edges[-1], matrices)

    kind = kind_of(unit)
    if kind == "embed":
        tokens = TensorSpec(TOKEN_TABLE, "tokens", (vocab, dim), rows_each=1, is_vocabulary=True)
        if not architecture.learned_positions:
            return [tokens]
        assert architecture.max_positions is not None
        return [tokens, tensor("positions", architecture.first_position + architecture.max_positions, dim)]
    norm = [tensor("norm_weight", dim), *[tensor("norm_bias", dim)] * (architecture.norm == "layer")]
    if kind == "head":
        name = TOKEN_TABLE if architecture.tied else "head.weight"
        return [
            *norm * architecture.final_norm,
            TensorSpec(name, "weight", (vocab, dim), rows_each=1, is_vocabulary=True),
        ]
    # Attention's input rows run head by head: the queries, key and value of head 0, then those of head 1.
    if kind == "attn":
        count, size = architecture.kv_heads, architecture.head_dim
        queries = architecture.queries_per_head * size
        inward, outward = {"q": queries, "k": size, "v": size}, {"out": queries}
        in_bias, out_bias = architecture.qkv_bias, architecture.attention_out_bias
    else:
        count, outward = architecture.ffn_dim, {"down": 1}
        inward = {"gate": 1, "up": 1} if architecture.activation == "swiglu" else {"up": 1}
        in_bias = out_bias = architecture.mlp_bias
    return [
        *norm,
        linear("in_weight", count, inward, dim),
        *[linear("in_bias", count, inward)] * in_bias,
        linear("out_weight", count, outward, dim),
        *[tensor("out_bias", dim)] * out_bias,
    ]


def model_tensors(architecture: Model) -> dict[str, TensorSpec]:
    """Every parameter by its global name. A tied matrix appears once, as the embedding's."""
    tensors: dict[str, TensorSpec] = {}
    for unit in unit_names(architecture):
        for spec in unit_tensors(architecture, unit):
            tensors.setdefault(spec.name, spec)
    return tensors


def count_parameters(architecture: Model, trained_only: bool = False) -> int:
    specs = model_tensors(architecture).values()
    return sum(math.prod(spec.shape) for spec in specs if spec.trained or not (trained_only or spec.buffer_type))
