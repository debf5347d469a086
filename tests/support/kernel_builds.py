"""Compiles kernels for a card that is not here, through Triton's own specialisation and cache.

Run as a module, without TRITON_INTERPRET, it prints what it built as JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from mpipe.config.settings import Optimizer
from mpipe.hardware.cpu import CpuDevice
from mpipe.hardware.kernels import TRITON_KERNELS
from mpipe.hardware.specs import DeviceSpec
from mpipe.hardware.traits import card_traits
from mpipe.model import ParallelGroup
from mpipe.model.decoder.named import named_architecture
from mpipe.model.decoder.options import Lora
from mpipe.model.quantization import Nf4
from mpipe.ops.interface import Ops
from mpipe.ops.launch import compiling, find_kernel, intercepting
from mpipe.optim.rule import rule_for
from mpipe.optim.slot import Step
from mpipe.runtime.stage import StageRunner
from mpipe.runtime.state.parameters import Parameters
from tests.support.units import formats, micro_batch_state, slot_around

# Real widths: GPT-2 XL's has biases and dropout, and Qwen's has rotary positions and grouped heads.
# Qwen3 also norms each head, and runs packed when all of it learns.
MODELS = [
    replace(named_architecture("gpt2_xl"), layers=1),
    replace(named_architecture("transformer_lm_gpt2_big"), layers=1),
    replace(named_architecture("qwen2_5_7b"), layers=1),
    replace(named_architecture("qwen3_8b"), layers=1),
    replace(named_architecture("qwen3_8b"), layers=1, lora=Lora(16, 32.0, ("q", "v"))),
    replace(named_architecture("qwen3_8b"), layers=1, lora=Lora(16, 32.0, ("q", "v")), nf4=Nf4()),
]
TRAITS = replace(card_traits((8, 0), True), fused=frozenset(TRITON_KERNELS))


def train_on_meta(architecture, dtype, samples, length):
    device = CpuDevice(DeviceSpec("cpu", "cpu"))
    device.torch_device, device.upload, device.traits = torch.device("meta"), lambda tensor: tensor.to("meta"), TRAITS
    kernels, share = TRAITS.kernels("bf16"), architecture.whole
    units = [architecture.build_unit(name, share, kernels, ParallelGroup()) for name in architecture.units]
    Parameters(units, device, formats(dtype))
    runner = StageRunner(units, frozenset(), device)
    state = micro_batch_state(np.zeros(samples * length + 1, np.int32), length, samples, seed=0)
    if architecture.qk_norm and not architecture.lora:
        ids = state.micro_batch.inputs().view(1, -1)
        state.micro_batch = replace(state.micro_batch, inputs=lambda: ids, shape=tuple(ids.shape), is_packed=True)
    runner.forward([state], training=True)
    state.take()
    runner.backward([state])
    spec = next(each for each in units[1].spec.tensors if each.trained and len(each.shape) == 2)
    weight = getattr(units[1], spec.role).detach()
    for master, options in product({dtype, torch.float32}, (Optimizer(), Optimizer(optimizer_bits=8))):
        slot = slot_around(spec, weight, weight.to(master), options, master)
        rule_for(options).update([slot], Step(length, 1 / length, 1.0, seed=length**5), 1, TRAITS.fused)


def widest_norms(dtype):
    """The most that stays in registers, and a row that does not."""
    for width in (4096, 8192, 12288):
        x, weight = (
            torch.empty(shape, dtype=dtype, device="meta", requires_grad=True) for shape in ((9, width), width)
        )
        normed, stream = Ops(TRAITS.kernels("bf16")).norm(x, weight, weight, 1e-5)
        torch.autograd.backward([normed, stream], [torch.empty_like(x)] * 2)


def describe(name, built):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, spilled = (int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK"))
    ptx = built.asm["ptx"]
    # Before sm_90 there is no addition in bf16, and a multiply-add by a pair of ones stands for it.
    ones = set(re.findall(r"mov\.b32\s+(%r\d+), (?:1065369472|0x3[fF]803[fF]80);", ptx))
    multipliers = set(re.findall(r"fma\.\S+\s+\S+, \S+, (\S+),", ptx))
    return {
        **{"kernel": name, "registers": registers, "spilled_bytes": spilled, "shared_bytes": built.metadata.shared},
        **{"is_vectorised": bool(re.search(r"ld\.global\S*\.v[248]", ptx)), "has_fma": bool(multipliers - ones)},
    }


def build_all(capability, dtype):
    target, built = GPUTarget("cuda", capability, 32), {}
    driver = SimpleNamespace(
        get_current_device=lambda: (capability, dtype),  # Triton keeps a cache for each.
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)

    def build(launch):
        function = find_kernel(launch.kernel)
        compiling.clear()
        kernel = function.run(grid=(launch.programs,), warmup=True, **launch.arguments)
        assert compiling.is_set() or kernel.hash in built, "the watchdog was not told"
        built[kernel.hash] = (launch.kernel, kernel)

    with intercepting(build):
        for architecture in MODELS:
            train_on_meta(architecture, dtype, 2, 1024)
        widest_norms(dtype)
        first = len(built)
        for samples, length in ((1, 1), (3, 17), (16, 16), (64, 1000)):
            for architecture in MODELS:
                train_on_meta(architecture, dtype, samples, length)
    return {"kernels": [describe(*each) for each in built.values()], "for_other_shapes": len(built) - first}


if __name__ == "__main__":
    targets = (word.split(":") for word in sys.argv[1:])
    print(json.dumps([build_all(int(capability), getattr(torch, dtype)) for capability, dtype in targets]))
