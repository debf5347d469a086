"""The catalogue's estimates against timings that the Sailor project published for OPT-350M.

They are milliseconds forward and backward for one sample of 2,048 tokens, apparently in fp32, from
`sailor/Planner/simulations/profiles_tmp.json` in its repository.
"""

from typing import NamedTuple

from benchmarks.runs import print_header, print_row
from mpipe.config.settings import Settings
from mpipe.hardware.specs import parse_devices
from mpipe.measure.catalogue import Catalogue
from mpipe.model.decoder.architecture import Architecture
from mpipe.planner.cost.costs import Costs
from mpipe.planner.cost.workload import Workload
from mpipe.planner.plan import Shard
from mpipe.planner.search.layouts import shares

OPT_350M = Workload(Architecture(24, 1024, 4096, 16, 50272, "relu", attention_dropout=0.0), 2048, 1)
PUBLISHED = {"titan-rtx": (28.1, 22.7, 48.5), "rtx-2080-ti": (29.7, 23.5, 52.6), "rtx-3090": (16.4, 9.5, 23.3)}
PARTS: list[tuple[str, tuple[str, ...], int]] = [
    ("block", ("attn", "mlp"), 1),
    ("block over 2 cards", ("attn", "mlp"), 2),
    ("head and loss", ("head",), 1),
]


class Comparison(NamedTuple):
    card: str
    part: str
    published: float
    estimated: float


def compare() -> list[Comparison]:
    rows = []
    for card, timings in PUBLISHED.items():
        costs = Costs(Catalogue(parse_devices(f"2x{card}"), Settings()).survey(OPT_350M, group_size=2), OPT_350M)
        for (part, kinds, width), published in zip(PARTS, timings):
            group = tuple(Shard(rank, share) for rank, share in enumerate(shares(OPT_350M.model, [1] * width)))
            rows.append(
                Comparison(card, part, published, 1000 * sum(sum(costs.unit_seconds(group, kind, 1)) for kind in kinds))
            )
        block, _, head = rows[-3:]
        whole = (24 * block.published + head.published, 24 * block.estimated + head.estimated)
        rows.append(Comparison(card, "24 blocks and head", *whole))
    return rows


def main() -> None:
    print_header("Card", "Part", "Published, ms", "Estimated, ms", "Error")
    for card, part, published, estimated in compare():
        print_row(card, part, f"{published:.1f}", f"{estimated:.1f}", f"{estimated / published - 1:+.0%}")


if __name__ == "__main__":
    main()
