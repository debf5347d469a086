"""Lists every setting with its default and meaning, for `--help` and the manual.

`python -m mpipe.config.reference PAGE...` brings the generated tables of the manual's pages up to date.
"""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mpipe.config import fairseq_flags
from mpipe.config.keys import FIELDS, GROUPS, short_name
from mpipe.config.recipe import shipped_recipes


def settings_in(group: str) -> Iterator[tuple[str, str, str]]:
    for key, field in FIELDS.items():
        if key[0] == group:
            default = field.default
            if isinstance(default, tuple):
                default = ",".join(map(str, default))
            yield short_name(key), json.dumps(default).strip('"') or '""', field.description or ""


def settings_help() -> str:
    lines = [f"Recipes: {', '.join(shipped_recipes())}, or the path of a YAML file."]
    for group in GROUPS:
        lines += ["", f"{group}:"]
        for name, default, meaning in settings_in(group):
            lines.append(f"  {f'{name}={default}':<40}{meaning.replace('`', '')}")
    return "\n".join(lines)


def manual(page: str) -> str:
    """Returns `page` with whatever stands between `<!-- NAME -->` and `<!-- end -->` written afresh."""
    tables = {"settings": _settings_tables, "renamed": _renamed, "unneeded": _unneeded, "refused": _refused}
    marked = re.compile(rf"<!-- ({'|'.join(tables)}) -->.*?<!-- end -->", re.DOTALL)
    return marked.sub(lambda match: f"<!-- {match[1]} -->\n{tables[match[1]]()}\n<!-- end -->", page)


def _settings_tables() -> str:
    def table(group: str) -> str:
        rows = ((f"`{name}`", f"`{default}`", meaning) for name, default, meaning in settings_in(group))
        return _table(("Setting", "Default", "Meaning"), rows)

    return "\n\n".join(f"### {group}\n\n{table(group)}" for group in GROUPS)


def _renamed() -> str:
    rows = [
        (_flags(name), " ".join(f"`{key}={str(value).lower()}`" for key, value in implied.items()))
        for name, implied in fairseq_flags.SHORTHANDS.items()
    ]
    rows += [(_flags(theirs), f"`{ours}`") for theirs, ours in fairseq_flags.RENAMED.items() if "." not in theirs]
    return _table(("fairseq", "mpipe"), rows)


def _unneeded() -> str:
    rows = ((_flags(f"{row.switches} {row.options}"), row.reason) for row in fairseq_flags.UNNEEDED)
    return _table(("Flags", "Not needed, because"), rows)


def _refused() -> str:
    def allowed(values: Sequence[object]) -> str:
        return "off" if values[0] is None or values[0] is False else ", ".join(f"`{value}`" for value in values)

    rows = ((_flags(row.names), allowed(row.allowed), row.advice) for row in fairseq_flags.LIMITED)
    return _table(("Flags", "Accepted only as", "In mpipe"), rows)


def _flags(names: str) -> str:
    return " ".join(f"`{fairseq_flags.as_flag(name)}`" for name in names.split())


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        path.write_text(manual(path.read_text(encoding="utf-8")), encoding="utf-8")
