"""Learns how a model is put together by recording a real call of it."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mpipe.model.transformers.skeleton import Unsplittable, stored_tensors, text_decoder

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_RANKING = (torch.ops.aten.topk.default, torch.ops.aten.sort.default, torch.ops.aten.argmax.default)


@dataclass(frozen=True)
class Wiring:
    """What holds for a model whatever its sizes. Modules and tensors have the names that `transformers` gives them."""

    blocks: str
    """The list of blocks."""
    head: str
    """The linear layer that makes the logits."""
    before: tuple[str, ...]
    after: tuple[str, ...]
    """The tensors that are read before the first block, and after the last. Text needs no others but the blocks'."""
    results: int
    """The length of the tuple that a block returns, or 0 if it returns its hidden states alone."""
    changes_input: bool
    routes: bool
    """It ranks values, as a router of experts does."""
    opaque_layers: frozenset[str]
    """An adapter on these linear layers would be passed over or misapplied. Their names lack all numbers."""
    attention: str | None = None
    """The implementation that runs. None is the model's default."""
    can_pack: bool = False
    """Tokens meet only in mpipe's attention, and know their places only from position ids."""
    cached_width: int = 0
    """No block adds more elements per token to the key/value cache."""


@dataclass
class Recording:
    """One sequence through the whole model."""

    ids: Tensor
    streams: list[Tensor] = field(default_factory=list)
    """The input of each block, and then the output of the last."""
    logits: Tensor = field(default_factory=lambda: torch.empty(0))


def hidden_states(arguments: Arguments) -> Tensor:
    args, kwargs = arguments
    return args[0] if args else kwargs["hidden_states"]


def with_hidden_states(arguments: Arguments, hidden: Tensor | None) -> Arguments:
    args, kwargs = arguments
    return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})


