"""Packed and masked micro-batches against a loop over single sequences, and against the memory that was measured."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from mpipe.hardware.cpu import CpuDevice
from mpipe.hardware.kernels import Kernels
from mpipe.hardware.specs import DeviceSpec
from mpipe.measure.bench import measure_passes
from mpipe.model import MicroBatch
from mpipe.model.decoder.architecture import Architecture
from mpipe.model.decoder.weights import InitialWeights
from mpipe.ops.loss import ChunkedLoss
from tests.support import families
from tests.support.packing import gradients, packed_batch, run_packed

LENGTHS = (9, 1, 20, 2, 2, 13)


@pytest.mark.parametrize("name", families.CONFIGS)
def test_packed_and_masked_equals_transformers_on_single_sequences(tmp_path, name):
    reference = families.load_reference(families.make_model(tmp_path, name))
    units, batch = families.load(tmp_path, kernels=Kernels(loss_chunk=7)), packed_batch(LENGTHS, masked=0.6)
    expected = 0.0
    for ids, targets in zip(batch.inputs().split(LENGTHS, 1), batch.targets().split(LENGTHS, 1)):
        loss = F.cross_entropy(reference(ids).logits[0], targets[0], reduction="sum")
        loss.backward()
        expected += loss.item()
    assert run_packed(units, batch) == pytest.approx(expected, rel=1e-6)
    theirs = families.in_mpipe_layout({key: each.grad for key, each in reference.named_parameters()})
    torch.testing.assert_close(gradients(units), theirs, rtol=1e-4, atol=1e-4)


def test_sinusoidal_positions_restart():
    architecture = Architecture(1, 16, 16, 2, families.VOCAB, dropout=0.0, attention_dropout=0.0)
    units, batch = families.build(architecture, InitialWeights(architecture, 0)), packed_batch(LENGTHS)
    pairs = zip(batch.inputs().split(LENGTHS, 1), batch.targets().split(LENGTHS, 1))
    expected = sum(F.cross_entropy(families.logits(units, ids)[0], own[0], reduction="sum") for ids, own in pairs)
    assert run_packed(units, batch) == pytest.approx(expected.item(), rel=1e-6)


@pytest.mark.parametrize("masked", [0.0, 0.6, 1.0])
def test_the_head_computes_only_counted_rows(tmp_path, masked):
    units, batch = families.load(families.make_model(tmp_path, "llama")), packed_batch(LENGTHS, masked)
    with mock.patch.object(ChunkedLoss, "_chunk", autospec=True, side_effect=ChunkedLoss._chunk) as chunk:
        loss = run_packed(units, batch)
    assert sum(len(call.args[1]) for call in chunk.call_args_list) == batch.target_count
    assert (loss > 0) == any(each.any() for each in gradients(units).values()) == (masked < 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_neo", "llama", "mistral_yarn"])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_no_mix_or_mask_takes_more_memory_than_full_sequences(tmp_path, name, dropout):
    architecture, source = families.opened(families.make_model(tmp_path, name))
    units = families.build(replace(architecture, attention_dropout=dropout), source, kernels=Kernels(loss_chunk=16))
    device = CpuDevice(DeviceSpec("cpu", "cpu", cap=2**40))

    def sizes(unit, batch: MicroBatch):
        width = unit.spec.input.width
        with device.enforcing():
            return measure_passes(
                unit, device, batch, lambda: torch.randn(*batch.shape, width) if width else None
            ).sizes

    mixes = [(1,) * 96, (32,), (31, 32, 1, 32), (3, 5, 7, 9) * 4, (32, *(2,) * 32), (32,) * 3]
    for unit in units:
        sizes(unit, full := packed_batch((32,) * 3))  # This makes the gradients' buffers and the rotary table.
        most = sizes(unit, full)
        for batch in (packed_batch(mix, masked) for mix in mixes for masked in (0.02, 1.0)):
            assert all(own <= bound for own, bound in zip(sizes(unit, batch), most)), (unit.name, batch.lengths)
