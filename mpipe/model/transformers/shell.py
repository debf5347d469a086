"""Runs the code that surrounds a model's blocks, without the blocks.

That code makes the embeddings, each block's other arguments and the logits. Replaying it takes the place of a table
for each family, so whatever a model does there, such as scaling or soft-capping, is done here too.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from mpipe.model.transformers.wiring import Arguments, Wiring, hidden_states, with_hidden_states

Inputs = dict[str, Tensor]
"""The model's `input_ids`, and perhaps `position_ids`."""


class _Reached(BaseException):
    """Ends a replay. It is no `Exception`, so that the model's own handlers let it pass."""

    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments


def _stop(*args: Any, **kwargs: Any) -> NoReturn:
    raise _Reached((args, kwargs))


@dataclass
class _Replay:
    """What the stand-ins do in the current replay. They know this and not their shell, which would make a cycle."""

    results: int
    target: int | None = None
    """The block at which it ends."""
    hidden: Tensor | None = None
    """What each block returns. None: its input."""


class _StandIn(nn.Module):
    """Has a block's attributes, which some models read to choose its arguments, but none of its weights."""

    def __init__(self, block: nn.Module, index: int, replay: _Replay) -> None:
        super().__init__()
        self.__dict__.update(_block=block, _place=index, _replay=replay)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_block"], name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        replay = self._replay
        if self._place == replay.target:
            raise _Reached((args, kwargs))
        hidden = hidden_states((args, kwargs)) if replay.hidden is None else replay.hidden
        return (hidden, *[None] * (replay.results - 1)) if replay.results else hidden


def copy_module(module: nn.Module, config: Any, replacements: Mapping[int, object]) -> Any:
    """Copies a part of a skeleton. `replacements` maps the ids of its tensors or modules to the copy's."""
    configs = [config, *(getattr(config, key) for key in config.sub_configs)]
    return copy.deepcopy(module, {id(each): each for each in configs} | dict(replacements))


class Shell:
    def __init__(self, skeleton: nn.Module, wiring: Wiring, replacements: Mapping[int, object]) -> None:
        """Takes by their ids a tensor for each of the skeleton's outside the blocks, and the unused towers."""
        self._replay, blocks = _Replay(wiring.results), skeleton.get_submodule(wiring.blocks).children()
        stand_ins = {id(block): _StandIn(block, index, self._replay) for index, block in enumerate(blocks)}
        self.model = copy_module(skeleton, skeleton.config, {**stand_ins, **replacements})
        self.head = self.model.get_submodule(wiring.head)
        towers = {each for each in replacements.values() if isinstance(each, nn.Module)}
        self._own_modules = [module for _, module in self.model.named_modules(memo=towers)]

    def train(self, training: bool) -> None:
        for module in self._own_modules:
            module.training = training

    def embed(self, inputs: Inputs) -> Tensor:
        """Returns the input of the first block."""
        return hidden_states(self._until(inputs, 0))

    def block_arguments(self, index: int, inputs: Inputs) -> Arguments:
        """Returns what the model would give a block, with None for the hidden states."""
        with torch.no_grad():
            return with_hidden_states(self._until(inputs, index), None)

    def head_input(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        """Returns what the model makes of the last block's output, for its head to multiply."""
        self.head.forward, self._replay.hidden = _stop, hidden
        try:
            return hidden_states(self._until(inputs, None))
        finally:
            self._replay.hidden = None

    def finish_logits(self, product: Tensor) -> Tensor:
        """Returns the logits that the model makes of the head's product, both as [tokens, vocabulary]."""
        self.head.forward, self._replay.target = (lambda _: product[None]), None
        try:
            ids = torch.zeros(1, 1, dtype=torch.int64, device=product.device)
            return self.model(input_ids=ids, use_cache=False, return_dict=True).logits[0]
        finally:
            self.head.forward = _stop

    def _until(self, inputs: Inputs, target: int | None) -> Arguments:
        self._replay.target = target
        try:
            self.model(**inputs, use_cache=False, return_dict=True)
        except _Reached as reached:
            return reached.arguments
        raise RuntimeError("The model has skipped a block or its head.")


def unused_towers(skeleton: nn.Module, wiring: Wiring) -> dict[int, nn.Module]:
    """Returns the towers that text does not pass through. They stay on the meta device, so using one is an error."""
    needed = [*wiring.before, *wiring.after, f"{wiring.blocks}.", f"{wiring.head}."]
    used = {id(tensor) for name, tensor in skeleton.state_dict(keep_vars=True).items() if name in needed}
    return {
        id(module): module
        for path, module in skeleton.named_modules()
        if path and not path.startswith(wiring.blocks) and not any(name.startswith(f"{path}.") for name in needed)
        if (own := set(map(id, module.parameters()))) and not own & used
    }