def first_result(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


def find_blocks(model: "PreTrainedModel") -> str:
    """Returns the name of the list of modules that holds most of the text decoder's weights."""
    decoder = text_decoder(model)
    others = [getattr(decoder.config, key) for key in decoder.config.sub_configs]
    towers = [each for each in decoder.modules() if any(getattr(each, "config", decoder) is own for own in others)]
    inside = set(map(id, decoder.modules())) - {id(each) for tower in towers for each in tower.modules()}
    lists = {name: each for name, each in model.named_modules() if isinstance(each, nn.ModuleList) and len(each)}
    lists = {name: each for name, each in lists.items() if id(each) in inside} or lists
    if not lists:
        raise Unsplittable("it has no list of blocks")
    return max(lists, key=lambda name: sum(each.numel() for each in lists[name].parameters()))


class _Reads(TorchDispatchMode):
    """Notes which of a model's tensors the operators read."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._names = {id(tensor): name for name, tensor in stored_tensors(model).items()}
        self.phases: list[dict[str, None]] = [{}]
        self.has_ranked, self.in_linear_layer = False, False
        self.outside_linear_layers: set[str] = set()

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        read = {self._names[id(each)]: None for each in tree_leaves(args) if id(each) in self._names}
        self.phases[-1] |= read
        self.outside_linear_layers.update(() if self.in_linear_layer else read)
        self.has_ranked |= func in _RANKING
        return func(*args, **(kwargs or {}))


class _Observer:
    def __init__(self, model: "PreTrainedModel", ids: Tensor) -> None:
        self.recording, self.reads = Recording(ids), _Reads(model)
        self.order: list[int] = []
        self.results: set[int] = set()
        self.not_products: set[str] = set()
        self.head_calls, self.changes_input, self.last = 0, False, torch.empty(0)

    def enter(self, index: int, _: nn.Module, *arguments: Any) -> None:
        self.order.append(index)
        self.recording.streams.append(hidden_states(arguments).clone())
        self.reads.phases.append({})

    def leave(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        self.changes_input |= not hidden_states((args, kwargs)).equal(self.recording.streams[-1])
        self.results.add(0 if isinstance(result, Tensor) else len(result))
        self.last = first_result(result).clone()
        self.reads.phases.append({})

    def enter_linear(self, *_: Any) -> None:
        self.reads.in_linear_layer = True

    def leave_linear(self, name: str, layer: nn.Linear, args: tuple[Any, ...], result: Any) -> None:
        if not (type(layer).forward is nn.Linear.forward or _is_product(layer, args[0], result)):
            self.not_products.add(name)
        self.reads.in_linear_layer = False

    def after_head(self, *_: Any) -> None:
        self.head_calls += 1


def _is_product(layer: nn.Linear, x: Tensor, result: Any) -> bool:
    if not (isinstance(result, Tensor) and x.shape[-1] == layer.weight.shape[1]):
        return False
    product = nn.functional.linear(x, layer.weight, layer.bias)
    return product.shape == result.shape and torch.allclose(product, result, atol=1e-4)


def without_numbers(name: str) -> str:
    """Leaves out those of layers and experts, of which a shrunken copy may have fewer."""
    return re.sub(r"\b\d+\b|(?<=expert_)\d+", "", name)


def record(model: "PreTrainedModel", ids: Tensor) -> tuple[Wiring, Recording]:
    """Runs one sequence through a model that has weights."""
    path, head, seen = find_blocks(model), model.get_output_embeddings(), _Observer(model, ids)
    blocks = list(model.get_submodule(path).children())
    if type(head).forward is not nn.Linear.forward if head else True:
        raise Unsplittable("its logits do not come from one linear layer")
    modules = model.get_submodule(path).named_modules(prefix=path)
    linear = {name: module for name, module in modules if isinstance(module, nn.Linear)}
    with ExitStack() as hooks, torch.no_grad(), seen.reads:
        for name, layer in linear.items():
            hooks.enter_context(layer.register_forward_pre_hook(seen.enter_linear))
            hooks.enter_context(layer.register_forward_hook(partial(seen.leave_linear, name)))
        hooks.enter_context(head.register_forward_hook(seen.after_head))
        for index, block in enumerate(blocks):
            hooks.enter_context(block.register_forward_pre_hook(partial(seen.enter, index), with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(seen.leave, with_kwargs=True))
        seen.recording.logits = model(input_ids=ids[None], use_cache=False, return_dict=True).logits
    seen.recording.streams.append(seen.last)
    _check_chain(seen, path, len(blocks))
    before, *_, after = map(tuple, seen.reads.phases)
    name = next(name for name, module in model.named_modules() if module is head)
    bypassed = {each for each in linear if f"{each}.weight" in seen.reads.outside_linear_layers}
    opaque = frozenset(map(without_numbers, bypassed | seen.not_products))
    wiring = Wiring(path, name, before, after, min(seen.results), seen.changes_input, seen.reads.has_ranked, opaque)
    return wiring, seen.recording


def _check_chain(seen: _Observer, path: str, count: int) -> None:
    if seen.order != list(range(count)):
        raise Unsplittable(f"it does not call each of {path} once, in order")
    if seen.head_calls != 1:
        raise Unsplittable("its logits do not come from one linear layer")
    shapes = {tuple(stream.shape) for stream in seen.recording.streams}
    if len(shapes) > 1 or min(shapes)[:2] != (1, len(seen.recording.ids)):
        raise Unsplittable("its blocks do not pass on hidden states of one shape, by sample and token")
    before, *inner, after = seen.reads.phases
    for index, names in enumerate(inner):
        if index % 2 and names:
            raise Unsplittable(f"it computes with {next(iter(names))} between two blocks")
        if others := [name for name in names if not name.startswith(f"{path}.{index // 2}.")]:
            raise Unsplittable(f"block {index // 2} shares {others[0]} with another part of the model")
    if inside := [name for name in before | after if name.startswith(f"{path}.")]:
        raise Unsplittable(f"it reads {inside[0]} outside its block")
