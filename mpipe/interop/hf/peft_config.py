"""Reads `adapter_config.json`, and matches the names of modules by peft's rules."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError, field_validator, model_validator

from mpipe.errors import UserError, first_problem
from mpipe.utils.hub import Repository

ADAPTER_CONFIG_FILE = "adapter_config.json"
MERGE_ADVICE = "Merge it with peft's merge_and_unload(), and give the folder that you save the result to."
# These leave what a trained adapter computes as it is, or only matter beside an option that is refused.
_IDLE = {"auto_mapping", "peft_version", "inference_mode", "fan_in_fan_out", "megatron_core", "qalora_group_size"}
_IDLE |= {"eva_config", "runtime_config", "bias", "merge_weights"}
# The others, such as PiSSA, also change the base's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")

Names = Sequence[str] | str
"""A list holds the ends of modules' names. A single text is a regular expression for the whole name."""


def is_named(module: str, names: Names | None) -> bool:
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    return any(f".{module}".endswith(f".{name}") for name in names or ())


class AdapterConfig(BaseModel):
    """Holds the options of plain LoRA, with peft's defaults. Any other that is switched on is refused by name."""

    model_config = ConfigDict(allow_inf_nan=False, extra="allow")

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = 8
    lora_dropout: float = 0.0
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False
    init_lora_weights: bool | str = True

    @field_validator("peft_type", "task_type", mode="before")
    @classmethod
    def _name_other_types(cls, value: Any) -> Any:
        if value not in (None, "LORA", "CAUSAL_LM"):
            raise ValueError(f"it is {value}, and mpipe applies LORA for CAUSAL_LM")
        return value

    @model_validator(mode="after")
    def _refuse_variants(self) -> "AdapterConfig":
        if others := [key for key, value in (self.model_extra or {}).items() if value and key not in _IDLE]:
            raise ValueError(f"it sets {others[0]}, and mpipe applies only plain LoRA")
        if self.init_lora_weights not in _PLAIN_STARTS:
            raise ValueError(f"with init_lora_weights={self.init_lora_weights} it belongs to a changed base")
        try:
            self.targets("model.layers.0.mlp")
            self.scale("")
        except re.error as error:
            raise ValueError(f"{error.pattern!r} is not a regular expression") from None
        return self

    def targets(self, module: str) -> bool:
        if is_named(module, self.exclude_modules) or self.copies(module):
            return False
        named = self.target_modules
        if named is None or (isinstance(named, str) and named.lower() == "all-linear"):
            return True
        if isinstance(named, str) or module in named:
            return is_named(module, named)
        return is_named(module, named) and self._is_in_chosen_layer(module)

    def copies(self, module: str) -> bool:
        """Returns whether peft trains a copy of the module, or of one around it, which is then tied to nothing."""
        parts = module.split(".")
        around = (".".join(parts[: count + 1]) for count in range(len(parts)))
        return any(is_named(name, self.modules_to_save) for name in around)

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def _is_in_chosen_layer(self, module: str) -> bool:
        chosen, lists = self.layers_to_transform, self.layers_pattern or [r"[^.]+"]
        if chosen is None or chosen == []:
            return True
        found = re.search(rf"(?:^|\.)(?:{lists if isinstance(lists, str) else '|'.join(lists)})\.(?P<n>\d+)\.", module)
        return found is not None and int(found["n"]) in (chosen if isinstance(chosen, list) else [chosen])


def read_adapter_config(repository: Repository) -> AdapterConfig:
    try:
        return AdapterConfig.model_validate(repository.json(ADAPTER_CONFIG_FILE))
    except ValidationError as error:
        raise UserError(
            f"The {ADAPTER_CONFIG_FILE} of {repository.name} is not supported: {first_problem(error)}. {MERGE_ADVICE}"
        ) from None


def _by_pattern(patterns: Mapping[str, float] | None, module: str, usual: float) -> float:
    matching = (value for end, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({end})", module))
    return next(matching, usual)
