"""Holds the catalogue of cards. `docs/planning.md` says where the figures come from."""

from typing import NamedTuple


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    mebibytes: int
    """This is what the driver offers, a little under the nominal size."""
    bandwidth: float
    """This is the bandwidth of its memory, in GB/s."""
    fp32: float
    """This is the best matrix product in PyTorch, in TFLOP/s."""
    fp16: float
    """This is the same in fp16, and in bf16 where that is native."""
    pcie: int
    nvlink: float = 0
    """This is the GB/s one way between two such cards, for those that usually come linked."""


CARDS = {
    "gtx-1080-ti": Card("GTX 1080 Ti", (6, 1), 11170, 484, 10.1, 9.6, 3),
    "p40": Card("Tesla P40", (6, 1), 22900, 346, 10.1, 10.0, 3),
    "p100": Card("Tesla P100", (6, 0), 16270, 732, 8.6, 8.4, 3),
    "v100-16gb": Card("Tesla V100 16 GB", (7, 0), 16150, 900, 13.6, 89, 3, nvlink=45),
    "v100-32gb": Card("Tesla V100 32 GB", (7, 0), 32500, 900, 13.6, 89, 3, nvlink=45),
    "t4": Card("Tesla T4", (7, 5), 14930, 300, 4.2, 42, 3),
    "rtx-2080-ti": Card("RTX 2080 Ti", (7, 5), 10824, 616, 11.5, 57, 3),
    "titan-rtx": Card("Titan RTX", (7, 5), 24210, 672, 11.9, 66, 3),
    "rtx-3060": Card("RTX 3060", (8, 6), 12040, 360, 8.6, 25.5, 4),
    "rtx-3090": Card("RTX 3090", (8, 6), 24250, 936, 24, 76, 4),
    "a6000": Card("RTX A6000", (8, 6), 48670, 768, 26, 122, 4),
    "a100-40gb": Card("A100 40 GB", (8, 0), 40330, 1555, 18, 246, 4, nvlink=230),
    "a100-80gb": Card("A100 80 GB", (8, 0), 81050, 2039, 19, 259, 4, nvlink=230),
    "rtx-4060-ti": Card("RTX 4060 Ti 16 GB", (8, 9), 16070, 288, 16, 48, 3),  # Eight lanes of PCIe 4.
    "rtx-4090": Card("RTX 4090", (8, 9), 24210, 1008, 55, 165, 4),
    "h100-80gb": Card("H100 80 GB", (9, 0), 81000, 3350, 51, 762, 5, nvlink=360),
    "rtx-5090": Card("RTX 5090", (12, 0), 32110, 1792, 69, 224, 5),
}
