"""The decoder as one ordinary module."""

from typing import cast

import torch
from torch import Tensor, nn

from mpipe.hardware.kernels import Kernels
from mpipe.model import Model, ParallelGroup, WeightSource


class LanguageModel(nn.Module):
    """From token ids [samples, length] to fp32 logits [samples, length, vocabulary]."""

    def __init__(self, architecture: Model, weights: WeightSource) -> None:
        super().__init__()
        share, made = architecture.whole, dict[str, nn.Parameter]()
        units = [architecture.build_unit(name, share, Kernels(), ParallelGroup()) for name in architecture.units]
        for unit in units:
            for spec in unit.spec.tensors:
                if spec.name not in made:
                    values = weights.read(spec, range(spec.shape[0]))
                    made[spec.name] = nn.Parameter(values.to(torch.float32, copy=True).contiguous())
                unit.bind(spec, made[spec.name])
        architecture.share_tables(units, 0, torch.device("cpu"))
        self.units = nn.ModuleList(cast(list[nn.Module], units))

    def forward(self, ids: Tensor) -> Tensor:
        *body, head = self.units
        hidden = ids
        for unit in body:
            hidden = unit(hidden)
        return head.logits(hidden)  # type: ignore[operator]
