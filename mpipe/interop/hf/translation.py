"""What mpipe must know of a model to read and write it in the files of `transformers` and peft."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from mpipe.errors import Say
from mpipe.interop.hf.adapters import Site
from mpipe.interop.hf.lora_targets import Adaptable
from mpipe.interop.stores import Entry
from mpipe.model import TensorSpec, WeightSource
from mpipe.utils.hub import Repository


class Export(NamedTuple):
    class_name: str
    loader: str
    """The class of `transformers` whose `from_pretrained` reads it."""
    tensors: Iterable[tuple[str, Tensor]]
    config: Callable[[torch.dtype], dict[str, Any]]
    """Takes the type that the tensors were written in."""
    in_fp32: Collection[str] = ()
    """These tensors are not rounded, since `transformers` keeps them in fp32."""


class Origin(NamedTuple):
    """What an export needs to know beside the weights."""

    name: str
    config: dict[str, Any]
    """That of the published model which it descends from, if any."""
    trained_length: int
    published: Callable[[], Repository | None]


class Translation(Protocol):
    """Modules and keys have their full names in `transformers`."""

    @property
    def mathematics(self) -> object:
        """This is equal for two models that compute the same from the same weights."""

    @property
    def has_other_parts(self) -> bool:
        """It has other towers or experts, in which peft would match a matrix's short name too."""

    def adaptable(self) -> list[Adaptable]:
        """Returns the matrices that can have adapters, from the embedding to the head."""

    def sites(self) -> list[Site]: ...

    def keys(self, spec: TensorSpec) -> list[str]: ...

    def stored(self, spec: TensorSpec, values: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yields a whole tensor as the modules hold it."""

    def read_weights(self, repository: Repository, say: Say) -> WeightSource:
        """Downloads them if need be, and checks them against the config."""

    def with_replaced(self, weights: Any, replaced: Mapping[str, Entry], source: str) -> WeightSource:
        """Takes what a base's `read_weights` gave, and returns this untied model's, with some tensors replaced."""

    def export(self, weights: Callable[[], WeightSource], origin: Origin, say: Say) -> Export: ...
