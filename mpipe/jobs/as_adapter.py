"""Expresses a tuned model as a peft adapter for a published one, or says why that cannot be done."""

from dataclasses import replace

from torch import Tensor

from mpipe.checkpoint.directory import find_checkpoint
from mpipe.checkpoint.manifest import read_manifest
from mpipe.errors import Say, UserError
from mpipe.interop.hf.models import computes_the_same, read_model, translation_of
from mpipe.interop.hf.peft_files import AdapterContent, PeftAdapter
from mpipe.jobs.base_model import open_base
from mpipe.jobs.pretrained import Pretrained, open_pretrained, pretrained_architecture, started_from
from mpipe.model import TensorSpec
from mpipe.model.causal import CausalModel
from mpipe.model.quantization import packed_tensors
from mpipe.utils.hub import Repository

_ADVICE = "Export it whole, without adapter=true, or name the model that it started from with finetune_from_model=."


def as_adapter(name: str, moved_base: str | None, say: Say) -> tuple[AdapterContent, Repository]:
    """Returns the adapter, and a base that is checked to have the very weights that it was trained on."""
    architecture = pretrained_architecture(name)
    tuned = open_pretrained(name, architecture, say, moved_base)
    if tuned.updates is None:
        raise UserError(f"{name} has no LoRA adapters. Export it whole, without adapter=true.")
    base = _base_of(name, tuned, moved_base)
    published = read_model(base)
    if not computes_the_same(replace(architecture, tied=published.tied, vocab_size=published.vocab_size), published):
        raise UserError(f"{base.name} is another model than the one that {name} adapts. {_ADVICE}")
    updates = {module: tuned.updates.read(module) for module in tuned.updates.modules}
    replaced = _replaced(name, replace(architecture, tied=False), tuned, base, published.tied)
    translation = translation_of(architecture)
    embedding, *_, head = modules = [each.module for each in translation.adaptable()]
    is_shared = published.tied and {embedding, head} <= updates.keys() and f"{head}.weight" in replaced
    if is_shared and not replaced[f"{head}.weight"].equal(replaced[f"{embedding}.weight"]):
        raise UserError(f"{name} has a head of its own, which peft would tie to the embedding. {_ADVICE}")
    if architecture.vocab_size != published.vocab_size:
        say(f"Note: call resize_token_embeddings({architecture.vocab_size}) on the base before loading the adapter.")
    if architecture.nf4 and not published.nf4:
        options = 'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True'
        if skipped := architecture.unpackable_layers:
            options += f", llm_int8_skip_modules={[*skipped, head]}"
        say(
            "Note: it was trained on the base in NF4. For the same results, load that with quantize=nf4, or with "
            f"BitsAndBytesConfig({options})."
        )
    content = AdapterContent(updates, replaced, [embedding], modules, _dropout(name), translation.has_other_parts)
    return content, base.pinned()


def _base_of(name: str, tuned: Pretrained, moved_base: str | None) -> Repository:
    if tuned.reference:
        return Repository(tuned.reference.name, revision=tuned.reference.revision)
    checkpoint = find_checkpoint(name)
    origin = moved_base or (started_from(checkpoint) if checkpoint else name)
    if origin is None or find_checkpoint(origin) or origin.endswith(".pt"):
        raise UserError(f"{name} did not start from a model that transformers loads, so peft has no base. {_ADVICE}")
    try:
        base = adapter.base if (adapter := PeftAdapter.find(origin)) else Repository(origin)
        read_model(base)
    except UserError as error:
        raise UserError(f"The base of {name} is out of reach. {error} {_ADVICE}") from None
    return base


def _replaced(name: str, untied: CausalModel, tuned: Pretrained, base: Repository, is_tied: bool) -> dict[str, Tensor]:
    """Returns the frozen tensors that differ from the base's. peft can hold all but those of the linear layers."""
    published, translation = open_base(base), translation_of(untied)
    linear = {each.module for each in translation.adaptable() if each.in_block}

    def differs(spec: TensorSpec) -> bool:
        if spec.name in untied.packings:
            return any(map(differs, packed_tensors(untied.packings[spec.name])))
        if tuned.reference and spec.name in tuned.reference.checksums:
            return False
        own = tuned.unadapted.read(spec, rows := range(spec.shape[0]))
        # A run in 16 bits has stored them rounded.
        return not (published.has(spec) and published.weights.read(spec, rows).to(own.dtype).equal(own))

    changed = {}
    for spec in filter(differs, untied.tensors.values()):
        module, _, part = translation.keys(spec)[0].rpartition(".")
        if module in linear or part not in ("weight", "bias"):
            raise UserError(
                f"The frozen {spec.name} of {name} is not that of {base.name}, as when an earlier adapter was merged "
                f"in, so an adapter for that base would be wrong. {_ADVICE}"
            )
        changed[spec.name] = spec

    # peft loads a module with all its tensors, and a tied matrix for both its uses.
    def group(spec: TensorSpec) -> str:
        return "tied" if spec.is_vocabulary and is_tied else translation.keys(spec)[0].rpartition(".")[0]

    groups = set(map(group, changed.values()))
    return {
        key: tensor
        for spec in untied.tensors.values()
        if group(spec) in groups
        for key, tensor in translation.stored(spec, tuned.unadapted.read(spec, range(spec.shape[0])))
    }


def _dropout(name: str) -> float:
    if checkpoint := find_checkpoint(name):
        return float(read_manifest(checkpoint).setting("model", "lora_dropout") or 0)
    return adapter.config.lora_dropout if (adapter := PeftAdapter.find(name)) else 0.0
