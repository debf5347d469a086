"""Computes the output projection and cross entropy in one pass over chunks of tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd import Function

from mpipe.hardware.kernels import Kernels
from mpipe.hardware.meter import on_host
from mpipe.ops.gradients import gradient_of
from mpipe.ops.launch import blocks, launch
from mpipe.ops.products import accumulate, matmul_nn, matmul_nt
from mpipe.ops.residual import Mask

_TILE = {"COLUMNS": 4096, "num_warps": 8}


class AllReduce(Protocol):
    """Reduces in place over the ranks that share the vocabulary."""

    def sum_(self, values: Tensor) -> None: ...

    def max_(self, values: Tensor) -> None: ...

    def draw_mask_(self, kept: Tensor, rate: float) -> None: ...


class HeadAdapter(NamedTuple):
    """Holds LoRA's factors, which add `scale * rows @ columns` to the head. Its rows are not padded."""

    rows: Tensor
    columns: Tensor
    scale: float
    dropout: float = 0.0


LowRank = tuple[Tensor, Mask] | None
"""An adapter's scaled low-rank activation, and the mask on its input."""


class Counted(NamedTuple):
    """Holds the targets that are not masked. Only their rows need logits."""

    targets: Tensor
    rows: Tensor | None = None
    """None: there is a target for every row, and a masked one is computed like the rest."""

    @staticmethod
    def of(read: Callable[[], Tensor], upload: Callable[[Tensor], Tensor]) -> "Counted":
        """Picks them on the host, so that nothing waits for the device."""
        with on_host():
            targets = read().flatten()
            rows = (targets >= 0).nonzero()[:, 0]
            both = torch.stack([targets[rows], rows])
        return Counted(*upload(both))


@dataclass(frozen=True)
class ChunkedLoss:
    """Computes summed cross entropy in nats. Negative targets are ignored. One chunk's logits exist at a time."""

    weight: Tensor
    vocab: range
    kernels: Kernels
    group: AllReduce
    adapter: HeadAdapter | None = None

    def __call__(self, x: Tensor, targets: Tensor | Counted, loss_scale: float) -> Tensor:
        """Returns the loss. With gradients on, its `backward()` yields those of `loss_scale` times the loss."""
        targets = Counted(targets.flatten()) if isinstance(targets, Tensor) else targets
        if torch.is_grad_enabled():
            return _LossWithGradient.apply(x, self, targets, loss_scale, self.weight, *(self.adapter or ())[:2])
        return self.over_chunks(x, targets, None, loss_scale)

    def over_chunks(self, x: Tensor, counted: Counted, grad_x: Tensor | None, loss_scale: float) -> Tensor:
        (targets, rows), size = counted, self.kernels.loss_chunk
        total = x.new_zeros((), dtype=torch.float32)
        chunks = [slice(start, start + size) for start in range(0, len(targets), size)]
        # It is made even if no row is skipped, since that is the case which the planner measures.
        gathered = x.new_empty(2, 0 if rows is None else min(size, len(x)), x.shape[1])
        if rows is None or len(rows) == len(x):
            for own in chunks:
                total += self._chunk(x[own], targets[own], None if grad_x is None else grad_x[own], loss_scale)
            return total
        if grad_x is not None:
            grad_x.zero_()
        for own in chunks:
            own_x, own_grad = gathered[:, : len(rows[own])]
            torch.index_select(x, 0, rows[own], out=own_x)
            total += self._chunk(own_x, targets[own], None if grad_x is None else own_grad, loss_scale)
            if grad_x is not None:
                grad_x.index_copy_(0, rows[own], own_grad)
        return total

    def _chunk(self, x: Tensor, targets: Tensor, grad_x: Tensor | None, loss_scale: float) -> Tensor:
        logits, low_rank = self._project(x)
        scale = None if grad_x is None else loss_scale
        loss = cross_entropy_(logits, targets, self.vocab, scale, self.group, self.kernels)
        if grad_x is not None:
            self._add_gradients(x, logits, low_rank, grad_x)
        return loss

    def _project(self, x: Tensor) -> tuple[Tensor, LowRank]:
        """Returns the logits, with columns of padding, and what the adapter's gradients will need."""
        kernels, dtype = self.kernels, torch.float32 if self.kernels.widen else x.dtype
        logits, mask = matmul_nt(x, self._padded(self.weight), None, dtype, kernels), Mask()
        if self.adapter is None:
            return logits, None
        rows, columns, scale, rate = self.adapter
        if rate:
            self.group.draw_mask_(kept := torch.empty_like(x, dtype=torch.bool), rate)
            mask = Mask(kept, 1 / (1 - rate))
        low_rank = matmul_nt(mask.applied_to(x), columns, None, dtype, kernels).mul_(scale)
        logits[:, : len(rows)].addmm_(low_rank, rows.to(dtype).T)
        return logits, (low_rank, mask)

    def _add_gradients(self, x: Tensor, grad: Tensor, low_rank: LowRank, grad_x: Tensor) -> None:
        """Takes the logits' gradient. Adds those of the weights, and fills in that of `x`."""
        kernels = self.kernels
        if self.weight.requires_grad:
            accumulate(self._padded(gradient_of(self.weight)), grad, x, kernels)
        grad_x.copy_(matmul_nn(grad, self._padded(self.weight), kernels))
        if self.adapter and low_rank:
            (rows, columns, scale, _), (low, mask) = self.adapter, low_rank
            grad = grad[:, : len(rows)]
            low_grad = (grad @ rows.to(grad.dtype)).mul_(scale)
            accumulate(gradient_of(rows), grad, low, kernels)
            accumulate(gradient_of(columns), low_grad, mask.applied_to(x), kernels)
            grad_x.add_(mask.applied_to(matmul_nn(low_grad, columns, kernels)))

    def _padded(self, matrix: Tensor) -> Tensor:
        """Returns the matrix with the rows of zeros after it in memory. Tensor cores are slow on sizes like 50,257."""
        multiple = self.kernels.vocabulary_multiple
        return matrix.as_strided((blocks(len(matrix), multiple) * multiple, matrix.shape[1]), matrix.stride())


