"""Checkpoints of single tensors. Run as a module, it prints how far saving and loading large ones raise the peak."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from mpipe.checkpoint.manifest import StoredTensor
from mpipe.checkpoint.slices import StoredCheckpoint, write_slices
from mpipe.config.settings import Optimizer
from mpipe.hardware.disk import ScratchFile
from mpipe.model import TensorSpec
from mpipe.optim.rule import rule_for
from mpipe.planner.ownership import Piece


def piece_of(spec, rows=None):
    return Piece(spec, rows or range(spec.shape[0]), 0, (0,), (0,))


def zero_state(spec, rows, options, disk=None):
    rule, zeros = rule_for(options), disk.zeros if disk else lambda shape, dtype: torch.zeros(shape, dtype=dtype)
    shapes = {"weight": (rows, *spec.shape[1:]), **rule.state_shapes(spec, rows)}
    return {name: zeros(shape, rule.state_format(spec, name).dtype) for name, shape in shapes.items()}


def saved(folder, owned, options):
    """Its manifest has no more than the tensors need."""
    specs = [piece.spec for piece in owned]
    tensors = {spec.name: StoredTensor(shape=spec.shape, slices={}) for spec in specs}
    for name, part, entry in write_slices(folder, owned, 0, lambda _: None):
        tensors[name].slices.setdefault(part, []).append(entry)
    return StoredCheckpoint(folder, SimpleNamespace(tensors=tensors, optimizer=options, held=specs, tokenizer=None))


def _peak_after_using(folder, shape):
    spec, disk = TensorSpec("a.experts", "", shape), ScratchFile(folder)
    widths = [Optimizer(optimizer_bits=bits) for bits in (32, 8)]
    states = [{piece_of(spec): zero_state(spec, shape[0], options, disk)} for options in widths]
    for options, state in zip(widths, states):
        (stored := saved(folder, state, options)).verify(0, 1)
        for target in states:
            stored.load_optimizer_state(target)
    disk.check()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    torch.set_num_threads(1)
    small, large = (_peak_after_using(Path(sys.argv[1]), shape) for shape in ((1, 2, 64), (1, 2**13, 2**12)))
    print(large - small)
    for path in Path(sys.argv[1]).glob("*.safetensors"):
        path.unlink()
