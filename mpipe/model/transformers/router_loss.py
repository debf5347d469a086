"""The load-balancing loss of a mixture of experts, as `transformers` computes it for one sequence.

It multiplies two means over all layers, so each token carries its running sums along with its hidden states. Taking
it for each sequence, not each batch, keeps it the same however an update is cut into micro-batches.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mpipe.model.transformers.skeleton import Unsplittable, text_decoder


@dataclass(frozen=True)
class RouterLoss:
    coefficient: float
    experts: int
    chosen: int
    """The experts that each token goes to."""
    router: type
    position: int
    """Where a router's logits are in the tuple that it returns."""

    @staticmethod
    def of(model: Any) -> "RouterLoss | None":
        """Returns None for a model that has no such loss."""
        if not (coefficient := getattr(model, "router_aux_loss_coef", None) or getattr(model, "aux_loss_coef", None)):
            return None
        try:
            recorder: Any = text_decoder(model).can_record_outputs["router_logits"]
            sizes = int(model.num_experts), int(model.num_experts_per_tok)
            return RouterLoss(coefficient, *sizes, recorder.target_class, recorder.index)
        except (AttributeError, KeyError):
            raise Unsplittable("mpipe cannot split its router loss. Set router_aux_loss_coef=0") from None

    @property
    def width(self) -> int:
        return 2 * self.experts

    @contextmanager
    def collecting(self, block: nn.Module) -> Iterator[list[Tensor]]:
        """Yields a list that gets, from each router that runs, every token's probabilities and choices."""
        found: list[Tensor] = []
        with ExitStack() as hooks:
            for module in block.modules():
                if isinstance(module, self.router):
                    hooks.enter_context(module.register_forward_hook(partial(self._note, found)))
            yield found

    def _note(self, found: list[Tensor], _: nn.Module, __: Any, result: Any) -> None:
        logits = result if isinstance(result, Tensor) else result[self.position]
        chances = logits.reshape(-1, self.experts).float().softmax(1)
        choices = torch.zeros_like(chances).scatter_(1, chances.topk(self.chosen).indices, 1.0)
        found.append(torch.cat([chances, choices], 1))

    def summed(self, sequences: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        """Takes each sequence's running sums as [tokens, width], and weighs its loss by its counted tokens."""
        chances, choices = torch.stack([each.float().sum(0) for each in sequences]).chunk(2, 1)
        choices = choices.detach()
        routed = (choices.sum(1) / self.chosen).clamp_(min=1)
        losses = (chances * choices).sum(1) / routed**2 * (self.experts * self.coefficient)
        return torch.stack([loss * count for loss, count in zip(losses.unbind(), counts)]).sum()
