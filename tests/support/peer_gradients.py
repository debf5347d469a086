"""One of two workers that note the gradients which each of the benchmark's peers gives its optimizer."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmarks.peers import others
from benchmarks.peers.setting import CPU_SHAPES, Setting

PEERS = {
    "transformers": (others.transformers_alone, 32),
    "1f1b": (others.torch_pipeline, (3,), 0, 4),
    "1f1b-reversed": (others.torch_pipeline, (3,), 1, 4),
    "zbv": (others.torch_pipeline, (2, 3, 5), 0, 4),
    "ddp": (others.ddp, 21, 8),
    "fsdp2": (others.fsdp2, 21, 8),
}


def main(folder, rank):
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
    groups = [dist.new_group([0, 1]), dist.new_group([1, 0], sort_ranks=False)]
    setting, norms = Setting(CPU_SHAPES["tiny"], folder, ("cpu", "cpu"), None, rank, groups), {}

    def note(optimizer, *_):
        gradients = (parameter.grad for parameter in optimizer.param_groups[0]["params"])
        norms[name] = [float((each.full_tensor() if isinstance(each, DTensor) else each).norm()) for each in gradients]

    register_optimizer_step_pre_hook(note)
    for name in PEERS:
        make, *options = PEERS[name]
        make(setting, *options)()
    torch.save(norms, folder / f"norms-{rank}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
