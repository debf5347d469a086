"""Reads rotary positions from the `rope_parameters` into which `transformers` gathers every spelling of them."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from mpipe.interop.fields import Count, Positive
from mpipe.model.decoder.options import Rotary

Theta = Annotated[float, Field(gt=1)]
Whole = Annotated[float, Field(ge=1, le=1)]


class RopeParameters(BaseModel, allow_inf_nan=False):
    rope_type: Literal["default", "linear", "llama3", "yarn"]
    rope_theta: Theta
    partial_rotary_factor: Whole | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    beta_slow: Positive | None = None
    beta_fast: Positive | None = None
    attention_factor: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    full_attention: None = None
    """This is set where the parameters differ by the type of layer."""

    def rotary(self, context: int) -> Rotary:
        theta, original = self.rope_theta, self.original_max_position_embeddings or context
        if self.rope_type == "default":
            return Rotary(theta, context)
        if self.rope_type == "yarn":
            factor, turns = self.factor or context / original, (self.beta_slow or 1.0, self.beta_fast or 32.0)
            return Rotary(theta, context, "yarn", factor, original, turns, self.truncate, self._yarn_gain(factor))
        if self.factor is None:
            raise ValueError(f"rope_type {self.rope_type} needs a factor")
        if self.rope_type == "linear":
            return Rotary(theta, context, "linear", self.factor)
        low, high = self.low_freq_factor, self.high_freq_factor
        if low is None or high is None or low >= high:
            raise ValueError("rope_type llama3 needs a low_freq_factor, and a larger high_freq_factor")
        return Rotary(theta, context, "llama3", self.factor, original, (low, high))

    def _yarn_gain(self, factor: float) -> float:
        growth = 0.1 * math.log(max(factor, 1))
        if self.attention_factor is None and self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return self.attention_factor or 1 + growth


def rope_document(rotary: Rotary) -> dict[str, Any]:
    few, many = rotary.turns
    scaling: dict[str, Any] = {"rope_type": rotary.scaling, "factor": rotary.factor}
    if rotary.scaling == "llama3":
        scaling |= {"low_freq_factor": few, "high_freq_factor": many}
    if rotary.scaling == "yarn":
        scaling |= {"beta_slow": few, "beta_fast": many, "truncate": rotary.truncate, "attention_factor": rotary.gain}
    if rotary.original_context:
        scaling["original_max_position_embeddings"] = rotary.original_context
    return {
        "max_position_embeddings": rotary.context,
        "rope_theta": rotary.theta,
        "rope_scaling": None if rotary.scaling == "default" else scaling,
    }
