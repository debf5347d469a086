"""Reads and writes peft's adapter folders. Modules have their full names in `transformers`, whatever the model."""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from safetensors.torch import save_file
from torch import Tensor

from mpipe.errors import UserError
from mpipe.interop.hf.peft_config import (
    ADAPTER_CONFIG_FILE,
    MERGE_ADVICE,
    AdapterConfig,
    is_named,
    read_adapter_config,
)
from mpipe.interop.stores import Entry, Store
from mpipe.utils.hub import CONFIG_FILE, Repository

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_MODEL_FILES = [name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")]
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_WHOLE = re.compile(r"(.+?)(?:\.base_layer)?\.(weight|bias)")


class LowRank(NamedTuple):
    """Adds `scale * x @ a.T @ b.T` to a module's output. An embedding's input is a token's one-hot vector."""

    a: Tensor
    """[rank, inputs]"""
    b: Tensor
    """[outputs, rank]"""
    scale: float


class Updates(Protocol):
    """Holds the low-rank updates of a model's modules, and reads each only when it is asked for."""

    @property
    def modules(self) -> Collection[str]: ...

    def read(self, module: str) -> LowRank: ...


@dataclass(frozen=True)
class PeftAdapter:
    name: str
    config: AdapterConfig
    store: Store
    modules: Mapping[str, tuple[str, str]]
    """The keys of each adapted module's two factors."""
    replaced: Mapping[str, Entry]
    """The tensors that take the place of the base's, by their keys there."""

    @staticmethod
    def find(name: str) -> "PeftAdapter | None":
        """Returns the adapter in a folder or on the hub. The hub is not asked about a model that has a config."""
        lenient = Repository(name, lenient=True)
        if lenient.file(CONFIG_FILE) and not replace(lenient, downloads=False).file(ADAPTER_CONFIG_FILE):
            return None
        if any(map(replace(lenient, downloads=False).file, _MODEL_FILES)):
            return None  # Its weights may have the adapter merged in already, so the model's reader refuses it.
        return _read(lenient) if lenient.file(ADAPTER_CONFIG_FILE) else None

    @property
    def base(self) -> Repository:
        """A relative path is tried from here, as peft does, and then from the folders around the adapter."""
        named = self.config.base_model_name_or_path
        advice = f"Set base_model_name_or_path in its {ADAPTER_CONFIG_FILE} to the base's name or folder."
        if not named:
            raise UserError(f"The adapter {self.name} names no base model. {advice}")
        own = Repository(self.name)
        around = Path(self.name).expanduser().resolve().parents if own.is_local else ()
        folders = [Path(named).expanduser(), *(folder / named for folder in around)]
        found = next((str(folder) for folder in folders if (folder / CONFIG_FILE).is_file()), named)
        base = Repository(found, revision=self.config.revision)
        try:
            base.file(CONFIG_FILE)
        except UserError as error:
            raise UserError(f"The base of the adapter {self.name} is out of reach. {error} {advice}") from None
        return base

    def read(self, module: str) -> LowRank:
        a, b = (self.store.read(key, 0, range(self.store.entries[key].shape[0])) for key in self.modules[module])
        return LowRank(a, b, self.config.scale(module))

    def sizes(self, module: str) -> tuple[int, int]:
        """Returns the numbers of the module's inputs and outputs."""
        a, b = (self.store.entries[key].shape for key in self.modules[module])
        return a[1], b[0]


def _read(repository: Repository) -> PeftAdapter:
    name, config = repository.name, read_adapter_config(repository)
    if (path := next(filter(None, map(repository.file, ADAPTER_FILES)), None)) is None:
        raise UserError(f"The adapter {name} has no weights within reach: no {' or '.join(ADAPTER_FILES)}.")
    store, factors, replaced = Store.open([path]), dict[str, dict[str, str]](), {}
    for key, entry in store.entries.items():
        if factor := _FACTOR.fullmatch(short := key.removeprefix(_PREFIX)):
            factors.setdefault(factor[1], {})[factor[2] or factor[3]] = key
        elif (whole := _WHOLE.fullmatch(short)) and ".lora_" not in short:
            # Beside a copy that it has trained, peft may also save the module that it was copied from.
            if not whole[1].endswith(".original_module"):
                replaced[f"{whole[1].removesuffix('.modules_to_save')}.{whole[2]}"] = entry
        else:
            raise UserError(f"The adapter {name} holds {short}, which is no part of plain LoRA. {MERGE_ADVICE}")
    for module, keys in factors.items():
        a, b = (store.entries[keys[side]].shape if side in keys else () for side in "AB")
        if not (len(a) == len(b) == 2 and a[0] == b[1] == config.rank(module)):
            raise UserError(
                f"The adapter {name} lacks two factors of rank {config.rank(module)} for {module}, as its "
                f"{ADAPTER_CONFIG_FILE} implies. Fetch both files again."
            )
        if not (config.targets(module) or (config.ensure_weight_tying and module == "lm_head")):
            raise UserError(
                f"The adapter {name} has weights for {module}, which its {ADAPTER_CONFIG_FILE} does not target, so "
                "peft would ignore them. Add it to target_modules, or remove them."
            )
    if not (factors or replaced):
        raise UserError(f"{path} holds no tensors. Save the adapter again.")
    return PeftAdapter(name, config, store, {module: (own["A"], own["B"]) for module, own in factors.items()}, replaced)


class AdapterContent(NamedTuple):
    updates: Mapping[str, LowRank]
    replaced: Mapping[str, Tensor]
    """Whole tensors, by their keys in the base."""
    embeddings: Collection[str]
    """The modules that are tables, whose factors peft names otherwise."""
    adaptable: Collection[str]
    """All the modules that could have had an adapter, which a short name must not match by accident."""
    dropout: float
    needs_full_names: bool = False


def write_adapter(folder: Path, content: AdapterContent, base: Repository) -> None:
    tensors: dict[str, Tensor] = {}
    for module, (a, b, _) in content.updates.items():
        key = "lora_embedding_{}" if module in content.embeddings else "lora_{}.weight"
        tensors |= {f"{module}.{key.format('A')}": a, f"{module}.{key.format('B')}": b}
    copied = set()
    for key, tensor in content.replaced.items():
        module, _, part = key.rpartition(".")
        tensors[f"{module}.base_layer.{part}" if module in content.updates else key] = tensor.clone()
        copied |= {module} - content.updates.keys()
    path = folder / ADAPTER_FILES[0]
    save_file({_PREFIX + key: tensor.contiguous() for key, tensor in tensors.items()}, path, {"format": "pt"})
    path.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask.
    document = _document(content) | {"base_model_name_or_path": base.name, "revision": base.revision}
    document["modules_to_save"] = sorted(copied) or None
    (folder / ADAPTER_CONFIG_FILE).write_text(json.dumps(document, indent=2, sort_keys=True), encoding="utf-8")


def _document(content: AdapterContent) -> dict[str, Any]:
    """Uses only keys that old releases of peft know too, and short names wherever those say the same."""
    sizes = {module: (len(a), _tidy(scale * len(a))) for module, (a, _, scale) in content.updates.items()}
    named = {}
    for module, own in sizes.items():
        last = module.rpartition(".")[2]
        is_alike = all(sizes.get(other) == own for other in content.adaptable if is_named(other, [last]))
        named[last if is_alike and not content.needs_full_names else module] = own
    rank, alpha = Counter(sizes.values()).most_common(1)[0][0]
    return {
        **{"peft_type": "LORA", "task_type": "CAUSAL_LM", "inference_mode": True, "bias": "none"},
        **{"r": rank, "lora_alpha": alpha, "lora_dropout": content.dropout, "target_modules": sorted(named)},
        "rank_pattern": {name: own for name, (own, _) in named.items() if own != rank},
        "alpha_pattern": {name: own for name, (_, own) in named.items() if own != alpha},
        "fan_in_fan_out": any(module.endswith(".c_attn") for module in content.adaptable),
    }


def _tidy(alpha: float) -> float:
    """Returns a whole number as an integer, which servers expect."""
    return round(alpha) if abs(alpha - round(alpha)) < 1e-9 * alpha else alpha
