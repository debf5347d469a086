"""The benchmark's peers do the same work as `transformers`, with a tied matrix."""

import os
import sys

import pytest
import torch

from benchmarks.peers.setting import CPU_SHAPES, Setting
from tests.support.commands import launched
from tests.support.peer_gradients import PEERS
from tests.support.workers import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def norms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peers")
    Setting(CPU_SHAPES["tiny"], folder, ("cpu", "cpu"), None).write_files()
    command = [sys.executable, "-m", "tests.support.peer_gradients", folder]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with launched([*command, 0], folder, environment) as first, launched([*command, 1], folder, environment) as second:
        assert (first.finish(), second.finish()) == (0, 0), first.output + second.output
    return [torch.load(folder / f"norms-{rank}") for rank in range(2)]


@pytest.mark.parametrize("peer", list(PEERS)[1:])
def test_a_peer_has_the_gradient_norms_of_transformers(norms, peer):
    # Peers name and order their tensors differently, and some hold one on both ranks.
    expected, found = torch.tensor(norms[0]["transformers"]), torch.tensor(norms[0][peer] + norms[1][peer])
    matches = torch.isclose(expected[:, None], found, rtol=1e-5, atol=0)
    assert matches.any(0).all(), found
    assert matches.any(1).all(), expected
