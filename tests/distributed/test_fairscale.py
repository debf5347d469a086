"""With equal shares, mpipe's tensor parallelism is fairscale's column and row layers."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from mpipe.distributed.heartbeat import Heartbeat
from mpipe.distributed.tensor_parallel import TensorParallelGroup
from mpipe.distributed.transport import Transport
from mpipe.distributed.world import RankInfo, World
from mpipe.hardware.cpu import CpuDevice
from mpipe.hardware.kernels import Kernels
from mpipe.hardware.specs import DeviceSpec
from mpipe.model.decoder.architecture import Architecture
from mpipe.planner.search.layouts import shares
from mpipe.runtime.state.parameters import Parameters
from tests.support.commands import launched
from tests.support.units import formats
from tests.support.workers import ROOT

pytestmark = pytest.mark.slow

MODEL = Architecture(1, 32, 64, 4, vocab_size=16, dropout=0, attention_dropout=0)


def test_equal_shares_match_fairscale(tmp_path):
    command = [sys.executable, "-m", "tests.distributed.test_fairscale", tmp_path / "store"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    with launched([*command, 0], tmp_path, environment) as one, launched([*command, 1], tmp_path, environment) as other:
        for worker in (one, other):
            assert worker.finish() == 0, worker.output
            assert "attn.0 matches" in worker.output
            assert "mlp.0 matches" in worker.output


def attend(x):
    query, key, value = x.unflatten(-1, (2, 3, 8)).permute(3, 0, 2, 1, 4)
    return F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)


def compare(name, mix, rank, partners, device):
    from fairscale.nn.model_parallel import ColumnParallelLinear, RowParallelLinear

    unit = MODEL.build_unit(name, shares(MODEL, [1, 1])[rank], Kernels(), partners)
    Parameters([unit], device, formats(torch.float32))
    column = ColumnParallelLinear(32, 2 * len(unit.in_weight), gather_output=False)
    row = RowParallelLinear(2 * len(unit.out_weight), 32, input_is_parallel=True)
    norm = torch.nn.LayerNorm(32)
    theirs = {"norm": norm, "in": column, "out": row}

    def twin(spec, part):
        module, tensor = spec.role.split("_")
        value = getattr(getattr(theirs[module], tensor), part)
        return value.T if spec.role == "out_weight" else value

    for index, spec in enumerate(unit.spec.tensors):
        torch.manual_seed(index + 100 * rank * bool(spec.rows_each))
        twin(spec, "data").copy_(getattr(unit, spec.role).data.normal_(std=0.3))
    torch.manual_seed(9)
    x, upstream = torch.randn(3, 7, 32), torch.randn(3, 7, 32)
    our_x, their_x = x.clone().requires_grad_(), x.clone().requires_grad_()
    ours, expected = unit(our_x), their_x + row(mix(column(norm(their_x))))
    torch.autograd.backward([ours], [upstream])
    torch.autograd.backward([expected], [upstream])
    torch.testing.assert_close((ours, our_x.grad), (expected, their_x.grad))
    for spec in unit.spec.tensors:
        torch.testing.assert_close(getattr(unit, spec.role).grad, twin(spec, "grad"))
    print(name, "matches")


def worker(store, rank):
    from fairscale.nn.model_parallel import initialize_model_parallel

    world, device = (
        World(RankInfo(rank, 2, 0, rank, 2), dist.FileStore(store, 2), Heartbeat()),
        CpuDevice(DeviceSpec("cpu", "cpu")),
    )
    initialize_model_parallel(2)
    transport = Transport(world, device)
    transport.open([], [(0, 1)])
    for name, mix in (("attn.0", attend), ("mlp.0", F.gelu)):
        compare(name, mix, rank, TensorParallelGroup(transport, (0, 1)), device)
    world.gather(None)
    world.close()


if __name__ == "__main__":
    worker(sys.argv[1], int(sys.argv[2]))
