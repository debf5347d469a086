"""Batches of a user's own data set. A batch is never cut, so any layer and any loss give what they do alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.utils.data import default_collate

from mpipe.config.settings import Settings
from mpipe.data.batching.order import Position
from mpipe.data.batching.permutation import permuted
from mpipe.errors import UserError
from mpipe.hardware.meter import on_host
from mpipe.model import MicroBatch, Value
from mpipe.model.sequential.layers import seed_all
from mpipe.utils.seeds import derive_seed

MOST_SCANNED = 2048
_TRIED_BATCHES = 3

Collate = Callable[[list[Any]], Any]
Pair = tuple[Value, Value]
"""Inputs and targets."""


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Draw(NamedTuple):
    """One batch."""

    samples: Sequence[int]
    seed: int


@dataclass(frozen=True)
class CollatedBatch:
    """A `Batch` of a user's batches. The plan counts each of those as a sample, and their samples as targets."""

    data: Dataset
    collate: Collate | None
    indices: Sequence[Draw]

    @property
    def target_count(self) -> int:
        return sum(len(draw.samples) for draw in self.indices)

    def micro_batch(self, seed: int) -> MicroBatch:
        """Takes the seed of its place in the data instead, so a random branch is the same on any plan."""
        return MicroBatch(self.load, self.target_count, self.indices[0].seed)

    def part(self, start: int, stop: int) -> "CollatedBatch":
        return CollatedBatch(self.data, self.collate, self.indices[start:stop])

    def in_memory(self) -> "CollatedBatch":
        """Reads nothing. A user's samples may be large, so the first stage loads them one batch at a time."""
        return self

    def readable_parts(self) -> list["CollatedBatch"]:
        return [self]

    @property
    def token_count(self) -> int:
        return self.target_count

    def cut(self, size: int, tile: int = 1) -> list["CollatedBatch"]:
        return [self.part(index, index + 1) for index in range(len(self.indices))]

    def load(self) -> Pair:
        """Reads and collates with a seed, so that a random crop is the same on any split and after a resume."""
        (draw,) = self.indices
        with on_host():
            seed_all(derive_seed(draw.seed, "data"))
            return as_pair((self.collate or default_collate)([self.data[index] for index in draw.samples]))


def as_pair(batch: Any) -> Pair:
    if isinstance(batch, tuple | list) and len(batch) == 2:
        inputs, targets = (tuple(part) if isinstance(part, list | tuple) else part for part in batch)
        parts = (part if isinstance(part, tuple) else (part,) for part in (inputs, targets))
        if all(isinstance(each, Tensor) for part in parts for each in part):
            return inputs, targets
    raise UserError("A batch must be (inputs, targets), each a tensor or a flat tuple of tensors. Change collate.")


class CollatedFeed:
    def __init__(
        self,
        data: Dataset,
        valid: Dataset | None,
        collate: Collate | None,
        settings: Settings,
        shuffle: bool,
        drop_last: bool,
    ) -> None:
        for each in (data, valid):
            if each is not None and not (hasattr(each, "__len__") and hasattr(each, "__getitem__")):
                raise UserError(
                    f"A {type(each).__name__} cannot be resumed. Give a data set with a length and an index."
                )
        if not len(data) or not settings.dataset.batch_size:
            raise UserError("Set batch_size." if len(data) else "The data set is empty.")
        self._data, self._collate, self._settings, self._shuffle = data, collate, settings, shuffle
        self.batch_size = settings.dataset.batch_size
        self._length = len(data) - drop_last * (len(data) % self.batch_size)
        if not self._length:
            raise UserError(f"The data has {len(data)} samples, so drop_last leaves no batch. Lower batch_size.")
        self.validation: CollatedBatch | None = None
        if valid is not None and len(valid) and not settings.dataset.disable_validation:
            self.validation = CollatedBatch(valid, collate, self._draws(range(len(valid)), 0, 0))

    @property
    def most_batches(self) -> int:
        """The most batches in one update."""
        return min(self._settings.most_batches_per_update, math.ceil(self._length / self.batch_size))

    def take(self, position: Position) -> tuple[CollatedBatch, Position]:
        epoch, total = position.epoch, self._length
        places = range(position.offset, min(position.offset + self._stride(epoch), total))
        seed = derive_seed(self._settings.common.seed, "order", epoch)
        draws = self._draws(permuted(places, len(self._data), seed) if self._shuffle else places, epoch, places.start)
        following = Position(epoch, places.stop) if places.stop < total else Position(epoch + 1)
        return CollatedBatch(self._data, self._collate, draws), following

    def updates_left(self, position: Position, last_epoch: int) -> int:
        if position.epoch > last_epoch:
            return 0
        steady = min(max(position.epoch + 1, len(self._settings.optimization.update_freq)), last_epoch + 1)
        left = self._updates(position.epoch, position.offset) + sum(
            map(self._updates, range(position.epoch + 1, steady))
        )
        return left + self._updates(steady) * (last_epoch + 1 - steady)

    def examples(self) -> list[Pair]:
        """Returns what to measure with: a batch of the largest samples in each data set, and a few as they come."""
        batches = []
        for data in (self._data, *([self.validation.data] if self.validation else [])):
            scanned = permuted(range(min(len(data), MOST_SCANNED)), len(data), 0)
            with on_host():
                seed_all(0)
                by_size = sorted(scanned, key=lambda index: -_elements(data[index]))
            batches.append(CollatedBatch(data, self._collate, [Draw(by_size[: self.batch_size], 0)]))
        usual = permuted(range(min(len(self._data), _TRIED_BATCHES * self.batch_size)), len(self._data), 0)
        usual = usual[
            : len(usual) - -self._length % self.batch_size * (len(usual) < self._length)
        ]  # An epoch's short one.
        batches += CollatedBatch(self._data, self._collate, self._draws(usual[: self._length], 0, 0)).cut(1)
        return [batch.load() for batch in batches]

    def _draws(self, samples: Sequence[int], epoch: int, offset: int) -> list[Draw]:
        seed, size = self._settings.common.seed, self.batch_size
        starts = range(0, len(samples), size)
        return [
            Draw(samples[start : start + size], derive_seed(seed, "batch", epoch, offset + start)) for start in starts
        ]

    def _updates(self, epoch: int, offset: int = 0) -> int:
        return math.ceil((self._length - offset) / self._stride(epoch))

    def _stride(self, epoch: int) -> int:
        return self._settings.batches_per_update(epoch) * self.batch_size


def _elements(sample: Any) -> int:
    if hasattr(sample, "shape"):
        return math.prod(sample.shape)
    if isinstance(sample, tuple | list | dict):
        return sum(map(_elements, sample.values() if isinstance(sample, dict) else sample))
    return len(sample) if isinstance(sample, str | bytes) else 1
