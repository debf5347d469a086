"""Counts the bytes of live CPU tensors, as CUDA's allocator does for a card."""

import math
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from mpipe.utils.sizes import format_bytes


class MemoryMeter(TorchDispatchMode):
    """Follows every storage made while it is entered, until that storage is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.limit = math.inf
        self.allocated = self.peak = 0
        self._live: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports dynamo, which adds two seconds to every launch.

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        if _may_allocate(func):
            for value in result if isinstance(result, tuple | list) else (result,):
                if isinstance(value, torch.Tensor) and not value.is_meta:
                    self._follow(value.untyped_storage())
        return result

    def _follow(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()
        if key in self._live:
            return
        if self.allocated + size > self.limit:
            raise torch.OutOfMemoryError(
                f"Tried to allocate {format_bytes(size)} with {format_bytes(self.allocated)} "
                f"of a budget of {format_bytes(self.limit)} in use."
            )

        def forget(_: object) -> None:
            self.allocated -= size
            del self._live[key]

        self._live[key] = weakref.ref(storage, forget)
        self.allocated += size
        self.peak = max(self.peak, self.allocated)


@cache
def _may_allocate(operator: Any) -> bool:
    """Views and in-place operators say in their schema that they return an alias."""
    return any(result.alias_info is None for result in operator._schema.returns)


def on_host() -> AbstractContextManager[Any]:
    """Tensors made inside belong to the host, as they would beside a GPU, and not to a CPU worker's budget."""
    return _disable_current_modes()
