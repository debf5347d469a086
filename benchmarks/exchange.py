"""Whether two pinned CPU workers gain by exchanging gradients beside their compute, and not after it."""

import os
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

from benchmarks.runs import print_header, print_row
from mpipe.hardware.devices import local_devices, take_cores

BUCKETS, BUCKET_ELEMENTS, ROUNDS = 50, 2**20, 25
WAYS = ("Compute alone", "Then the exchange", "The exchange beside it")


def work(rank: int, store: Path) -> None:
    take_cores(local_devices("cpu")[0], rank, 2)
    dist.init_process_group("gloo", store=dist.FileStore(str(store), 2), rank=rank, world_size=2)
    gradients, x = torch.ones(BUCKETS, 2, BUCKET_ELEMENTS), torch.ones(512, 512)

    def start(bucket: int) -> list[dist.Work | None]:
        halves = enumerate(gradients[bucket])
        return [(dist.irecv if owner == rank else dist.isend)(half, 1 - rank) for owner, half in halves]

    seconds: dict[str, list[float]] = {way: [] for way in WAYS}
    for way in WAYS * ROUNDS:
        dist.barrier()
        began, transfers = time.perf_counter(), []
        for bucket in range(BUCKETS):
            torch.mm(x, x)
            transfers += start(bucket) if way == WAYS[2] else []
        for bucket in range(BUCKETS if way == WAYS[1] else 0):
            transfers += start(bucket)
        for transfer in filter(None, transfers):
            transfer.wait()
        dist.barrier()
        seconds[way].append(time.perf_counter() - began)
    if rank == 0:
        print_header(*WAYS)
        print_row(*(f"{1000 * median(each):.0f} ms" for each in seconds.values()))


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        spawn(work, (Path(folder, "store"),), 2)
