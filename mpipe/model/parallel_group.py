"""The points at which a unit meets the other ranks of its tensor-parallel group."""

from torch import Tensor


class ParallelGroup:
    """A group of one rank, whose collectives do nothing. `TensorParallelGroup` overrides them."""

    def copy_to_group(self, x: Tensor) -> Tensor:
        """Returns `x` as the input of this rank's share. Its gradient is all-reduced."""
        return x

    def all_reduce(self, partial: Tensor) -> Tensor:
        """Returns the sum of every share's partial result."""
        return partial

    def sum_(self, values: Tensor) -> None:
        """Sums over the shares in place, outside autograd."""

    def max_(self, values: Tensor) -> None:
        """Takes the maximum over the shares in place, outside autograd."""

    def draw_mask_(self, kept: Tensor, rate: float) -> None:
        """Fills in the dropout mask of an activation that every rank of the group holds."""
        kept.bernoulli_(1 - rate)
