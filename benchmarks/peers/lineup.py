"""Who takes part in a case, and the sweeps that stand in for tuning each of them by hand."""

import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate, product

from benchmarks.peers import others
from benchmarks.peers.arena import Arena, Entry
from benchmarks.peers.layers import unit_count, unit_work
from benchmarks.peers.ours import by_hand, mpipe
from benchmarks.peers.setting import SAMPLES, Inside, Update

CEILING = "mpipe, both at once with nothing sent"
_STATE_BYTES = 16
Split = tuple[int, tuple[int, ...]]
"""The rank that has the embedding, and the cuts."""


class Lineup:
    def __init__(self, arena: Arena, breadth: int, is_equal: bool) -> None:
        """`breadth` splits are tried for each pipeline, the likeliest first. With 1, only the likeliest size is too."""
        self._arena, self._setting, self._breadth = arena, arena.setting, breadth
        shape = self._setting.shape
        self._names = ["embed", *(f"{kind}.{n}" for n in range(shape.layers) for kind in ("attn", "mlp")), "head"]
        self._sizes = [size for size in (1, 2, 4, 8, 16) if size * shape.length >= 256][: min(breadth, 2)] or [4]
        self._largest = min(max(1024 // shape.length, 4), 16)
        self._speeds, self._is_equal = [1.0, 1.0], is_equal

    def alone(self) -> list[Entry]:
        """mpipe on each device, and `transformers` on the first."""
        arena, sizes = self._arena, [self._largest, self._largest // 2][: len(self._sizes)]

        first, second = (
            self._ours_by_hand(f"mpipe, device {rank} alone", [self._names * (rank == n) for n in (0, 1)], sizes[0])
            for rank in (0, 1)
        )
        if not self._is_equal:
            self._speeds = [1 / arena.run(entry, 3).typical for entry in (first, second)]
            return [first, second]
        theirs = (self._peer("`transformers`, device 0 alone", others.transformers_alone, size) for size in sizes)
        return [first, second, arena.best_of(theirs, len(sizes), updates=3)]

    def ours(self) -> list[Entry]:
        pipeline = ["stages=2", "tensor_parallel=1"]
        planned = [self._planned("mpipe", []), self._planned("mpipe, `stages=2`", pipeline)]
        if self._setting.budgets:
            return planned

        def entry(split: Split, size: int) -> Entry:
            first, cuts = split
            inner = self._names[cuts[0] : cuts[2] if len(cuts) > 1 else None]
            parts = [[name for name in self._names if name not in inner], inner]
            name = f"mpipe, best {'V' if len(cuts) > 1 else 'pipeline'} of a sweep"
            return self._ours_by_hand(name, parts[:: -1 if first else 1], size)

        def unconnected() -> Update:
            setting, worker = self._setting, self._arena.worker
            words = by_hand(setting, worker, [self._names] * 2, self._largest, [self._share, SAMPLES - self._share])
            return mpipe(setting, worker, words, Inside(), muted=True)

        ceiling = Entry(CEILING, f"samples {self._share} + {SAMPLES - self._share}", unconnected)
        swept = [self._sweep(entry, self._splits(cuts)) for cuts in (1, 3) if self._breadth > 1]
        return [ceiling, *planned, *swept]

    @property
    def _share(self) -> int:
        """The first device's samples, if work follows speed."""
        return round(SAMPLES * self._speeds[0] / sum(self._speeds))

    def peers(self) -> list[Entry]:
        setting, shape, size = self._setting, self._setting.shape, self._sizes[0]
        even, is_equal = unit_count(shape) // 2, self._is_equal
        entries = []
        if setting.devices[0] == "cpu" or setting.devices[0] != setting.devices[1]:  # gloo cannot send from a card.
            orders = {"torch 1F1B, even split": 0} | ({} if is_equal else {"torch 1F1B, even, slow device first": 1})
            for name, first in orders.items():
                entries.append(self._peer(name, others.torch_pipeline, (even,), first, size))
            quarters = (1 + (even - 1) // 2, even, even + (even - 1) // 2)
            entries += [self._peer("torch ZBV, even split", others.torch_pipeline, quarters, 0, size)] * (
                self._breadth > 1
            )
            for name, cuts in (("torch 1F1B, tuned", 1), ("torch ZBV, tuned", 3)):
                entries.append(self._sweep(partial(self._torch_pipeline, name), self._splits(cuts)))
        shares = [self._share, self._share + 1][: 1 if is_equal else self._breadth]
        for name, make in (("DDP", others.ddp), ("FSDP2", others.fsdp2)):
            sizes = [self._sizes[0] if setting.budgets else self._largest]
            candidates = [self._peer(name, make, *options) for options in product(shares, sizes)]
            entries.append(self._arena.best_of(candidates, len(candidates)))
        cut = next((cuts[0] for first, cuts in self._splits(1) if first == 0), even)
        if is_equal and not setting.budgets and not shape.tied:  # It refuses a matrix that two stages share.
            entries.append(self._peer("fairscale `Pipe`", others.fairscale_pipe, cut, self._sizes[-1]))
        if importlib.util.find_spec("deepspeed") and not shape.tied and not setting.budgets:
            entries.append(self._peer("DeepSpeed pipeline", others.deepspeed_pipeline, cut, size))
        return entries

    def _sweep(self, entry: Callable[[Split, int], Entry], splits: list[Split]) -> Entry:
        """First the splits at one micro-batch size, then the other sizes at the best split."""
        size, *other_sizes = self._sizes
        other_sizes = [max(size // 2, 1)] if self._setting.budgets and other_sizes else other_sizes
        by_split = {split: entry(split, size) for split in splits}
        best = self._arena.best_of(by_split.values(), self._breadth)
        split = next(split for split in splits if by_split[split] is best)
        rivals = [self._arena.run(entry(split, other), 1) for other in other_sizes]
        winner = min([best, *rivals], key=lambda each: each.fastest)
        return replace(winner, seconds=[], idle=[])  # The winner of a sweep was partly lucky.

    def _splits(self, cuts: int) -> list[Split]:
        """Those whose weights and state fit, by the time of their busier rank."""
        shape, budgets, count = self._setting.shape, self._setting.budgets, unit_count(self._setting.shape)
        work = [0.0, *accumulate(unit_work(shape))]
        table = shape.vocab * shape.dim
        held = [0, *accumulate([table, *[4 * shape.dim**2, 8 * shape.dim**2] * shape.layers, table])]
        orders = (0,) if self._is_equal and not budgets else (0, 1)

        def ranked() -> Iterator[tuple[float, Split]]:
            for first, start, stop in product(orders, range(2, count), range(3, count) if cuts > 1 else [count]):
                inner, inner_bytes = work[stop] - work[start], _STATE_BYTES * (held[stop] - held[start])
                outer_bytes = _STATE_BYTES * (held[-1] - table * (shape.tied and cuts > 1)) - inner_bytes
                if stop - start < 1 + (cuts > 1) or (
                    budgets and (outer_bytes > 0.9 * budgets[first] or inner_bytes > 0.8 * budgets[1 - first])
                ):
                    continue
                seconds = max((work[-1] - inner) / self._speeds[first], inner / self._speeds[1 - first])
                # A V runs best where a rank's two stages are alike.
                lopsided = abs(work[start] - (work[-1] - work[stop])) / work[-1] * (cuts > 1)
                yield seconds * (1 + 0.2 * lopsided), (first, (start, (start + stop) // 2, stop)[:cuts])

        return [split for _, split in sorted(ranked())] or [(0, (2, count // 2, count - 1)[:cuts])]

    def _torch_pipeline(self, name: str, split: Split, size: int) -> Entry:
        return self._peer(name, others.torch_pipeline, split[1], split[0], size)

    def _peer(self, name: str, make: Callable[..., Update], *options: object) -> Entry:
        names = make.__code__.co_varnames[1 : 1 + len(options)]
        detail = ", ".join(f"{key} {value}" for key, value in zip(names, options))
        return Entry(name, detail, partial(make, self._setting, *options))

    def _planned(self, name: str, words: list[str]) -> Entry:
        inside = Inside()
        return Entry(name, "", lambda: mpipe(self._setting, self._arena.worker, words, inside), inside=inside)

    def _ours_by_hand(self, name: str, units: list[list[str]], size: int) -> Entry:
        setting, worker, inside = self._setting, self._arena.worker, Inside()
        return Entry(
            name, "", lambda: mpipe(setting, worker, by_hand(setting, worker, units, size), inside), inside=inside
        )
