"""fairseq's Adafactor, a few rows at a time, so that no matrix is ever copied whole."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from mpipe.config.settings import Optimizer
from mpipe.model import TensorSpec
from mpipe.optim.rounding import StochasticRounding
from mpipe.optim.rule import Rule
from mpipe.optim.slot import Slot, Step


def _sum_rows_(rows: Tensor) -> Tensor:
    """Sums by halves, in place. On a card, torch's `sum` down columns takes a buffer of up to twice what it sums."""
    while half := len(rows) // 2:
        rows[:half].add_(rows[-half:])
        rows = rows[:-half]
    return rows[0]


class Adafactor(Rule):
    """A vector counts as a matrix of one column, whose factored statistics are exact."""

    needs_whole_matrices = True

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("row_sq", "column_sq") if self.options.beta1 is None else ("row_sq", "column_sq", "exp_avg")

    def state_shapes(self, spec: TensorSpec, rows: int) -> dict[str, tuple[int, ...]]:
        factored = {"row_sq": (rows,), "column_sq": (len(spec.matrices) or 1, *spec.shape[1:])}
        return {name: factored.get(name, shape) for name, shape in super().state_shapes(spec, rows).items()}

    def scratch_bytes(self, spec: TensorSpec, is_narrow: bool, chunk: int, alignment: int = 1) -> int:
        heights = [len(matrix.rows) for matrix in spec.matrices] or [1]
        heads, noise = spec.shape[0] // sum(heights), chunk if is_narrow else 0

        def of_matrix(height: int) -> int:
            at_once = min(max(chunk // (height * spec.row_size), 1), heads)
            rows, part = at_once * height, at_once * height * spec.row_size
            beside = part if is_narrow and self.options.beta1 is None else rows
            sums = -(-heads // at_once) * (4 + max(alignment, 4))
            return 4 * (part + beside + spec.row_size + noise) + sums

        return max(map(of_matrix, heights))

    def apply(self, slots: Sequence[Slot], step: Step, chunk: int) -> None:
        update = _Update(self.options, step, chunk)
        for slot in slots:
            update.apply(slot)


class _Update:
    def __init__(self, options: Optimizer, step: Step, chunk: int) -> None:
        self._options, self._step, self._chunk = options, step, chunk
        self._store = StochasticRounding(step.seed, chunk).store
        self._freshness = step.update**options.decay_rate

    def apply(self, slot: Slot) -> None:
        """Updates a whole parameter. Queries, keys and values each have statistics of their own."""
        places = [matrix.rows for matrix in slot.spec.matrices] or [range(1)]
        count = len(slot.weight) // places[-1].stop
        tensors = {"master": slot.master, "grad": slot.grad, **slot.state}
        for rows, column_sq in zip(places, tensors.pop("column_sq").view(len(places), -1)):
            views = {
                name: tensor.view(count, places[-1].stop, -1)[:, rows.start : rows.stop]
                for name, tensor in tensors.items()
            }
            self._apply_to_matrix(views, column_sq)

    def _apply_to_matrix(self, matrix: dict[str, Tensor], column_sq: Tensor) -> None:
        options = self._options
        self._track_squares(matrix, column_sq)
        mean, by_column = matrix["row_sq"].mean(), column_sq.rsqrt()

        def direction(part: dict[str, Tensor]) -> Tensor:
            return self._gradient(part).mul_((part["row_sq"] / mean).rsqrt_()).mul_(by_column)

        lr = self._rate(matrix)
        length = lr / (self._root_mean_square(matrix, direction) / options.clip_threshold).clamp_(min=1)
        for part in self._parts(matrix):
            change = direction(part).mul_(length)
            if options.beta1 is not None:
                change = part["exp_avg"].lerp_(change, 1 - options.beta1)
            wide = part["master"].float().mul_(1 - options.weight_decay * lr).sub_(change)
            if part["master"].dtype != torch.float32:
                self._store(wide, part["master"])
            del change, wide

    def _track_squares(self, matrix: dict[str, Tensor], column_sq: Tensor) -> None:
        totals = torch.zeros_like(column_sq)
        for part in self._parts(matrix):
            squares = self._gradient(part).square_().add_(self._options.adafactor_eps[0])
            part["row_sq"].lerp_(squares.mean(2, keepdim=True), self._freshness)
            totals += _sum_rows_(squares.flatten(0, 1))
            del squares
        column_sq.lerp_(totals.div_(matrix["row_sq"].numel()), self._freshness)

    def _rate(self, matrix: dict[str, Tensor]) -> Tensor | float:
        options, update, lr = self._options, self._step.update, self._step.lr
        if options.relative_step:
            lr = min(1e-6 * update if options.warmup_init else 1e-2, 1 / math.sqrt(update))
        if not options.scale_parameter:
            return lr
        scale = self._root_mean_square(matrix, lambda part: part["master"].to(torch.float32, copy=True))
        return lr * scale.clamp_(min=options.adafactor_eps[1])

    def _root_mean_square(self, matrix: dict[str, Tensor], make: Callable[[dict[str, Tensor]], Tensor]) -> Tensor:
        total = torch.stack([make(part).square_().sum() for part in self._parts(matrix)]).sum()
        return (total / matrix["grad"].numel()).sqrt()

    def _gradient(self, part: dict[str, Tensor]) -> Tensor:
        return part["grad"].to(torch.float32, copy=True).mul_(self._step.gradient_factor)

    def _parts(self, matrix: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        count = max(self._chunk // matrix["grad"][0].numel(), 1)
        return (dict(zip(matrix, views)) for views in zip(*(tensor.split(count) for tensor in matrix.values())))
