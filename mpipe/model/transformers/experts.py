"""Gives mpipe's experts to the models that take theirs from `transformers`' registry.

Tokens are sorted by expert, and each product writes into its part of one result. So the memory is the same
however the tokens are routed, and no pass makes a second copy of the experts' gradients.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import Function

from mpipe.model.transformers.attention import RUNNING, BlockCall
from mpipe.ops.gradients import add_column_sums_, gradient_if_trained, gradient_of
from mpipe.ops.products import accumulate

Routes = list[tuple[int, slice]]
"""Each expert that has tokens, and its rows."""


def run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Returns for each token the weighted sum of its experts' results."""
    (tokens, chosen), call = top_k_index.shape, RUNNING.get()
    experts, order = top_k_index.flatten().sort(stable=True)
    routes = _routes(experts, module.num_experts)

    def linear(x: Tensor, name: str) -> Tensor:
        biases = getattr(module, f"{name}_bias") if module.has_bias else None
        return _GroupedLinear.apply(x, getattr(module, name), biases, routes, module.is_transposed, call)

    x = hidden_states.index_select(0, order // chosen)
    x = module._apply_gate(linear(x, "gate_up_proj")) if module.has_gate else module.act_fn(linear(x, "up_proj"))
    x = linear(x, "down_proj")
    if module.has_post_expert_norm:
        x = module._apply_post_expert_norm(x, experts)
    x = x.index_select(0, order.argsort()).unflatten(0, (tokens, chosen))
    return (x * top_k_weights[..., None].to(x.dtype)).sum(1).to(hidden_states.dtype)


def _routes(experts: Tensor, count: int) -> Routes:
    """Waits for the device, as torch's grouped product does on all but the largest cards. A trace spreads evenly."""
    if is_fake(experts):
        edges = [len(experts) * expert // count for expert in range(count + 1)]
    else:
        edges = torch.searchsorted(experts, torch.arange(count + 1, device=experts.device)).tolist()
    return [(expert, slice(start, stop)) for expert, (start, stop) in enumerate(pairwise(edges)) if start < stop]


def _multiply(x: Tensor, weights: Tensor, biases: Tensor | None, routes: Routes, call: BlockCall) -> Tensor:
    """Takes weights of shape [experts, inputs, outputs]."""
    x = x.to(torch.float32 if call.kernels.widen else weights.dtype)
    result = x.new_empty(len(x), weights.shape[2])
    for expert, rows in routes:
        product = torch.mm if biases is None else partial(torch.addmm, biases[expert].to(x.dtype))
        product(x[rows], weights[expert].to(x.dtype), out=result[rows])
    return result.to(weights.dtype)


def _add_gradients(weights: Tensor, y: Tensor, x: Tensor, routes: Routes, call: BlockCall) -> None:
    y, x = (each.to(torch.float32 if call.kernels.widen else weights.dtype) for each in (y, x))
    for expert, rows in routes:
        accumulate(gradient_of(weights)[expert], y[rows], x[rows], call.kernels)


class _GroupedLinear(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, biases: Tensor | None, routes: Routes, inputs_first: bool, call: BlockCall
    ) -> Tensor:
        ctx.save_for_backward(x if weights.requires_grad else None)
        ctx.others = weights, biases, routes, inputs_first, call._replace(cache=None)
        return _multiply(x, weights if inputs_first else weights.mT, biases, routes, call)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (weights, biases, routes, inputs_first, call) = ctx.saved_tensors, ctx.others
        if x is not None:
            by_row, by_column = (x.detach(), grad.detach()) if inputs_first else (grad.detach(), x.detach())
            call.deferred.add(partial(_add_gradients, weights, by_row, by_column, routes, call))
        if (totals := gradient_if_trained(biases)) is not None:
            for expert, rows in routes:
                add_column_sums_(totals[expert], grad[rows])
        return _multiply(grad, weights.mT if inputs_first else weights, None, routes, call), *[None] * 5
