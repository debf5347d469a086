"""The points at which a unit meets the ranks that hold its other shares."""

from torch import Tensor


class ParallelGroup:
    """A unit that is whole has no partners, so each meeting here does nothing. The runtime overrides them."""

    def copy_to_group(self, x: Tensor) -> Tensor:
        """`x` is about to feed this rank's share: its gradient is the sum over all shares."""
        return x

    def all_reduce(self, partial: Tensor) -> Tensor:
        """The sum of every share's partial result."""
        return partial

    def sum_(self, values: Tensor) -> None:
        """Sum over the shares in place, outside autograd."""

    def max_(self, values: Tensor) -> None:
        """Take the maximum over the shares in place, outside autograd."""

    def draw_mask_(self, kept: Tensor, rate: float) -> None:
        """Fill in the dropout mask of an activation that every partner holds."""
        kept.bernoulli_(1 - rate)
