"""A toy type of unit, added as the manual says: this file, and its last line."""

import torch.nn.functional as F

from mpipe.model import Boundary, TensorSpec, UnitSpec
from mpipe.model.decoder.architecture import UNIT_TYPES
from mpipe.model.decoder.units import DecoderUnit


class Gate(DecoderUnit):
    """Scales the residual stream by a gate that it computes from it."""

    @classmethod
    def describe(cls, options, name):
        weight = TensorSpec(f"{name}.weight", "weight", (options.dim, options.dim))
        bias = TensorSpec(f"{name}.bias", "bias", (options.dim,), initial_value=2.0)
        ends = Boundary(options.dim), Boundary(options.dim)
        return UnitSpec(name, "gate", (weight, bias), *ends, can_recompute=True, can_stream=True)

    def forward(self, hidden):
        return hidden * F.linear(hidden, self.weight, self.bias).sigmoid()


UNIT_TYPES["gate"] = Gate
