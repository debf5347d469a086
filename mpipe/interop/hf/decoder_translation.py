"""The built-in decoder in the files of `transformers` and peft."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mpipe.errors import Say, UserError
from mpipe.interop.hf import reader
from mpipe.interop.hf.adapters import Site
from mpipe.interop.hf.configs import FAMILIES, config_for, mathematics, to_document
from mpipe.interop.hf.family import Config
from mpipe.interop.hf.folding import Folded, folded_architecture
from mpipe.interop.hf.gpt2 import Gpt2Config
from mpipe.interop.hf.gpt_neo import GptNeoConfig
from mpipe.interop.hf.llama import Qwen3Config
from mpipe.interop.hf.lora_targets import Adaptable
from mpipe.interop.hf.translation import Export, Origin
from mpipe.interop.naming import ForeignWeights
from mpipe.interop.stores import Entry, Store
from mpipe.model import TensorSpec, WeightSource
from mpipe.model.decoder.architecture import Architecture
from mpipe.model.decoder.lora import TOKEN_TABLE
from mpipe.utils.hub import Repository

_ROWS_ARE_INPUTS = ("embed", "out", "down")
_FEWEST_POSITIONS = 1024


@dataclass(frozen=True)
class DecoderTranslation:
    model: Architecture
    has_other_parts = False

    @property
    def mathematics(self) -> Architecture:
        return mathematics(self.model.plain)

    @property
    def _family(self) -> type[Config]:
        """A family with the model's names for its tensors. Those with rotary positions all have some of Qwen3's."""
        return Qwen3Config if self.model.rotary else Gpt2Config if self.model.scale_scores else GptNeoConfig

    def adaptable(self) -> list[Adaptable]:
        return [matrix for _, matrix, _ in self._matrices()]

    def sites(self) -> list[Site]:
        found, tensors, lora = [], self.model.tensors, self.model.lora
        for unit, (target, module, _), place in self._matrices():
            rows, columns = (tensors.get(f"{unit}.lora_{target}_{side}") for side in ("rows", "columns"))
            if lora and rows and columns:
                a, b = (rows, columns) if target in _ROWS_ARE_INPUTS else (columns, rows)
                found.append(Site(module, a, b, lora.scale, target in _ROWS_ARE_INPUTS, place))
        return found

    def _matrices(self) -> Iterator[tuple[str, Adaptable, tuple[int, int]]]:
        """Yields each matrix with its unit, and its place among those that share its module."""
        family = self._family

        def module(key: str) -> str:
            return family.prefix + key.removesuffix(".weight")

        yield "embed", Adaptable("embed", module(family.naming.modules[TOKEN_TABLE]), False), (0, 1)
        for spec in self.model.plain.tensors.values():
            names = {matrix.rows: matrix.name for matrix in spec.matrices}
            for key, _, stacked in family.naming.places(spec) if spec.role in ("in_weight", "out_weight") else ():
                for index, rows in enumerate(stacked):
                    yield spec.name.rpartition(".")[0], Adaptable(names[rows], module(key)), (index, len(stacked))
        yield "head", Adaptable("head", family.naming.modules["head"].removesuffix(".weight"), False), (0, 1)

    def keys(self, spec: TensorSpec) -> list[str]:
        return [self._prefix(spec) + place.key for place in self._family.naming.places(spec)]

    def stored(self, spec: TensorSpec, values: Tensor) -> Iterator[tuple[str, Tensor]]:
        return ((self._prefix(spec) + key, tensor) for key, tensor in self._family.naming.stored(spec, values))

    def _prefix(self, spec: TensorSpec) -> str:
        return "" if spec.name == "head.weight" else self._family.prefix

    def read_weights(self, repository: Repository, say: Say) -> WeightSource:
        return reader.read_weights(repository, self.model.plain, say)

    def with_replaced(self, weights: ForeignWeights, replaced: Mapping[str, Entry], source: str) -> WeightSource:
        modules, entries = weights.naming.modules, dict(weights.shards[0].entries)
        entries.setdefault(modules["head"], entries[modules[TOKEN_TABLE]])
        entries |= {key.removeprefix(self._family.prefix): entry for key, entry in replaced.items()}
        changed = ForeignWeights(weights.naming, [Store(entries)])
        changed.check(self.model, source)
        return changed

    def export(self, weights: Callable[[], WeightSource], origin: Origin, say: Say) -> Export:
        exported = _as_exported(self.model, origin.trained_length)
        if (config := config_for(exported, origin.config)) is None:
            raise UserError(
                f"{origin.name} cannot be exported: {_obstacle(self.model)}. "
                "mpipe eval and mpipe generate take it as it is."
            )
        folded, translation = Folded(weights(), self.model), DecoderTranslation(exported)
        stored = (
            translation.stored(spec, folded.read(spec, range(spec.shape[0]))) for spec in exported.tensors.values()
        )

        def document(dtype: torch.dtype) -> dict[str, Any]:
            config.dtype = dtype
            return to_document(config)

        tensors = (each for pairs in stored for each in pairs)
        return Export(FAMILIES[config.model_type].class_name, "AutoModelForCausalLM", tensors, document)


def _as_exported(original: Architecture, length: int) -> Architecture:
    """Returns the architecture to export. Servers cut input at its length, so that must cover training's."""
    architecture = folded_architecture(original, max(length, _FEWEST_POSITIONS))
    if architecture.rotary and length > architecture.rotary.longest:
        return replace(architecture, rotary=replace(architecture.rotary, context=length))
    return architecture


def _obstacle(architecture: Architecture) -> str:
    if not architecture.pre_norm:
        return "it is post-norm (decoder_normalize_before=false), and GPT-2 is pre-norm"
    if not architecture.final_norm:
        return "it has no final norm (no_decoder_final_norm=true), and GPT-2 has one"
    return f"none of {', '.join(FAMILIES)} has its mix of positions, norms, biases and activation"
