"""Compiles 8-bit Adam for cards that are not here. Run as a module, without TRITON_INTERPRET, it prints JSON."""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from mpipe.config.settings import Optimizer
from mpipe.model import TensorSpec
from mpipe.ops.launch import find_kernel, intercepting
from mpipe.optim.rule import rule_for
from mpipe.optim.slot import Step
from tests.support.kernel_builds import describe
from tests.support.units import slot_around


def build_all(capability, dtype):
    """Returns what was built for three shapes and updates, with master weights and without."""
    built, options = {}, Optimizer(optimizer_bits=8)
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)

    def build(launch):
        kernel = find_kernel(launch.kernel).run(grid=(launch.programs,), warmup=True, **launch.arguments)
        built[kernel.hash] = (launch.kernel, kernel)

    with intercepting(build):
        for number, shape in enumerate([(4800, 1600), (1, 256), (7, 3, 4096)], 1):
            for master in (dtype, torch.float32):
                weight = torch.empty(shape, dtype=dtype, device="meta")
                slot = slot_around(TensorSpec("", "", shape), weight, weight.to(master), options, master)
                rule_for(options).update([slot], Step(number, 1 / number, 1.0, seed=number**30), 1, {"adam"})
    return [describe(*each) for each in built.values()]


if __name__ == "__main__":
    targets = (word.split(":") for word in sys.argv[1:])
    print(json.dumps([build_all(int(capability), getattr(torch, dtype)) for capability, dtype in targets]))
