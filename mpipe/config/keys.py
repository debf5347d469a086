"""Reads each spelling of a setting: `update_freq=4`, `optimization.update_freq=4`, `--update-freq 4`."""

import os
import re
from collections import deque
from collections.abc import Sequence
from typing import Any, get_args

from pydantic.fields import FieldInfo

from mpipe.config import fairseq_flags
from mpipe.config.settings import Settings
from mpipe.errors import UserError, did_you_mean

Key = tuple[str, str]
"""A key is a group and a name in it."""

FIELDS: dict[Key, FieldInfo] = {
    (group, field.alias or name): field
    for group, members in Settings()
    for name, field in type(members).model_fields.items()
}
GROUPS = tuple(Settings.model_fields)
FAIRSEQ = "fairseq"
"""This group holds fairseq's flags that are not settings. A recipe translates, reports or refuses them."""

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_HYDRA_ARGUMENTS = ("config_dir", "config_name")


def short_name(key: Key) -> str:
    group, name = key
    return group if name == "_name" else name


_BY_SHORT_NAME = {short_name(key): key for key in FIELDS}
_BY_SPELLING = _BY_SHORT_NAME | {".".join(key): key for key in FIELDS}


def find_key(spelling: str, also: Sequence[str] = ()) -> Key:
    """Returns the key that a spelling means. `also` holds further names that are worth suggesting."""
    group, _, name = spelling.rpartition(".")
    for known in (spelling, fairseq_flags.RENAMED.get(spelling)):
        if known in _BY_SPELLING:
            return _BY_SPELLING[known]
    if name in fairseq_flags.RENAMED:
        return _BY_SPELLING[fairseq_flags.RENAMED[name]]
    if (flag := group if name == "_name" else name) in fairseq_flags.NAMES:
        return FAIRSEQ, flag
    if name in _BY_SHORT_NAME:
        raise UserError(f"Unknown setting {spelling}. Did you mean {'.'.join(_BY_SHORT_NAME[name])}?")
    choices = [*_BY_SHORT_NAME, *also, *fairseq_flags.SHORTHANDS]
    raise UserError(f"Unknown setting {spelling}.{did_you_mean(name, choices)}")


def is_on(value: Any) -> bool | None:
    """Returns the truth value that `value` spells, or None if it spells none."""
    return _TRUTH.get(str(value).lower())


def assign(key: Key, value: Any) -> dict[Key, Any]:
    """Returns what giving `key` this value sets, which for fairseq's shorthands is other keys."""
    group, name = key
    if group == FAIRSEQ and name in fairseq_flags.SWITCHES:
        value = value if is_on(value) is None else is_on(value)
        if name in fairseq_flags.SHORTHANDS:
            if not isinstance(value, bool):
                raise UserError(f"{name}={value} is not valid: it should be true or false.")
            return {find_key(other): implied for other, implied in fairseq_flags.SHORTHANDS[name].items() if value}
    if name in fairseq_flags.MINUS_ONE_MEANS and str(value) in ("-1", "-1.0"):
        return {key: fairseq_flags.MINUS_ONE_MEANS[name]}
    if name == "arch" and isinstance(value, str):
        return {key: value.removeprefix("transformer_lm/")}  # Hydra's folder of model configs.
    return {key: value}


def split_words(words: Sequence[str], arguments: Sequence[str]) -> tuple[dict[str, str], dict[Key, Any]]:
    """Splits a command line into the command's own `arguments` and settings. Later words win."""
    found: dict[str, str] = {}
    overrides: dict[Key, Any] = {}
    own = {name: name for name in (*arguments, *(_HYDRA_ARGUMENTS if "recipe" in arguments else ()))}
    own |= {"path": "checkpoint", "common_eval.path": "checkpoint"} if "checkpoint" in arguments else {}
    remaining, has_data = deque(words), False
    while remaining:
        word = remaining.popleft()
        match = re.fullmatch(r"(--?|\+*)([A-Za-z_][\w.-]*)(?:=(.*))?", word, re.DOTALL)
        if not match or (match[3] is None and not word.startswith("-")):
            if has_data or not _could_be_data(word):
                raise UserError(f"Cannot read {word!r}. Write settings as key=value, with no spaces around the =.")
            overrides[find_key("data")], has_data = word, True
            continue
        spelling, value = match[2].replace("-", "_"), match[3]
        key = None if spelling in own else find_key(spelling, arguments)
        if value is None:
            if key and _is_switch(key):
                value = remaining.popleft() if remaining and is_on(remaining[0]) is not None else "true"
            elif remaining and not remaining[0].startswith("--"):
                value = remaining.popleft()
            else:
                raise UserError(f"{word} needs a value: {spelling}=VALUE.")
        if key is None:
            found[own[spelling]] = value
        else:
            unset = value.lower() in ("null", "none") and _accepts(key, type(None))
            overrides |= _switched_off(key, value) | assign(key, None if unset else value)
    if "config_name" in found:
        name = found.pop("config_name").removesuffix(".yaml")
        found["recipe"] = os.path.join(found.pop("config_dir", "."), f"{name}.yaml")
    elif "config_dir" in found:
        raise UserError("--config-dir needs --config-name, the YAML file in it.")
    return found, overrides


def _could_be_data(word: str) -> bool:
    return os.path.exists(word) or not (word in _BY_SPELLING or word.startswith(("-", "=")) or not word)


def _switched_off(key: Key, value: str) -> dict[Key, Any]:
    """Returns what a typed `fp16=false` sets to undo a config. In a config, false only marks an unused type."""
    if key[0] != FAIRSEQ or is_on(value) is not False:
        return {}
    if key[1] in ("fp16", "bf16"):
        return {find_key("precision"): "fp32"}
    return {find_key("memory_efficient"): False} if key[1].startswith("memory_efficient") else {}


def _is_switch(key: Key) -> bool:
    return key[1] in fairseq_flags.SWITCHES if key[0] == FAIRSEQ else _accepts(key, bool)


def _accepts(key: Key, kind: type) -> bool:
    annotation = FIELDS[key].annotation if key in FIELDS else None
    return annotation is kind or kind in get_args(annotation)
