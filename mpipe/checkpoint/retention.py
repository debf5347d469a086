"""Which of a run's checkpoints stay."""

from collections.abc import Sequence
from typing import NamedTuple

from mpipe.config.settings import Checkpoint

_FAR_WORSE = 0.25
DIVERGED = 1.0
"""Keeping a checkpoint in vain costs little. To call a run diverged takes a rise that noise cannot give."""


class Saved(NamedTuple):
    update: int
    periodic: bool = False
    ends_epoch: bool = False
    valid_loss: float | None = None
    train_loss: float | None = None


def is_far_worse(loss: float, other: float, rise: float = _FAR_WORSE) -> bool:
    """Returns whether it is higher by more than batches usually differ."""
    return loss > other + rise * abs(other)


def last_good(saved: Sequence[Saved], rise: float = _FAR_WORSE) -> Saved | None:
    """Returns the newest whose training loss is near the lowest of all. After a divergence, that is an older one."""
    losses = {each: each.train_loss for each in saved if each.train_loss is not None}
    lowest = min(losses.values(), default=0.0)
    return max((each for each in losses if not is_far_worse(losses[each], lowest, rise)), default=None)


def by_merit(saved: Sequence[Saved]) -> list[Saved]:
    """Returns those that were validated, best first."""
    return sorted(
        (each for each in saved if each.valid_loss is not None), key=lambda each: (each.valid_loss, -each.update)
    )


def kept_updates(saved: Sequence[Saved], options: Checkpoint) -> set[int]:
    newest_first = sorted(saved, key=lambda each: -each.update)
    good, epochs = last_good(saved), 0 if options.no_epoch_checkpoints else options.keep_last_epochs
    quotas = (
        (newest_first, 1),
        ([each for each in newest_first if each.periodic], options.keep_interval_updates),
        ([each for each in newest_first if each.ends_epoch], epochs),
        (by_merit(saved), abs(options.keep_best_checkpoints)),
        # One that was validated has had its chance above.
        ([good] if good and good.valid_loss is None else [], bool(options.keep_best_checkpoints)),
    )
    return {each.update for candidates, count in quotas for each in (candidates if count < 0 else candidates[:count])}


def most_on_disk(options: Checkpoint, updates: int, validates: bool) -> int:
    """Counts them over so many updates (0: no limit), with one that is being written but not those of epochs."""
    saves = updates // options.save_interval_updates if options.save_interval_updates else 0
    if options.keep_interval_updates >= 0 and options.save_interval_updates:
        saves = min(saves, options.keep_interval_updates) if updates else options.keep_interval_updates
    is_replaced = options.save_interval_minutes or options.save_interval or options.save_interval_updates
    return max(saves, bool(is_replaced)) + abs(options.keep_best_checkpoints) * bool(validates and is_replaced) + 1
