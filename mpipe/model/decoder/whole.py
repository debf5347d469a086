"""The decoder as one ordinary module."""

import torch
from torch import Tensor, nn

from mpipe.hardware.kernels import Kernels
from mpipe.model.decoder.architecture import Architecture
from mpipe.model.decoder.units import build_unit, share_rotary_table
from mpipe.model.decoder.weights import WeightSource
from mpipe.model.parallel_group import ParallelGroup
from mpipe.model.spec import Share, unit_names


class LanguageModel(nn.Module):
    """From token ids [samples, length] to fp32 logits [samples, length, vocabulary]."""

    def __init__(self, architecture: Architecture, weights: WeightSource) -> None:
        super().__init__()
        share, made = Share.whole(architecture), dict[str, nn.Parameter]()
        units = [build_unit(name, architecture, share, Kernels(), ParallelGroup()) for name in unit_names(architecture)]
        for unit in units:
            for spec in unit.specs:
                if spec.name not in made:
                    values = weights.read(spec, range(spec.shape[0]))
                    made[spec.name] = nn.Parameter(values.to(torch.float32, copy=True).contiguous())
                unit.bind(spec, made[spec.name])
        share_rotary_table(units, 0, torch.device("cpu"))
        self.units = nn.ModuleList(units)

    def forward(self, ids: Tensor) -> Tensor:
        *body, head = self.units
        hidden = ids
        for unit in body:
            hidden = unit(hidden)
        return head.logits(hidden)  # type: ignore[operator]
