"""The room and the rates of the disk that `offload_dir` is on."""

import time

import torch

from mpipe.config.settings import Parallel
from mpipe.hardware.disk import ScratchFile, is_in_ram, usable_bytes
from mpipe.hardware.meter import on_host
from mpipe.planner.cost.profile import Disk
from mpipe.utils.sizes import MIB

# What an NVMe drive on four lanes of PCIe 3 keeps up, once the cache that speeds its first writes is full.
_NVME_READ, _NVME_WRITE = 3.0e9, 1.5e9
_BLOCK_BYTES, _MOST_BYTES, _MOST_SECONDS = 8 * MIB, 256 * MIB, 1.0


def estimated_disk(options: Parallel) -> Disk | None:
    """Returns a typical NVMe drive. It may be on another machine, so any `offload_space` is believed."""
    if not (folder := options.disk_folder):
        return None
    return Disk(folder, options.offload_space or usable_bytes(folder), _NVME_READ, _NVME_WRITE)


def measured_disk(options: Parallel) -> Disk | None:
    """Writes random bytes, which no disk can compress, and reads them back once they have left the page cache."""
    if not (folder := options.disk_folder):
        return None
    file = ScratchFile(folder)
    room = min(usable := usable_bytes(folder), options.offload_space or usable)
    with on_host():
        size = max(min(_BLOCK_BYTES, room // 2), 1)
        values = torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        blocks, start = list[torch.Tensor](), time.perf_counter()
        while not blocks or (file.size < min(_MOST_BYTES, room // 2) and time.perf_counter() - start < _MOST_SECONDS):
            blocks.append(file.zeros((size,), torch.uint8).copy_(values))
        file.drop_pages()
        written = time.perf_counter()
        for block in blocks:
            values.copy_(block)
        rates = (len(blocks) * size / seconds for seconds in (time.perf_counter() - written, written - start))
    file.check()
    file.close()
    return Disk(folder, room, next(rates), next(rates), is_in_ram(folder))
