"""The two kinds of language model, and the weight sources that serve both."""

from dataclasses import dataclass

from torch import Tensor

from mpipe.model import TensorSpec, WeightSource
from mpipe.model.decoder.architecture import Architecture
from mpipe.model.transformers.description import TransformersModel

CausalModel = Architecture | TransformersModel
"""They have the same members for all that a job needs, such as `vocab_size`, `lora`, `plain` and `merge`."""


@dataclass(frozen=True)
class Untied:
    """Gives a tied model a head of its own, which is a copy of its embedding."""

    source: WeightSource
    table: TensorSpec

    def read(self, spec: TensorSpec, rows: range) -> Tensor:
        return self.source.read(self.table if spec.is_vocabulary and len(spec.shape) == 2 else spec, rows)


def untied(model: CausalModel, source: WeightSource) -> WeightSource:
    return Untied(source, model.token_table) if model.tied else source
