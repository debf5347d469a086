"""Says which module of `transformers` each of the built-in decoder's adapters belongs to, and applies peft's."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from mpipe.errors import UserError
from mpipe.interop.hf.adapters import Site, WithUpdates
from mpipe.interop.hf.family import Config
from mpipe.interop.hf.gpt2 import Gpt2Config
from mpipe.interop.hf.gpt_neo import GptNeoConfig
from mpipe.interop.hf.llama import LlamaConfig
from mpipe.interop.hf.lora_targets import Adaptable
from mpipe.interop.hf.peft_config import MERGE_ADVICE
from mpipe.interop.hf.peft_files import PeftAdapter
from mpipe.interop.hf.reader import has_own_head
from mpipe.interop.naming import ForeignWeights
from mpipe.interop.stores import Entry, Store
from mpipe.model import TensorSpec, WeightSource
from mpipe.model.decoder.architecture import Architecture
from mpipe.model.decoder.lora import Merged, WithFreshAdapters
from mpipe.model.decoder.options import Lora
from mpipe.model.decoder.units import TOKEN_TABLE

_HEAD = "head.weight"
_ROWS_ARE_INPUTS = ("embed", "out", "down")


@dataclass(frozen=True)
class Untied:
    """Gives a tied model a head of its own, which is a copy of its embedding."""

    source: WeightSource

    def read(self, spec: TensorSpec, rows: range) -> Tensor:
        return self.source.read(replace(spec, name=TOKEN_TABLE) if spec.name == _HEAD else spec, rows)


def family_of(architecture: Architecture) -> type[Config]:
    """Returns a family with the model's names for its matrices. Those with rotary positions all have Llama's."""
    return LlamaConfig if architecture.rotary else Gpt2Config if architecture.scale_scores else GptNeoConfig


def adaptable(architecture: Architecture) -> list[Adaptable]:
    return [matrix for _, matrix, _ in _matrices(architecture)]


def sites(architecture: Architecture) -> list[Site]:
    found, tensors = [], architecture.tensors
    for unit, (target, module, _), place in _matrices(architecture):
        rows, columns = (tensors.get(f"{unit}.lora_{target}_{side}") for side in ("rows", "columns"))
        if architecture.lora and rows and columns:
            a, b = (rows, columns) if target in _ROWS_ARE_INPUTS else (columns, rows)
            found.append(Site(module, a, b, architecture.lora.scale, target in _ROWS_ARE_INPUTS, place))
    return found


def _matrices(architecture: Architecture) -> Iterator[tuple[str, Adaptable, tuple[int, int]]]:
    """Yields each matrix with its unit, and its place among those that share its module."""
    family = family_of(architecture)

    def module(key: str) -> str:
        return family.prefix + key.removesuffix(".weight")

    yield "embed", Adaptable("embed", module(family.naming.modules[TOKEN_TABLE]), False), (0, 1)
    for spec in architecture.plain.tensors.values():
        names = {matrix.rows: matrix.name for matrix in spec.matrices}
        for key, _, stacked in family.naming.places(spec) if spec.role in ("in_weight", "out_weight") else ():
            for index, rows in enumerate(stacked):
                yield spec.name.rpartition(".")[0], Adaptable(names[rows], module(key)), (index, len(stacked))
    yield "head", Adaptable("head", family.naming.modules["head"].removesuffix(".weight"), False), (0, 1)


def adapted_architecture(adapter: PeftAdapter, base: Architecture) -> Architecture:
    """Returns the base with the adapter's own embedding and head, and with factors that can hold its updates."""
    tokens, head = _vocabulary_entries(adapter, base)
    naming = family_of(base).naming
    both = {naming.modules[name]: entry for name, entry in ((TOKEN_TABLE, tokens), ("head", head)) if entry}
    rows = max((entry.shape[0] for entry in both.values() if entry.shape), default=base.vocab_size)
    is_tied = base.tied and len(both) != 1 and not has_own_head(Store(both), naming)
    targets = {each.target for each in adaptable(base) if each.module in adapter.modules}
    rank = max(map(adapter.config.rank, adapter.modules), default=0)
    lora = Lora(rank, rank, tuple(sorted(targets))) if targets else None
    adapted = replace(base, vocab_size=rows, tied=is_tied, lora=lora)
    sizes = {site.module: (site.sizes[1], site.sizes[2] * site.place[1]) for site in sites(adapted)}
    for module in adapter.modules:
        if module not in sizes:
            raise UserError(f"{adapter.name} adapts {module}, where mpipe has no adapter. {MERGE_ADVICE}")
        if sizes[module] != adapter.sizes(module):
            raise UserError(f"{adapter.name} was made for another model than {adapter.base.name}: {module} differs.")
    return adapted


def with_replaced(adapter: PeftAdapter, base: Architecture, weights: ForeignWeights) -> WeightSource:
    """Returns the base's weights, with an untied head, and with the tensors that the adapter holds whole."""
    prefix, modules = family_of(base).prefix, weights.naming.modules
    entries = dict(weights.shards[0].entries)
    entries.setdefault(modules["head"], entries[modules[TOKEN_TABLE]])
    for key, entry in adapter.replaced.items():
        if key.removeprefix(prefix) not in entries:
            raise UserError(f"{adapter.name} holds {key}, which {adapter.base.name} has no place for. {MERGE_ADVICE}")
        entries[key.removeprefix(prefix)] = entry
    vocabulary = zip((modules[TOKEN_TABLE], modules["head"]), _vocabulary_entries(adapter, base))
    changed = ForeignWeights(weights.naming, [Store(entries | {key: entry for key, entry in vocabulary if entry})])
    changed.check(replace(adapted_architecture(adapter, base).plain, tied=False), adapter.name)
    return changed


def merged_with(adapter: PeftAdapter, adapted: Architecture, weights: WeightSource) -> WeightSource:
    """Takes the weights that `with_replaced` gives."""
    factors = WithUpdates(WithFreshAdapters(weights, seed=0), adapter, sites(adapted))
    return Merged(factors, adapted.lora, adapted.tensors)


def _vocabulary_entries(adapter: PeftAdapter, base: Architecture) -> tuple[Entry | None, Entry | None]:
    """Returns the adapter's own embedding and head. What peft loads into a tied matrix changes both."""
    family, config = family_of(base), adapter.config
    keys = family.prefix + family.naming.modules[TOKEN_TABLE], family.naming.modules["head"]
    held = {key: adapter.replaced[key] for key in keys if key in adapter.replaced}
    is_copy = {key: config.copies(key.removesuffix(".weight")) and not config.ensure_weight_tying for key in keys}
    shared = next((held[key] for key in reversed(held) if base.tied and not is_copy[key]), None)
    tokens, head = (held.get(key) if is_copy[key] or not base.tied else shared for key in keys)
    return tokens, head
