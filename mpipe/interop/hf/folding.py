"""Turns fairseq's embedding into GPT-2's: a learned table from row 0, and no scale."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mpipe.model import TensorSpec, WeightSource
from mpipe.model.decoder.architecture import Architecture
from mpipe.model.decoder.lora import TOKEN_TABLE
from mpipe.model.decoder.positions import sinusoids


def folded_architecture(architecture: Architecture, length: int) -> Architecture:
    """Returns the architecture with GPT-2's embedding. Sinusoidal positions become a table of `length` rows."""
    plain = replace(architecture, first_position=0, scale_embedding=False)
    if architecture.learned_positions or architecture.rotary:
        return plain
    return replace(plain, learned_positions=True, max_positions=length)


@dataclass(frozen=True)
class Folded:
    """Reads the weights of `folded_architecture(architecture)` that compute what `architecture` does."""

    source: WeightSource
    architecture: Architecture

    def read(self, spec: TensorSpec, rows: range) -> Tensor:
        architecture = self.architecture
        if spec.role == "positions":
            start, stop = rows.start + architecture.first_position, rows.stop + architecture.first_position
            if not architecture.learned_positions:
                return sinusoids(torch.arange(start, stop), architecture.dim)
            table = next(own for own in architecture.units["embed"].tensors if own.name == spec.name)
            return self.source.read(table, range(start, stop))
        values, scale = self.source.read(spec, rows), math.sqrt(architecture.dim)
        if architecture.scale_embedding and spec.name == TOKEN_TABLE:
            return values.float() * scale
        if architecture.scale_embedding and architecture.tied and spec.name.startswith("head.norm"):
            return values.float() / scale  # Undoes the scale for the head, so that the two stay tied.
        return values
