"""Says where another library keeps each of mpipe's parameters. One table serves both reading and writing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mpipe.errors import UserError
from mpipe.interop.stores import Store
from mpipe.model import TensorSpec
from mpipe.model.decoder.architecture import Architecture
from mpipe.model.quantization import read_packed


class Location(NamedTuple):
    """Names a stored tensor that holds some of a parameter, with the rows of each of `matrices` after those before."""

    key: str
    transposed: bool
    matrices: list[range]
    """These say which of the rows of every head or column each takes."""

    def shape(self, spec: TensorSpec, count: int) -> tuple[int, ...]:
        """Returns the stored shape for so many heads or columns."""
        shape = (count * sum(map(len, self.matrices)), *spec.shape[1:])
        return shape[::-1] if self.transposed else shape


@dataclass(frozen=True)
class Naming:
    modules: Mapping[str, str]
    """This maps `embed.tokens`, `embed.positions`, `head`, each norm and each matrix to a key with {layer} and {part}.

    Matrices with the same key are stacked in it.
    """
    inputs_first: bool = False
    """If true, matrices are [in, out], as in GPT-2, rather than `nn.Linear`'s [out, in]."""

    def places(self, spec: TensorSpec) -> list[Location]:
        unit = spec.name.rpartition(".")[0]
        kind, _, layer = unit.partition(".")
        part = "bias" if spec.role.endswith("bias") else "weight"

        def key(module: str) -> str:
            return self.modules[module].format(layer=layer, part=part)

        if not spec.matrices:
            if spec.role == "out_bias":
                module = "out" if kind == "attn" else "down"
            elif spec.role in ("q_norm", "k_norm"):
                module = f"{kind}.{spec.role}"
            else:
                module = f"{kind}.norm" if spec.role.startswith("norm") else spec.name.removesuffix(".weight")
            return [Location(key(module), False, [range(1)])]
        transposed = part == "weight" and (spec.role == "in_weight") == self.inputs_first
        places: dict[str, Location] = {}
        for name, rows in spec.matrices:
            places.setdefault(key(name), Location(key(name), transposed, [])).matrices.append(rows)
        return list(places.values())

    def stored(self, spec: TensorSpec, values: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yields a whole parameter, as this library stores it."""
        by_part = values.unflatten(0, (-1, spec.rows_each or 1))
        for key, transposed, matrices in self.places(spec):
            stacked = torch.cat([by_part[:, rows.start : rows.stop].flatten(0, 1) for rows in matrices])
            yield key, stacked.T.contiguous() if transposed else stacked


@dataclass(frozen=True)
class ForeignWeights:
    """Reads just the rows that are asked for, so a rank touches only its own."""

    naming: Naming
    shards: Sequence[Store]
    """These are equal tensor-parallel shares, in order. Each has a copy of what is not split."""

    def check(self, architecture: Architecture, source: str) -> None:
        for spec in architecture.tensors.values():
            shards, count = self._holders(spec)
            if count * len(shards) * (spec.rows_each or 1) != spec.shape[0]:
                raise UserError(f"{source} has {len(shards)} parts, which cannot share {spec.name} equally.")
            for place in self.naming.places(spec):
                entries, shape = (shard.entries.get(place.key) for shard in shards), place.shape(spec, count)
                if any(entry is None or entry.shape != shape for entry in entries):
                    raise UserError(f"{source} lacks {place.key} of shape {list(shape)}, as its config implies.")

    def unused_keys(self, architecture: Architecture) -> list[str]:
        used = {place.key for spec in architecture.tensors.values() for place in self.naming.places(spec)}
        return [key for key in self.shards[0].entries if key not in used]

    def read(self, spec: TensorSpec, rows: range) -> Tensor:
        if spec.packing:
            matrices = [self.shards[0].quantized(place.key) for place in self.naming.places(spec.dense)]
            return read_packed(matrices, spec, rows)
        (shards, count), part = self._holders(spec), spec.part(rows) if spec.rows_each else rows
        starts = range(0, count * len(shards), count)
        spans = (range(max(part.start - start, 0), min(part.stop - start, count)) for start in starts)
        found = [self._read_shard(shard, spec, count, span) for shard, span in zip(shards, spans) if span]
        skipped = rows.start - part.start * (spec.rows_each or 1)
        return _joined(found, 0)[skipped : skipped + len(rows)]

    def _holders(self, spec: TensorSpec) -> tuple[Sequence[Store], int]:
        """Returns the shards to read it from, and the heads, columns or rows in each."""
        if not spec.rows_each:
            return self.shards[:1], spec.shape[0]
        return self.shards, spec.shape[0] // spec.rows_each // len(self.shards)

    def _read_shard(self, shard: Store, spec: TensorSpec, count: int, span: range) -> Tensor:
        matrices = {}
        for place in self.naming.places(spec):
            offset = 0
            for rows in place.matrices:
                stored = range(offset + span.start * len(rows), offset + span.stop * len(rows))
                values = shard.read(place.key, int(place.transposed), stored)
                matrices[rows.start] = (values.T if place.transposed else values).unflatten(0, (len(span), -1))
                offset += count * len(rows)
        return _joined([matrices[start] for start in sorted(matrices)], 1).flatten(0, 1)


def _joined(tensors: list[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, axis)
