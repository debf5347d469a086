"""Has a model's linear layers and embeddings compute with mpipe's operations.

So they add weight gradients straight into their buffers, can defer them, and take LoRA adapters.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mpipe.model.decoder.options import Lora
from mpipe.ops.gradients import add_column_sums_, gradient_if_trained
from mpipe.ops.interface import Ops
from mpipe.ops.linear import Adapter
from mpipe.ops.nf4 import PackedWeight

ROWS, COLUMNS = "lora_rows", "lora_columns"
"""The product of a module's two factors is added to its weight, as that is stored."""


def is_inputs_first(module: nn.Module) -> bool:
    """Returns whether its weight has a row for each input, as GPT-2's layers and all embeddings do."""
    from transformers import Conv1D

    return isinstance(module, Conv1D | nn.Embedding)


def is_linear(module: nn.Module) -> bool:
    from transformers import Conv1D

    return isinstance(module, nn.Linear | Conv1D)


class Layers:
    def __init__(self, ops: Ops, lora: Lora | None) -> None:
        self._ops, self._lora, self.training = ops, lora, False

    def take_over(
        self, block: nn.Module, prefix: str, tensors: Mapping[str, Tensor], packed: Mapping[str, PackedWeight]
    ) -> None:
        """Takes the block's tensors by their full names, with the adapters among them, and its weights in NF4."""
        for path, module in block.named_modules(prefix=prefix):
            adapters = self.adapters(path, tensors)
            is_plain = type(module).forward is nn.Linear.forward or (is_linear(module) and is_inputs_first(module))
            if is_plain and all(each.rows.dtype == module.weight.dtype for each in adapters):
                # Naming the module itself would make a cycle, which keeps its tensors until the next collection.
                weight = packed.get(f"{path}.weight", module.weight)
                module.forward = partial(self._linear, weight, module.bias, adapters, is_inputs_first(module))
            elif adapters:
                module.register_forward_hook(partial(self._add_adapter, adapters[0]))

    def lookups(self, tensors: Mapping[str, Tensor]) -> TorchFunctionMode:
        """Returns a scope for the code before the blocks, whose embeddings often have a `forward` of their own."""
        paths = {id(tensor): name.rpartition(".")[0] for name, tensor in tensors.items()}
        return _Lookups(lambda ids, table: self._lookup(ids, table, self.adapters(paths.get(id(table), ""), tensors)))

    def adapters(self, path: str, tensors: Mapping[str, Tensor]) -> list[Adapter]:
        if f"{path}.{ROWS}" not in tensors:
            return []
        return [Adapter(tensors[f"{path}.{ROWS}"], tensors[f"{path}.{COLUMNS}"], range(1), 1)]

    @property
    def scale(self) -> float:
        return self._lora.scale if self._lora else 1.0

    @property
    def dropout(self) -> float:
        return self._lora.dropout if self._lora and self.training else 0.0

    def _linear(self, weight: Any, bias: Any, adapters: list[Adapter], inputs_first: bool, x: Tensor) -> Tensor:
        linear = self._ops.linear(weight, adapters, self.scale, self.dropout if adapters else 0.0)
        flat = x.to(weight.dtype).reshape(-1, x.shape[-1])
        if inputs_first:
            result = linear.row_parallel(flat) if bias is None else linear.row_parallel(flat) + bias
        else:
            result = linear.column_parallel(flat, bias)
            if result.requires_grad and (total := gradient_if_trained(bias)) is not None:
                result.register_hook(partial(add_column_sums_, total))
        return result.view(*x.shape[:-1], result.shape[1])

    def _add_adapter(self, adapter: Adapter, _: nn.Module, args: tuple[Tensor, ...], result: Tensor) -> Tensor:
        """Adds it to the result of a linear layer that has a `forward` or a type of its own."""
        x = F.dropout(args[0].to(adapter.rows.dtype), self.dropout)
        return result + F.linear(F.linear(x, adapter.columns) * self.scale, adapter.rows)

    def _lookup(self, ids: Tensor, table: Tensor, adapters: list[Adapter]) -> Tensor:
        found = self._ops.lookup(ids, table)
        for adapter in adapters:
            found = found + self._ops.embedding_adapter(ids, adapter.rows, adapter.columns, self.scale)
        return found


class _Lookups(TorchFunctionMode):
    def __init__(self, lookup: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self._lookup = lookup

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is not F.embedding or kwargs["max_norm"] is not None or kwargs["scale_grad_by_freq"]:
            return func(*args, **(kwargs or {}))
        ids, table = args
        found = self._lookup(ids.flatten().long(), table).unflatten(0, ids.shape)
        if kwargs["padding_idx"] is None or not found.requires_grad:
            return found
        return torch.where(ids[..., None] == kwargs["padding_idx"] % len(table), found.detach(), found)
