"""Applies a peft adapter to any model."""

from dataclasses import replace
from typing import NamedTuple

from mpipe.errors import Say, UserError
from mpipe.interop.hf.adapters import WithUpdates
from mpipe.interop.hf.models import read_model, translation_of
from mpipe.interop.hf.peft_config import MERGE_ADVICE
from mpipe.interop.hf.peft_files import PeftAdapter
from mpipe.interop.stores import Entry, Store
from mpipe.model import WeightSource
from mpipe.model.causal import CausalModel
from mpipe.model.decoder.options import Lora
from mpipe.model.quantization import Nf4


class PeftModel(NamedTuple):
    adapter: PeftAdapter
    base: CausalModel
    adapted: CausalModel
    """The base with the adapter's own embedding and head, and with factors that can hold its updates."""

    @staticmethod
    def of(adapter: PeftAdapter) -> "PeftModel":
        base = read_model(adapter.base)
        own = _vocabulary_entries(adapter, base)
        rows = max((entry.shape[0] for entry in own.values() if entry.shape), default=base.vocab_size)
        is_tied = base.tied and len(own) != 1 and not (own and Store(own).differ(*own))
        targets = {each.target for each in translation_of(base).adaptable() if each.module in adapter.modules}
        rank = max(map(adapter.config.rank, adapter.modules), default=0)
        lora = Lora(rank, rank, tuple(sorted(targets))) if targets else None
        adapted = replace(base, vocab_size=rows, tied=is_tied, lora=lora, nf4=_without_replaced(adapter, base))
        sizes = {
            site.module: (site.sizes[1], site.sizes[2] * site.place[1]) for site in translation_of(adapted).sites()
        }
        for module in adapter.modules:
            if module not in sizes:
                raise UserError(f"{adapter.name} adapts {module}, where mpipe has no adapter. {MERGE_ADVICE}")
            if sizes[module] != adapter.sizes(module):
                raise UserError(
                    f"{adapter.name} was made for another model than {adapter.base.name}: {module} differs."
                )
        return PeftModel(adapter, base, adapted)

    def unadapted_weights(self, say: Say) -> WeightSource:
        """Returns the base's weights, with an untied head, and with the tensors that the adapter holds whole."""
        adapter, untied = self.adapter, replace(self.adapted.plain, tied=False)
        translation, weights = translation_of(untied), translation_of(self.base).read_weights(adapter.base, say)
        known = {key for spec in untied.tensors.values() for key in translation.keys(spec)}
        if unknown := [key for key in adapter.replaced if key not in known]:
            raise UserError(f"{adapter.name} holds {unknown[0]}, which mpipe has no place for. {MERGE_ADVICE}")
        replaced = {**adapter.replaced, **_vocabulary_entries(adapter, self.base)}
        return translation.with_replaced(weights, replaced, adapter.name)

    def merged_weights(self, unadapted: WeightSource) -> WeightSource:
        fresh = self.adapted.with_fresh_adapters(unadapted, seed=0)
        return self.adapted.merge(WithUpdates(fresh, self.adapter, translation_of(self.adapted).sites()))


def _without_replaced(adapter: PeftAdapter, base: CausalModel) -> Nf4 | None:
    """Returns the base's format, in which the matrices that the adapter holds whole are not quantised."""
    keys = translation_of(base).keys
    own = [name for name, packing in base.packings.items() if adapter.replaced.keys() & set(keys(packing.dense))]
    return base.nf4 and replace(base.nf4, trained=tuple(own))


def _vocabulary_entries(adapter: PeftAdapter, base: CausalModel) -> dict[str, Entry]:
    """Returns the adapter's own embedding and head, if any. What peft loads into a tied matrix changes both."""
    embedding, *_, head = translation_of(base).adaptable()
    config, keys = adapter.config, (f"{embedding.module}.weight", f"{head.module}.weight")
    held = {key: adapter.replaced[key] for key in keys if key in adapter.replaced}
    is_copy = {key: config.copies(key.removesuffix(".weight")) and not config.ensure_weight_tying for key in keys}
    shared = next((held[key] for key in reversed(held) if base.tied and not is_copy[key]), None)
    return {key: entry for key in keys if (entry := held.get(key) if is_copy[key] or not base.tied else shared)}
