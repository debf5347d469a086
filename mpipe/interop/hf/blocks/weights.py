"""Reads a model's weights one tensor at a time, renamed and joined by `transformers`' own rules for its type."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpipe.errors import Say, UserError, first_few, first_line
from mpipe.interop.hf.reader import DERIVED
from mpipe.interop.stores import Entry, Store
from mpipe.model import TensorSpec
from mpipe.model.quantization import read_packed
from mpipe.model.transformers.description import TransformersModel
from mpipe.model.transformers.skeleton import quietly


class _Conversion(NamedTuple):
    """Makes one or more of the model's tensors from stored ones, as when experts are stacked."""

    first: str
    """The first tensor that it makes."""
    converter: Any
    """None for a tensor that is stored as it is."""
    sources: list[tuple[str, str | None]]
    """Each stored key, and the converter's pattern that matches it."""


@dataclass(frozen=True)
class ConvertedWeights:
    model: TransformersModel
    store: Store
    replaced: Store = field(default_factory=lambda: Store({}))
    """Tensors that take the place of the files', by the model's names."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ConvertedWeights, (self.model, self.store, self.replaced)

    def with_replaced(self, entries: Mapping[str, Entry]) -> "ConvertedWeights":
        return ConvertedWeights(self.model, self.store, Store(dict(entries)))

    def read(self, spec: TensorSpec, rows: range) -> Tensor:
        if spec.packing:
            return read_packed([self.store.quantized(self.unconverted[self.stored_name(spec.dense)])], spec, rows)
        if (name := self.model.blueprint.path_of(spec)) in self.replaced.entries:
            return self.replaced.read(name, 0, rows)
        return self.named(self.stored_name(spec), rows)

    def named(self, name: str, rows: range | None = None) -> Tensor:
        """Returns rows of a tensor by `transformers`' name for it, or else all of it."""
        conversion, shape = self.available[name]
        if conversion.converter is None and shape:
            return self.store.read(conversion.sources[0][0], 0, rows or range(shape[0]))
        whole = self._convert(conversion, self.store.whole)[name]
        return whole if rows is None else torch.atleast_1d(whole)[rows.start : rows.stop]

    def stored_name(self, spec: TensorSpec) -> str:
        """A tied matrix may be saved under either of its names, or both."""
        name = self.model.blueprint.path_of(spec)
        return next((each for each in (name, *self.aliases(name)) if each in self.available), name)

    def aliases(self, name: str) -> list[str]:
        tensors = self._expected
        return [other for other in tensors if tensors[other] is tensors.get(name) and other != name]

    def has_own_head(self) -> bool:
        """Returns whether the files have a head and an embedding that differ, although the config ties them."""
        table = self.model.blueprint.path_of(self.model.token_table)
        found = [each for each in self._conversions() if each.first in (table, *self.aliases(table))]
        return len(found) > 1 and self.store.differ(found[0].sources[0][0], found[1].sources[0][0])

    def check_shapes(self, model: TransformersModel, source: str) -> None:
        try:
            shapes = {name: shape or (1,) for name, (_, shape) in self.available.items()}
        except (RuntimeError, ValueError, LookupError) as error:
            raise UserError(f"The tensors of {source} do not fit its config: {first_line(error)}.") from None
        for spec in model.tensors.values():
            own = self.replaced.entries.get(name := model.blueprint.path_of(spec))
            if (own.shape if own else shapes.get(self.stored_name(spec))) != spec.shape:
                raise UserError(f"{source} lacks {name} of shape {list(spec.shape)}, as its config implies.")

    def check(self, source: str, say: Say) -> None:
        """Refuses files that lack a tensor, and names those that the model has no place for."""
        self.check_shapes(self.model, source)
        used = {key for conversion, _ in self.available.values() for key, _ in conversion.sources}
        constants = {name for name, _ in self.model.blueprint.skeleton.named_non_persistent_buffers()}
        if unused := [key for key in self.store.entries if key not in used | constants and not DERIVED.search(key)]:
            listed = first_few(unused, 4)
            if self.model.is_text_part:
                say(f"Note: only the text part of {source} is loaded, without {len(unused)} tensors: {listed}.")
            else:
                say(f"Warning: the config.json of {source} has no place for {len(unused)} of its tensors: {listed}.")

    @cached_property
    def _expected(self) -> Mapping[str, Tensor]:
        expected: dict[str, Tensor] = self.model.blueprint.skeleton.state_dict(keep_vars=True)
        return expected

    @cached_property
    def available(self) -> dict[str, tuple[_Conversion, tuple[int, ...]]]:
        """Each of the model's tensors that the files have, with its shape there. Converting meta tensors tells."""

        def stand_in(key: str) -> Tensor:
            return torch.empty(self.store.entries[key].shape, device="meta")

        made = ((each, self._convert(each, stand_in)) for each in self._conversions())
        return {name: (each, tuple(tensor.shape)) for each, tensors in made for name, tensor in tensors.items()}

    @cached_property
    def unconverted(self) -> dict[str, str]:
        """The key of each of the model's tensors that is stored as it is."""
        return {each.first: each.sources[0][0] for each in self._conversions() if each.converter is None}

    def _conversions(self) -> Iterator[_Conversion]:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

        skeleton, expected, found = self.model.blueprint.skeleton, dict(self._expected), dict[str, _Conversion]()
        rules: list[Any] = get_model_conversion_mapping(skeleton)
        converters = [each for each in rules if isinstance(each, WeightConverter)]
        renamings = [each for each in rules if not isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        for key in sorted(self.store.entries, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, expected)
            if name not in expected and key in expected:
                name, pattern = key, None
            if name in expected:
                conversion = found.setdefault(name, _Conversion(name, by_pattern.get(pattern or ""), []))
                conversion.sources.append((key, pattern))
        yield from found.values()

    def _convert(self, conversion: _Conversion, load: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if conversion.converter is None:
            return {conversion.first: load(conversion.sources[0][0])}
        converter, skeleton = deepcopy(conversion.converter), self.model.blueprint.skeleton
        for key, pattern in conversion.sources:
            converter.add_tensor(conversion.first, key, pattern, load(key))
        with quietly():
            made = converter.convert(conversion.first, model=skeleton, config=skeleton.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}
