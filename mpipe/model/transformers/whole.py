"""A model of `transformers` as one ordinary module."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from mpipe.model import TensorSpec, WeightSource
from mpipe.model.transformers.blueprint import Blueprint
from mpipe.model.transformers.shell import copy_module, unused_towers
from mpipe.model.transformers.skeleton import Document, build_skeleton, compute_constants, stored_tensors


class LogitsOf(nn.Module):
    """From token ids [samples, length] to fp32 logits [samples, length, vocabulary]. Other towers have no weights."""

    def __init__(
        self, config: Document, blueprint: Blueprint, specs: Iterable[TensorSpec], weights: WeightSource
    ) -> None:
        super().__init__()
        compute_constants(skeleton := build_skeleton(config, None, "eager"))
        originals = stored_tensors(skeleton)
        towers = unused_towers(skeleton, blueprint.wiring).values()  # Text may pass through one, and read no weight.
        replacements: dict[int, object] = {
            id(each): None for tower in towers for each in tower.state_dict(keep_vars=True).values()
        }
        for spec in specs:
            like = originals[blueprint.path_of(spec)]
            values = weights.read(spec, range(spec.shape[0])).to(like.dtype, copy=True).reshape(like.shape)
            replacements[id(like)] = values if spec.buffer_type else nn.Parameter(values, like.requires_grad)
        self.model = copy_module(skeleton, skeleton.config, replacements)

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids, use_cache=False, return_dict=True).logits.to(torch.float32)
