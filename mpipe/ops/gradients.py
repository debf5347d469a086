"""Adds weight gradients straight into their buffers, at once or later."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

WeightGradient = Callable[[], None]
"""A product adds to one weight's gradient, and until then keeps both factors alive."""


def gradient_of(parameter: Tensor) -> Tensor:
    """Returns the buffer that a parameter's gradient is summed into."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def gradient_if_trained(parameter: Tensor | None) -> Tensor | None:
    return gradient_of(parameter) if parameter is not None and parameter.requires_grad else None


def add_column_sums_(total: Tensor | None, grad: Tensor) -> None:
    """Adds a bias's gradient, summed over the tokens in fp32."""
    if total is not None:
        total.add_(grad.sum(0, dtype=torch.float32))


def is_finite(tensor: Tensor) -> bool:
    """Checks every element with no temporary of the tensor's size."""
    return not tensor.numel() or not tensor.is_floating_point() or all(end.isfinite() for end in tensor.aminmax())


class DeferredGradients:
    """Defers weight gradients, which no other stage needs, to a pipeline's idle time, as in zero bubble."""

    def __init__(self) -> None:
        self._products: list[WeightGradient] | None = None

    @contextmanager
    def collecting(self, products: list[WeightGradient] | None) -> Iterator[None]:
        """Opens a scope in which products are appended to `products` instead of run. With None, they run at once."""
        self._products = products
        try:
            yield
        finally:
            self._products = None

    def add(self, product: WeightGradient) -> None:
        if self._products is None:
            product()
        else:
            self._products.append(product)
