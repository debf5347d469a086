"""Runs the units of a model of `transformers` one after another, in this process."""

from dataclasses import dataclass, replace

import torch

from mpipe.hardware.cpu import CpuDevice
from mpipe.hardware.kernels import Kernels
from mpipe.hardware.specs import DeviceSpec
from mpipe.jobs.pretrained import pretrained_architecture, pretrained_weights
from mpipe.model import MicroBatch, ParallelGroup, WeightSource
from mpipe.model.decoder.options import Lora
from mpipe.model.transformers.lora import adaptable_modules
from mpipe.model.transformers.skeleton import quietly
from mpipe.planner.cost.workload import Workload
from mpipe.runtime.state.parameters import Parameters
from mpipe.utils.seeds import derive_seed

IDS = torch.arange(4, 20)[None]


@dataclass(frozen=True)
class WithRandomAdapters:
    base: WeightSource

    def read(self, spec, rows):
        if "lora" not in spec.name:
            return self.base.read(spec, rows)
        generator = torch.Generator().manual_seed(derive_seed(0, spec.name))
        return 0.05 * torch.randn(spec.shape, generator=generator)[rows.start : rows.stop]


def with_all_adapters(folder):
    """Returns the model with an adapter wherever `all-linear` puts one, and its weights."""
    plain = pretrained_architecture(str(folder))
    targets = {each.target for each in adaptable_modules(plain.blueprint) if each.unit.startswith("block")}
    weights = WithRandomAdapters(pretrained_weights(str(folder), plain, len))
    return replace(plain, lora=Lora(2, 2.0, tuple(sorted(targets)))), weights


@torch.no_grad()
def last_logits(model, weights, precision="fp32"):
    device = CpuDevice(DeviceSpec("cpu", "cpu"))
    units = [model.build_unit(name, model.whole, Kernels(), ParallelGroup()) for name in model.units]
    model.share_tables(units, IDS.shape[1], device.torch_device)
    Parameters(units, device, Workload(model, IDS.shape[1], 1).formats(precision)).fill(weights)
    value, batch = IDS, MicroBatch(IDS.clone, 0, 0, tuple(IDS.shape), decodes=True)
    for unit in units:
        value = unit.run(value, batch, device, False)
    return value[0]


@torch.no_grad()
def adapters_error(folder):
    """Compares the units, with their adapters, to the whole model that those are merged into."""
    model, weights = with_all_adapters(folder)
    with quietly():
        expected = model.merged.as_module(model.merge(weights))(IDS)[0, -1]
    return ((last_logits(model, weights) - expected).norm() / expected.norm()).item()
