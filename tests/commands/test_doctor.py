"""What is checked before a run."""

import os
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from mpipe.errors import UserError
from mpipe.hardware.builds import advice, supports
from mpipe.hardware.cuda import CudaDevice
from mpipe.hardware.specs import DeviceSpec
from tests.support.commands import MPIPE, run

CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
P40, V100, RTX_3090, RTX_4090, RTX_5090 = (6, 1), (7, 0), (8, 6), (8, 9), (12, 0)


@pytest.mark.slow
def test_the_doctor_reports_every_device_and_link(tmp_path, hardware):
    done = run([*MPIPE, "doctor", f"devices={hardware[0]}@1GiB,{hardware[1]}@2GiB", "recipe=tiny"], tmp_path)
    assert done.returncode == 0, done.stderr
    assert re.search(r"^0 .*@1GiB .* 1.00 GiB +fp32.*\n1 .*@2GiB ", done.stdout, re.MULTILINE)
    by_nccl = hardware[0] != hardware[1] or os.environ["MPIPE_NCCL_ON_ONE_CARD"] == "1"
    assert re.search(rf"^0 - 1 +{'NCCL' if by_nccl else 'gloo'} .* GB/s +intact", done.stdout, re.MULTILINE)
    assert "unbatched" not in done.stderr
    assert re.search(r"of RAM and .* of shared memory free.\nThe disk .* A checkpoint takes 10.6 MiB", done.stdout)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("card", "is_supported"), [(P40, False), (V100, False), (RTX_4090, True), ((13, 0), True)])
def test_a_build_serves_later_minor_versions_and_its_ptx_later_cards(card, is_supported):
    assert supports(CU130, card) == is_supported


@pytest.mark.parametrize(
    ("cards", "text"),
    [
        ([P40, RTX_3090], "CUDA 12.6 build (cu126) supports all"),
        ([RTX_5090, RTX_3090], "CUDA 13.0 build (cu130) supports all"),
        ([V100, RTX_5090], "CUDA 12.6 build (cu126) supports it, but not the others"),
        ([(3, 7)], "None of torch's"),
    ],
)
def test_the_build_that_would_do_is_named(cards, text):
    assert text in advice(cards)


def test_a_card_without_kernels_is_refused_before_any_is_launched():
    cuda = mock.MagicMock()
    cuda.get_device_properties.return_value = SimpleNamespace(name="Tesla P40", uuid="u", major=6, minor=1)
    cuda.get_arch_list.return_value, cuda.device_count.return_value = CU130, 0
    with (
        mock.patch.object(torch, "cuda", cuda),
        mock.patch.object(torch.version, "cuda", "13.0"),
        pytest.raises(
            UserError, match=r"no kernels for cuda:0 \(Tesla P40, compute capability 6.1\). torch's CUDA 12.6"
        ),
    ):
        CudaDevice(DeviceSpec("cuda:0", "cuda", 0))
