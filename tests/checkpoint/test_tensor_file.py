"""The files that are written and read a block at a time, against the safetensors library."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from mpipe.checkpoint.tensor_file import FileTensor, write_file

TYPES = ["float64", "bfloat16", "float8_e5m2", "float4_e2m1fn_x2", "complex64", "int16", "uint8"]


@pytest.mark.parametrize("name", TYPES)
def test_each_reads_what_the_other_has_written(tmp_path, name):
    raw = torch.arange(48, dtype=torch.uint8).view(3, 16)
    tensor = raw.view(getattr(torch, name))
    list(write_file(tmp_path / "ours", {"key": tensor}))
    save_file({"key": tensor}, tmp_path / "theirs")
    found, loaded = FileTensor.find(tmp_path / "theirs", "key"), load_file(tmp_path / "ours")["key"]
    assert (found.dtype, found.shape) == (loaded.dtype, loaded.shape) == (tensor.dtype, tensor.shape)
    assert loaded.view(torch.uint8).equal(raw) and next(found.blocks()).view(torch.uint8).equal(raw.view(-1))
