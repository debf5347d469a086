"""Reads models in the folders of `transformers`: what one computes, and where its weights are."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mpipe.errors import Say, UserError, first_few
from mpipe.interop.hf.configs import mathematics, options_of, read_config
from mpipe.interop.hf.family import Config
from mpipe.interop.hf.peft_config import ADAPTER_CONFIG_FILE
from mpipe.interop.hf.quantization_config import Matrices, check_planned, declared_format, nf4_options, stored_format
from mpipe.interop.naming import ForeignWeights, Naming
from mpipe.interop.nf4_files import gather_nf4
from mpipe.interop.stores import Store
from mpipe.model.decoder.architecture import Architecture
from mpipe.model.quantization import Nf4
from mpipe.utils.hub import CONFIG_FILE, Repository

WEIGHTS_FILE = "model.safetensors"
# Masks and tables that older releases saved, and that follow from the config.
DERIVED = re.compile(r"\.(attn|attention)\.(bias|masked_bias)$|rotary_emb\.inv_freq$|position_ids$")


def read_architecture(repository: Repository) -> Architecture:
    """Returns the architecture, and downloads no weights. Those already here show what is tied and what is in NF4."""
    options, declared = options_of(read_config(repository)), nf4_options(repository.json(CONFIG_FILE) or {})
    architecture = options.architecture()
    if declared:
        architecture = replace(architecture, nf4=declared_format(declared, _matrices(architecture, options)))
    with suppress(UserError):
        if architecture.tied or declared:
            store = _open(replace(repository, downloads=False), options)
            is_tied = architecture.tied and not has_own_head(store, options.naming)
            return replace(architecture, tied=is_tied, nf4=_format(store, architecture, options) if declared else None)
    return architecture


def _matrices(architecture: Architecture, options: Config) -> Matrices:
    return {
        name: [options.prefix + place.key.removesuffix(".weight") for place in options.naming.places(packing.dense)]
        for name, packing in architecture.packable.items()
    }


def _format(store: Store, architecture: Architecture, options: Config) -> Nf4:
    matrices = _matrices(architecture, options)
    return stored_format(matrices, lambda module: store.entries.get(f"{module.removeprefix(options.prefix)}.weight"))


def read_weights(repository: Repository, architecture: Architecture, say: Say) -> ForeignWeights:
    """Returns the weights, downloaded if need be, and checks that they have the shapes that the config gives."""
    refuse_adapter(repository)
    name, options = repository.name, options_of(read_config(repository))
    described, store = options.architecture(), _open(repository, options)
    head, tokens = (options.naming.modules[module] for module in ("head", "embed.tokens"))
    if described.tied and has_own_head(store, options.naming):
        finding = f"{name} has tie_word_embeddings in its {CONFIG_FILE}, but an {head} of its own"
        if architecture.tied:
            raise UserError(f"{finding}, which was not planned for. It is downloaded now: run the command again.")
        say(f"Note: {finding}. As in transformers, that head is used.")
        described = replace(described, tied=False)
    if mathematics(described) != mathematics(architecture):
        raise UserError(
            f"The {CONFIG_FILE} of {name} is not the one that mpipe planned with. "
            "Download the model, and give its folder."
        )
    if architecture.tied and head in store.entries:  # A tied matrix may be saved under either name, or both.
        store.entries.setdefault(tokens, store.entries.pop(head))
    weights = ForeignWeights(options.naming, [store])
    weights.check(architecture, name)
    is_nf4 = nf4_options(repository.json(CONFIG_FILE) or {}) is not None
    check_planned(architecture.nf4, _format(store, architecture, options) if is_nf4 else None, name)
    if unused := [key for key in weights.unused_keys(architecture) if not DERIVED.search(key)]:
        listed = first_few([store.entries[key].key for key in unused], 4)
        say(f"Warning: the {CONFIG_FILE} of {name} has no place for {len(unused)} of its tensors: {listed}.")
    return weights


def refuse_adapter(repository: Repository) -> None:
    if replace(repository, lenient=True).file(ADAPTER_CONFIG_FILE):
        raise UserError(
            f"{repository.name} holds a peft adapter ({ADAPTER_CONFIG_FILE}) where a model alone is expected. "
            "Keep the adapter and its base in separate folders, and name the one that you mean."
        )


def has_own_head(store: Store, naming: Naming) -> bool:
    head, tokens = (naming.modules[module] for module in ("head", "embed.tokens"))
    return head in store.entries and tokens in store.entries and store.differ(head, tokens)


def _open(repository: Repository, options: Config) -> Store:
    store = open_weights(repository, options.transformers_weights)
    store.entries = {key.removeprefix(options.prefix): entry for key, entry in store.entries.items()}
    if options.naming.inputs_first:
        head = options.naming.modules["head"]
        store.entries |= {key: entry.inputs_first() for key, entry in store.entries.items() if key != head}
    return store


def open_weights(repository: Repository, named: str | None) -> Store:
    store = Store.open(weight_files(repository, named))
    gather_nf4(store, repository.name, nf4_options(repository.json(CONFIG_FILE) or {}) is not None)
    return store


def weight_files(repository: Repository, named: str | None) -> list[Path]:
    lenient = replace(repository, lenient=True)
    for whole in [named.removesuffix(".index.json")] if named else (WEIGHTS_FILE, "pytorch_model.bin"):
        if single := lenient.file(whole):
            return [single]
        if (index := lenient.json(f"{whole}.index.json")) is not None:
            if not isinstance(shards := index.get("weight_map"), dict):
                raise UserError(f"The {whole}.index.json of {repository.name} has no weight_map.")
            return [_shard(repository, name) for name in sorted(set(map(str, shards.values())))]
    raise UserError(
        f"{repository.name} has no weights within reach: no {named or f'{WEIGHTS_FILE} or pytorch_model.bin'}, whole "
        "or in shards. Give a folder that has them, or check the connection."
    )


def _shard(repository: Repository, name: str) -> Path:
    path = repository.file(name) if name == Path(name).name else None
    if path is None:
        raise UserError(f"The index of {repository.name} names {name}, which is not a file in it.")
    return path
