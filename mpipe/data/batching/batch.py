"""What the trainer and the engine may ask of the data, whichever kind it is."""

from collections.abc import Sequence, Sized
from typing import Protocol

from mpipe.data.batching.order import Position
from mpipe.model import MicroBatch


class Batch(Protocol):
    """The samples of an update, or some of them. Every rank works it out alike."""

    @property
    def indices(self) -> Sized: ...

    @property
    def target_count(self) -> int:
        """The terms in its summed loss."""

    @property
    def token_count(self) -> int:
        """All that passes through the model, whether or not it counts in the loss."""

    def part(self, start: int, stop: int) -> "Batch": ...

    def cut(self, size: int, tile: int) -> Sequence["Batch"]: ...

    def micro_batch(self, seed: int) -> MicroBatch: ...

    def in_memory(self) -> "Batch": ...

    def readable_parts(self) -> Sequence["Batch"]: ...


class Feed(Protocol):
    @property
    def validation(self) -> Batch | None: ...

    def take(self, position: Position) -> tuple[Batch, Position]:
        """Returns the update that starts at a position, and the position after it."""

    def updates_left(self, position: Position, last_epoch: int) -> int: ...
