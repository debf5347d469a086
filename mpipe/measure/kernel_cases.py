"""For each kernel, a small piece of training that can run with it or without it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mpipe.hardware.kernels import Kernel, Kernels
from mpipe.measure.adam_case import adam_case
from mpipe.model import ParallelGroup
from mpipe.model.decoder.options import Rotary
from mpipe.model.decoder.positions import RotaryTable
from mpipe.ops.activation import Name
from mpipe.ops.interface import Ops
from mpipe.ops.loss import cross_entropy_
from mpipe.ops.nf4 import Layout, PackedWeight, Scales
from mpipe.ops.products import accumulate
from mpipe.ops.residual import Mask
from mpipe.ops.rotary import HeadNorm

Case = Callable[[Kernels], list[Tensor]]
"""Runs forward and backward on the same inputs each time, and returns every result and gradient."""


class Size(NamedTuple):
    """None of these fills a whole number of tiles, so every mask is tried."""

    rows: int
    width: int
    length: int


FULL, QUARTER, INTERPRETED = Size(4093, 4080, 1024), Size(4093, 1008, 512), Size(11, 48, 16)


class Cases:
    def __init__(self, device: torch.device, dtype: torch.dtype, size: Size) -> None:
        self._device, self._dtype, self._generator = device, dtype, torch.Generator(device).manual_seed(0)
        self._rows, self._width, self._length = size

    def of(self, kernel: Kernel) -> Case:
        makers: dict[Kernel, Callable[[], Case]] = {
            "rms_norm": partial(self._norm, has_bias=False),
            "layer_norm": partial(self._norm, has_bias=True),
            "swiglu": partial(self._activation, "swiglu"),
            "gelu": partial(self._activation, "gelu", "gelu_accurate"),
            "rotary": self._rotary,
            "residual": self._residual,
            "cross_entropy": self._cross_entropy,
            "adam": partial(adam_case, self._random, self._dtype, self._rows, self._width),
            "nf4": self._nf4,
            "fp32_accumulation": self._accumulation,
            "flash_window": partial(self._attention, window=self._length // 4),
            "cudnn_attention": partial(self._attention, window=None),
            "flash_varlen": partial(self._packed_attention, None, self._length // 4),
            "efficient_varlen": partial(self._packed_attention, None),
        }
        return makers[kernel]()

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device, dtype=self._dtype)

    def _differentiated(
        self, forward: Callable[..., tuple[Tensor, ...]], inputs: list[Tensor], weights: list[Tensor]
    ) -> Case:
        """Makes a case of `forward`, which takes the operations, then copies of the inputs, then the weights."""
        upstream: list[Tensor] = []

        def run(kernels: Kernels) -> list[Tensor]:
            leaves, parameters = (
                [x.detach().requires_grad_() for x in inputs],
                [self._parameter(each) for each in weights],
            )
            with torch.enable_grad():
                results = forward(Ops(kernels), *(leaf.clone() for leaf in leaves), *parameters)
            if not upstream:
                upstream.extend(self._random(*result.shape).to(result.dtype) for result in results)
            torch.autograd.backward(results, upstream)
            gradients = [each.grad for each in (*leaves, *parameters)]
            return [each.detach() for each in (*results, *gradients) if each is not None]

        return run

    def _parameter(self, values: Tensor) -> nn.Parameter:
        """Its gradient starts at about the size of what is added, so that overwriting it shows."""
        parameter = nn.Parameter(values)
        parameter.grad_dtype = torch.float32
        parameter.grad = torch.full_like(values, self._rows**0.5, dtype=torch.float32)
        return parameter

    def _norm(self, has_bias: bool) -> Case:
        def forward(ops: Ops, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
            return ops.norm(x, weight, bias if has_bias else None, 1e-5)

        weights = [self._random(self._width), self._random(self._width)]
        return self._differentiated(forward, [self._random(self._rows, self._width) + 1], weights)

    def _activation(self, *names: Name) -> Case:
        def forward(ops: Ops, x: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
            return tuple(ops.activation(x if name == names[-1] else x.clone(), bias, name) for name in names)

        width = 2 * self._width if names == ("swiglu",) else self._width
        return self._differentiated(forward, [self._random(self._rows, width)], [self._random(width)])

    def _rotary(self) -> Case:
        table = RotaryTable(Rotary(1e4, 0), 128).between(0, self._rows // 2, self._device)
        x = self._random(2, len(table), self._width // 768 + 1, 6, 128)
        positions = torch.arange(3, 3 + 2 * len(table), device=self._device) % len(table)

        def forward(ops: Ops, x: Tensor, packed: Tensor, bias: Tensor, *gains: Tensor) -> tuple[Tensor, ...]:
            normed = ops.split_heads(packed, None, table, positions, HeadNorm(1e-6, *gains))
            return *ops.split_heads(x, bias, table), *normed

        inputs = [x, self._random(1, len(positions), 2, 4, 128)]
        return self._differentiated(forward, inputs, [self._random(size) for size in (x[0, 0].numel(), 128, 128)])

    def _residual(self) -> Case:
        x, stream = (self._random(self._rows, self._width) for _ in range(2))
        mask = Mask(self._random(*x.shape) > -1.3, 1 / 0.9)

        def forward(ops: Ops, x: Tensor, stream: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
            return (ops.bias_dropout_add_(x, bias, mask, stream),)

        return self._differentiated(forward, [x, stream], [self._random(self._width)])

    def _cross_entropy(self) -> Case:
        logits = 3 * self._random(self._length // 2, 8 * self._width)
        vocab = range(7, logits.shape[1])
        targets = torch.randint(vocab.start, vocab.stop, (len(logits),), generator=self._generator, device=self._device)
        targets[::5] = -100

        def run(kernels: Kernels) -> list[Tensor]:
            own = logits.clone()
            loss = cross_entropy_(own, targets, vocab, 128.0, ParallelGroup(), kernels)
            return [loss, own]

        return run

    def _nf4(self) -> Case:
        """Takes random codes for two interleaved matrices, and for a transposed one with plain scales."""
        height, weights = 2 * (self._rows // 2), []
        interleaved = Layout(height, self._width, True, period=2, matrices=((range(1),), (range(1, 2),)))
        for layout in (interleaved, Layout(self._rows, self._width, False, is_transposed=True)):
            blocks, constants = map(sum, layout.scale_sizes)
            absmax = self._bytes(blocks) if layout.is_double else self._random(blocks).float()
            scales = Scales(absmax, self._random(constants).float())
            weights.append(PackedWeight(layout, self._bytes(layout.height, layout.code_width), scales, 0, self._dtype))
        return lambda kernels: [weight.dequantized(kernels) for weight in weights]

    def _bytes(self, *shape: int) -> Tensor:
        return torch.randint(256, shape, generator=self._generator, device=self._device, dtype=torch.uint8)

    def _accumulation(self) -> Case:
        y, x = (self._random(self._length, self._width) for _ in range(2))

        def run(kernels: Kernels) -> list[Tensor]:
            total = torch.full((self._width, self._width), self._length**0.5, device=self._device)
            accumulate(total, y, x, kernels)
            return [total]

        return run

    def _attention(self, window: int | None) -> Case:
        """Takes grouped heads of their own, as after rotary positions, and GPT-2's views of one projection."""
        grouped = [self._random(4, self._length, heads, 128) for heads in (16, 4, 4)]

        def forward(ops: Ops, packed: Tensor, *own: Tensor) -> tuple[Tensor, ...]:
            both = (ops.split_heads(packed, None, None), own)
            return tuple(ops.attention(query, key, value, window, 0.0, None) for query, key, value in both)

        return self._differentiated(forward, [self._random(4, self._length, 25, 3, 64), *grouped], [])

    def _packed_attention(self, *windows: int | None) -> Case:
        """Takes sequences as unlike as conversations, and enough short ones that they need a second call."""
        lengths = [max(self._length // part - 1, 1) for part in (1, 3, 2, 5, 2, 4, *range(6, 16), self._length)]
        grouped = [self._random(1, sum(lengths), heads, 128) for heads in (16, 4, 4)]

        def forward(ops: Ops, packed: Tensor, *own: Tensor) -> tuple[Tensor, ...]:
            views = ops.split_heads(packed, None, None)
            both = zip((views, [each.to(views[0].dtype) for each in own]), (windows[0], windows[-1]))
            return tuple(ops.attention(q, k, v, window, 0.0, None, lengths) for (q, k, v), window in both)

        return self._differentiated(forward, [self._random(1, sum(lengths), 12, 3, 64), *grouped], [])
