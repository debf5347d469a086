"""The chunked loss of a head whose product is not yet the logits."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mpipe.ops.gradients import gradient_of
from mpipe.ops.loss import ChunkedLoss


@dataclass(frozen=True)
class LossOfLogits(ChunkedLoss):
    finish: Callable[[Tensor], Tensor] | None = None
    """Makes logits of a chunk's product. Autograd takes the gradient back through it."""

    def _chunk(self, x: Tensor, targets: Tensor, grad_x: Tensor | None, loss_scale: float) -> Tensor:
        if self.finish is None:
            return super()._chunk(x, targets, grad_x, loss_scale)
        product, low_rank = self._project(x)
        with torch.set_grad_enabled(grad_x is not None):
            # A copy, since some models scale their logits in place.
            logits = self.finish(
                product.requires_grad_(grad_x is not None)[:, : len(self.vocab)].to(torch.float32, copy=True)
            )
            loss = F.cross_entropy(logits, targets, reduction="sum")
            del logits
        if grad_x is not None:
            loss.backward(torch.full_like(loss, loss_scale))
            self._add_gradients(x, gradient_of(product), low_rank, grad_x)
        return loss.detach()
