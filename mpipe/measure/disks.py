"""The room and the rates of the disk that `offload_dir` is on."""

import time
from pathlib import Path

import torch

from mpipe.config.settings import Parallel
from mpipe.distributed.world import World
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


def measure_disks(world: World, options: Parallel) -> dict[int, Disk]:
    """Returns them by machine. The ranks of one use its disk together, as they will in training."""
    folder, ranks = options.disk_folder, world.rank_info.local_size
    if not any(world.gather(bool(folder))):
        return {}
    world.heartbeat.begin("measuring the disk")
    file = world.on_every_rank(lambda: _opened(folder) if folder else None)
    room = min(usable := usable_bytes(folder), options.offload_space or usable) if folder else 0
    world.gather(None)  # No rank takes room before all have seen how much there is.
    disks: dict[int, Disk] = {}
    for machine, own in world.each(lambda: (world.rank_info.machine, _measure(file, room, ranks) if file else None)):
        if own and (others := disks.get(machine)):
            own = own._replace(
                read_bytes_per_second=own.read_bytes_per_second + others.read_bytes_per_second,
                write_bytes_per_second=own.write_bytes_per_second + others.write_bytes_per_second,
            )
        disks |= {machine: own} if own else {}
    return disks


def _opened(folder: Path) -> ScratchFile:
    file = ScratchFile(folder)
    with on_host():
        file.zeros((1,), torch.uint8).cpu()  # torch imports modules on this first use, which takes seconds and RAM.
    return file


def _measure(file: ScratchFile, room: int, ranks: int) -> Disk:
    """Writes random bytes, which no disk can compress, and reads them back once they have left the page cache."""
    most = min(_MOST_BYTES, room // 2) // ranks
    with on_host():
        size = max(min(_BLOCK_BYTES, most), 1)
        values = torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        blocks, start = list[torch.Tensor](), time.perf_counter()
        while not blocks or (file.size < most and time.perf_counter() - start < _MOST_SECONDS):
            blocks.append(file.zeros((size,), torch.uint8).copy_(values))
        file.drop_pages()
        written = time.perf_counter()
        for block in blocks:
            values.copy_(block)
        read, write = (len(blocks) * size / seconds for seconds in (time.perf_counter() - written, written - start))
    file.check()
    file.release()
    return Disk(file.folder, room, read, write, is_in_ram(file.folder))
