"""Defines all that model code may ask of a device. It names no library, kernel or type to compute in."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mpipe.hardware.kernels import Kernels
from mpipe.ops.activation import Activation, Name
from mpipe.ops.attention import causal_attention
from mpipe.ops.embedding import Lookup
from mpipe.ops.gradients import DeferredGradients
from mpipe.ops.linear import Adapter, Linear
from mpipe.ops.loss import AllReduce, ChunkedLoss, HeadAdapter
from mpipe.ops.nf4 import PackedWeight
from mpipe.ops.norm import Norm
from mpipe.ops.products import matmul_nt
from mpipe.ops.residual import DrawMask, Dropout, Mask, Residual, draw_own_mask_
from mpipe.ops.rotary import HeadNorm, SplitHeads


class Ops:
    """Computes on one device, adding weight gradients straight into their buffers. Activations are [tokens, width]."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels, self.deferred = kernels, DeferredGradients()

    def lookup(self, ids: Tensor, table: Tensor) -> Tensor:
        return Lookup.apply(ids, table)

    def linear(
        self,
        weight: Tensor | PackedWeight,
        adapters: Sequence[Adapter] = (),
        scale: float = 1.0,
        dropout: float = 0.0,
        draw_shared_mask_: DrawMask = draw_own_mask_,
    ) -> Linear:
        return Linear(weight, adapters, scale, self._kernels, self.deferred, dropout, draw_shared_mask_)

    def embedding_adapter(self, ids: Tensor, rows: Tensor, columns: Tensor, scale: float) -> Tensor:
        """Returns what LoRA adds to a lookup. As in peft, it has no dropout."""
        return self.linear(columns).row_parallel(self.lookup(ids, rows) * scale)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
        """Returns RMSNorm or, with a bias, LayerNorm, and then `x` again, for use as the residual stream."""
        return Norm.apply(x, weight, bias, eps, self._kernels)

    def activation(self, x: Tensor, bias: Tensor | None, name: Name) -> Tensor:
        """Applies the activation. `bias` is that of the linear layer that made `x`, and gets its gradient here."""
        return Activation.apply(x, bias, name, self._kernels)

    def split_heads(
        self,
        x: Tensor,
        bias: Tensor | None,
        table: Tensor | None,
        positions: Tensor | None = None,
        norm: HeadNorm | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns queries, keys and values in the type that attention computes in. `SplitHeads` has the shapes."""
        x = x.float() if self._kernels.widen else x
        return SplitHeads.apply(x, bias, table, positions, self._kernels, *(norm or ()))

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        dropout: float,
        scale: float | None,
        lengths: Sequence[int] | None = None,
    ) -> Tensor:
        return causal_attention(query, key, value, window, dropout, scale, self._kernels, lengths)

    def dropout(self, x: Tensor, mask: Mask) -> Tensor:
        return x if mask.kept is None else Dropout.apply(x, mask)

    def bias_dropout_add_(self, x: Tensor, bias: Tensor | None, mask: Mask, stream: Tensor) -> Tensor:
        """Returns `stream + dropout(x + bias)`, in the place of `x`."""
        if torch.jit.is_tracing():  # It cannot follow a function that works in place.
            return stream + mask.applied_to(x if bias is None else x + bias)
        return Residual.apply(x, bias, mask, stream, self._kernels)

    def loss(self, weight: Tensor, vocab: range, group: AllReduce, adapter: HeadAdapter | None = None) -> ChunkedLoss:
        return ChunkedLoss(weight, vocab, self._kernels, group, adapter)

    def logits(self, x: Tensor, weight: Tensor, adapter: HeadAdapter | None = None) -> Tensor:
        logits = matmul_nt(x, weight, None, torch.float32, self._kernels)
        if adapter is None:
            return logits
        return logits.addmm(x.float() @ adapter.columns.float().T, adapter.rows.float().T, alpha=adapter.scale)
