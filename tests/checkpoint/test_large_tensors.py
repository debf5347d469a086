"""Tensors of many blocks, slices and files, from any tier and in either width, in bounded memory."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from mpipe.checkpoint import slices, tensor_file
from mpipe.checkpoint.manifest import DamagedError
from mpipe.config.settings import Optimizer
from mpipe.errors import UserError
from mpipe.hardware.disk import ScratchFile
from mpipe.model import TensorSpec
from mpipe.model.decoder.architecture import Architecture
from mpipe.ops.moments import Moment, MomentCoder
from mpipe.optim import widths
from mpipe.optim.rule import rule_for
from mpipe.utils.sizes import MIB
from tests.support.stored_state import piece_of, saved, zero_state
from tests.support.workers import ROOT

MATRIX, EXPERTS = TensorSpec("a.matrix", "", (37, 300)), TensorSpec("a.experts", "", (5, 4, 700))
FUSED = Architecture(1, 64, 256, 4, 500).tensors["attn.0.in_weight"]
SPECS = [MATRIX, EXPERTS, FUSED, TensorSpec("a.vector", "", (3000,))]
WIDE, NARROW = Optimizer(), Optimizer(optimizer_bits=8)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(tensor_file, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(slices, "SLICE_BYTES", 5000)
    monkeypatch.setattr(slices, "FILE_BYTES", 30_000)
    monkeypatch.setattr(widths, "_CHUNK", 650)


def random_state(spec, options):
    torch.manual_seed(0)
    parts = zero_state(spec, spec.shape[0], options)
    return {name: each.uniform_() if each.is_floating_point() else each.random_() for name, each in parts.items()}


@pytest.mark.parametrize("options", [WIDE, NARROW, Optimizer(_name="adafactor", beta1=0.9)], ids=["32", "8", "factors"])
@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.name)
def test_state_goes_from_the_disk_tier_and_back(tmp_path, spec, options):
    state, disk = random_state(spec, options), ScratchFile(tmp_path)
    source, target = (zero_state(spec, spec.shape[0], options, disk) for _ in range(2))
    for name, values in state.items():
        source[name].copy_(values)
    stored = saved(tmp_path, {piece_of(spec): source}, options)
    stored.verify(0, 1)
    stored.load_optimizer_state({piece_of(spec): target})
    assert all(target[name].cpu().equal(state[name]) for name in state if name != "weight")
    assert stored.read(spec, range(2, len(state["weight"]) - 1)).equal(state["weight"][2:-1])
    files = {path.name: load_file(path) for path in tmp_path.glob("*.safetensors")}
    assert len(files) > 1 and all(sum(each.nbytes for each in file.values()) <= 30_000 for file in files.values())
    for name, entries in stored.manifest.tensors[spec.name].slices.items():
        assert torch.cat([files[entry.file][entry.key] for entry in entries]).equal(state[name])


@pytest.mark.parametrize("dtype", ["uint8", "bool", "int64", "bfloat16", "complex64"])
def test_a_buffer_keeps_its_type(tmp_path, dtype):
    spec = TensorSpec("a.buffer", "", (99, 101), trained=False, buffer_type=dtype)
    values = (torch.arange(9999) % 251).view(spec.shape).to(getattr(torch, dtype))
    owned = {piece_of(spec): {"weight": values}, piece_of(MATRIX): random_state(MATRIX, WIDE)}
    read = saved(tmp_path, owned, WIDE).read(spec, range(7, 80))
    assert read.dtype == values.dtype and read.equal(values[7:80])


def test_the_last_block_is_checked_for_finite_values_too(tmp_path):
    state = random_state(MATRIX, NARROW)
    state["exp_avg_sq_absmax"][-1, -1] = torch.inf
    with pytest.raises(UserError, match="no longer finite"):
        saved(tmp_path, {piece_of(MATRIX): state}, NARROW)


@pytest.mark.parametrize("spec", [MATRIX, EXPERTS], ids=lambda spec: spec.name)
@pytest.mark.parametrize(("before", "after"), [(WIDE, NARROW), (NARROW, WIDE)], ids=["to_8", "to_32"])
def test_any_rows_load_in_the_other_width(tmp_path, spec, before, after):
    state, rows = random_state(spec, before), range(1, spec.shape[0] - 1)
    target = zero_state(spec, len(rows), after, ScratchFile(tmp_path))
    saved(tmp_path, {piece_of(spec): state}, before).load_optimizer_state({piece_of(spec, rows): target})
    given, loaded = {name: each[1:-1] for name, each in state.items()}, {name: target[name].cpu() for name in target}
    wide, narrow = (given, loaded) if before is WIDE else (loaded, given)
    for name, is_signed in zip(rule_for(after).state_names, (True, False)):
        values = torch.empty_like(wide[name]).flatten(0, -2)
        moment = Moment(narrow[name].flatten(0, -2), narrow[f"{name}_absmax"].flatten(0, -2), is_signed)
        MomentCoder(values.numel(), values.device).decode(moment, values)
        widest_step = 0.9 / (64 if is_signed else 128)
        assert (values - wide[name].flatten(0, -2)).abs().max() <= (0.55 * widest_step if before is WIDE else 0)


@pytest.mark.parametrize("after", [WIDE, NARROW], ids=["same", "other"])
def test_damage_beyond_the_rows_that_are_loaded_is_noticed(tmp_path, after):
    stored = saved(tmp_path, {piece_of(MATRIX): random_state(MATRIX, WIDE)}, WIDE)
    entry = stored.manifest.tensors[MATRIX.name].slices["exp_avg_sq"][0]
    content = bytearray((path := Path(tmp_path, entry.file)).read_bytes())
    content[tensor_file.FileTensor.find(path, entry.key).offset + 4000] ^= 1
    path.write_bytes(content)
    with pytest.raises(DamagedError, match="checksum"):
        stored.load_optimizer_state({piece_of(MATRIX, range(1)): zero_state(MATRIX, 1, after)})


@pytest.mark.slow
def test_resident_memory_does_not_grow_with_a_tensor(tmp_path):
    """One row of each tensor takes 128 MiB."""
    command = [sys.executable, "-m", "tests.support.stored_state", str(tmp_path)]
    assert int(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout) < 48 * MIB
