"""A model that runs on `transformers`' own blocks, in the files of `transformers` and peft."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mpipe.errors import Say, UserError, first_few
from mpipe.interop.hf.adapters import Site
from mpipe.interop.hf.blocks.reader import read_blocks, read_weights
from mpipe.interop.hf.blocks.weights import ConvertedWeights
from mpipe.interop.hf.lora_targets import Adaptable
from mpipe.interop.hf.translation import Export, Origin
from mpipe.interop.stores import Entry
from mpipe.model import TensorSpec, WeightSource
from mpipe.model.transformers.description import TransformersModel
from mpipe.model.transformers.layers import is_inputs_first
from mpipe.model.transformers.lora import adaptable_modules
from mpipe.model.transformers.skeleton import auto_class, quietly
from mpipe.utils.hub import Repository

Loaders = dict[str, Callable[[], Tensor]]


@dataclass(frozen=True)
class BlocksTranslation:
    model: TransformersModel

    @property
    def mathematics(self) -> object:
        return self.model.transformers_config, self.model.vocab_size, self.model.tied

    @property
    def has_other_parts(self) -> bool:
        blueprint = self.model.blueprint
        return blueprint.wiring.routes or bool(blueprint.towers)

    def adaptable(self) -> list[Adaptable]:
        modules = adaptable_modules(self.model.blueprint)
        return [Adaptable(each.target, each.path, each.unit.startswith("block")) for each in modules]

    def sites(self) -> list[Site]:
        if (lora := self.model.lora) is None:
            return []
        found = []
        for each in self.model.adapted:
            (rows, columns), transposed = each.factors(lora.rank), is_inputs_first(each.module)
            found.append(Site(each.path, *((rows, columns) if transposed else (columns, rows)), lora.scale, transposed))
        return found

    def keys(self, spec: TensorSpec) -> list[str]:
        return [self.model.blueprint.path_of(spec)]

    def stored(self, spec: TensorSpec, values: Tensor) -> Iterator[tuple[str, Tensor]]:
        blueprint = self.model.blueprint
        yield (key := blueprint.path_of(spec)), values.reshape(blueprint.tensors[key].shape)

    def read_weights(self, repository: Repository, say: Say) -> WeightSource:
        return read_weights(repository, self.model, say)

    def with_replaced(self, weights: ConvertedWeights, replaced: Mapping[str, Entry], source: str) -> WeightSource:
        changed = weights.with_replaced(replaced)
        changed.check_shapes(self.model, source)
        return changed

    def export(self, weights: Callable[[], WeightSource], origin: Origin, say: Say) -> Export:
        source, blueprint = weights(), self.model.blueprint

        def load(spec: TensorSpec) -> Tensor:
            return next(self.stored(spec, source.read(spec, range(spec.shape[0]))))[1]

        loaders: Loaders = {self.keys(spec)[0]: partial(load, spec) for spec in self.model.tensors.values()}
        loaders |= self._towers([key for key in blueprint.tensors if key not in loaders], origin, say)
        if self.model.is_text_part:
            say(f"Note: the export is the text part of {origin.name} alone, without its other towers.")
        loader, config = auto_class(self.model.model_type).__name__, partial(self._config, origin.config)
        exact = {key: each.clone for key, each in blueprint.tensors.items() if blueprint.stays_fp32(key)}
        in_fp32 = {key for key, _ in self._as_saved(exact)}
        return Export(type(blueprint.skeleton).__name__, loader, self._as_saved(loaders), config, in_fp32)

    def _towers(self, keys: list[str], origin: Origin, say: Say) -> Loaders:
        """Returns the tensors that text does not pass through, which no run holds, from the published model."""
        if not keys:
            return {}
        try:
            if (repository := origin.published()) is None:
                raise UserError("The run does not record it.")
            base = read_weights(repository, published := read_blocks(repository), lambda _: None)
            if published.transformers_config != self.model.transformers_config:
                raise UserError(f"{repository.name} is another model.")
        except UserError as error:
            raise UserError(
                f"The export copies {first_few(keys, 2)} from the model that {origin.name} started from. {error} "
                "Say where it is with finetune_from_model=."
            ) from None
        if missing := [key for key in keys if key not in base.available]:
            say(f"Note: {repository.name} lacks {first_few(missing, 2)}, so the export does too.")
        return {key: partial(base.named, key) for key in keys if key in base.available}

    def _as_saved(self, loaders: Mapping[str, Callable[[], Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors in the layout of published files, converting one layer at a time."""
        from transformers.core_model_loading import revert_weight_conversion

        layers = defaultdict(list)
        for key in loaders:
            layers[re.split(r"(?<=\.\d)\.|(?<=\.\d\d)\.|(?<=\.\d\d\d)\.", key)[0]].append(key)
        for keys in layers.values():
            with quietly():
                saved = revert_weight_conversion(self.model.blueprint.skeleton, {key: loaders[key]() for key in keys})
            for key in list(saved):  # Parts of one tensor share its memory, which safetensors refuses.
                yield key, saved.pop(key).clone(memory_format=torch.contiguous_format)

    def _config(self, original: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
        """Keeps the original's spelling, which older releases and servers read, unless something has changed."""
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        model, skeleton = self.model, self.model.blueprint.skeleton
        document = original if original and model.resized == model.published else model.resized
        if self.model.is_text_part and skeleton.config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            document = model.resized["text_config"]
        name = str(dtype).removeprefix("torch.")
        # The code and the weights that those two name do not come along.
        kept = {key: value for key, value in document.items() if key not in ("auto_map", "transformers_weights")}
        return kept | {"architectures": [type(skeleton).__name__], "dtype": name, "torch_dtype": name}