class _LossWithGradient(Function):
    """Takes both gradients while each chunk's logits are at hand, so they are neither kept nor redone."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: ChunkedLoss, targets: Counted, loss_scale: float, *_: Tensor) -> Tensor:
        grad_x = torch.empty_like(x)
        ctx.save_for_backward(grad_x)
        return loss.over_chunks(x, targets, grad_x, loss_scale)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0], *[None] * (len(ctx.needs_input_grad) - 1)


def cross_entropy_(
    logits: Tensor, targets: Tensor, vocab: range, scale: float | None, group: AllReduce, kernels: Kernels
) -> Tensor:
    """Returns the summed loss and, given a `scale`, turns the logits into the gradient of so many times that.

    The first columns are those of `vocab`, and the rest are padding. Both forms make the same two all-reduces,
    so the ranks of a group need not use the same one.
    """
    is_fused, counted, columns = "cross_entropy" in kernels.fused, targets >= 0, targets - vocab.start
    working = logits if is_fused else logits.float()
    tiling = {"width": len(vocab), "stride": logits.shape[1], **_TILE}
    if is_fused:
        statistics = logits.new_empty(3, len(logits), dtype=torch.float32)
        launch("loss.statistics", len(logits), logits=logits, targets=columns, result=statistics, **tiling)
    else:
        statistics = _eager_statistics_(working, columns, len(vocab))
    own_largest, normaliser, target_logit = statistics
    largest = own_largest.clone()
    group.max_(largest)
    rescale = (own_largest - largest).exp_()
    normaliser.mul_(rescale)
    group.sum_(statistics[1:])
    if scale is not None:
        factors = rescale.div_(normaliser).mul_(counted).mul_(scale)
        if is_fused:
            tensors = {"logits": logits, "targets": columns, "largest": own_largest, "factors": factors}
            programs = len(logits) * blocks(logits.shape[1], _TILE["COLUMNS"])
            launch("loss.gradient", programs, [logits], **tensors, scale=float(scale), **tiling)
        else:
            inside, here = _located(columns, len(vocab))
            working.mul_(factors[:, None]).scatter_add_(1, inside, here * -float(scale))
            if working is not logits:
                logits.copy_(working)
    return largest.sub_(target_logit).add_(normaliser.log()).mul_(counted).sum()


def _located(columns: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Returns for each row a column that exists, and whether that is its target's."""
    inside = columns[:, None].clamp(0, width - 1)
    return inside, inside == columns[:, None]


def _eager_statistics_(logits: Tensor, columns: Tensor, width: int) -> Tensor:
    """Returns each row's largest logit, its sum of exponentials relative to that, and its target's logit or 0.

    The logits become those exponentials.
    """
    if logits.shape[1] > width:
        logits[:, width:] = -torch.inf
    (inside, here), largest = _located(columns, width), logits.amax(1)
    target_logit = (logits.gather(1, inside) * here)[:, 0]
    return torch.stack([largest, logits.sub_(largest[:, None]).exp_().sum(1), target_logit])
