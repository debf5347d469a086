"""Seconds that an update spends on 100M parameters once their gradients are known: norm, Adam and zeroing."""

import argparse
from dataclasses import replace

import torch

from benchmarks.runs import print_header, print_row
from mpipe.config.settings import Optimizer, Precision
from mpipe.hardware.devices import local_devices, open_device
from mpipe.measure.bench import StepBench
from mpipe.measure.kernel_trials import choose_kernels
from mpipe.model.decoder.named import named_architecture
from mpipe.planner.cost.workload import Workload

CASES: list[tuple[Precision, bool]] = [("fp32", False), ("bf16", False), ("bf16", True), ("fp16", True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    torch.set_num_threads(1)
    device = open_device(local_devices(parser.parse_args().device)[0], workers=1, host_memory=None)
    print_header("Precision", f"Seconds on {device.name}", "With `optimizer_bits=8`")
    for precision, memory_efficient in CASES:
        device.traits = replace(device.traits, fused=choose_kernels(device, precision, "auto").kept)
        seconds = []
        for bits in (32, 8):
            optimizer = Optimizer.model_validate({"optimizer_bits": bits})
            workload = Workload(named_architecture("gpt2_xl"), 1024, 1, memory_efficient, optimizer=optimizer)
            bench = StepBench(device, workload, precision, matrices=10, elements=10**7, place="resident")
            seconds.append(f"{min(bench.run() for _ in range(5)):.3g}")
            del bench
        print_row(precision + ", `memory_efficient`" * memory_efficient, *seconds)


if __name__ == "__main__":
    main()
