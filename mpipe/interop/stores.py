"""Reads just the rows that are asked for from named tensors in files."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from mpipe.errors import UserError
from mpipe.interop.pickles import load_mapped

_ROWS_COMPARED = 1024


class Entry(NamedTuple):
    path: Path
    key: str
    shape: tuple[int, ...]


@dataclass
class Store:
    """Indexes the tensors of some files. It can be sent to another process, which then maps the files itself."""

    entries: dict[str, Entry]
    _mapped: dict[Path, Mapping[str, Tensor]] = field(default_factory=dict)

    @staticmethod
    def open(paths: Iterable[Path]) -> "Store":
        store = Store({})
        for path in paths:
            store.entries |= {key: Entry(path, key, shape) for key, shape in store._shapes(path).items()}
        return store

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.entries,)

    def read(self, name: str, axis: int, span: range) -> Tensor:
        path, key, _ = self.entries[name]
        index = (*[slice(None)] * axis, slice(span.start, span.stop))
        if path.suffix != ".safetensors":
            return self._unpickled(path)[key][index]
        with safe_open(path, "pt") as file:
            return file.get_slice(key)[index]

    def whole(self, name: str) -> Tensor:
        path, key, _ = self.entries[name]
        if path.suffix != ".safetensors":
            return self._unpickled(path)[key]
        with safe_open(path, "pt") as file:
            return file.get_tensor(key)

    def differ(self, one: str, other: str) -> bool:
        """Compares two tensors a few rows at a time."""
        if (shape := self.entries[one].shape) != self.entries[other].shape or not shape:
            return True
        spans = (range(start, min(start + _ROWS_COMPARED, shape[0])) for start in range(0, shape[0], _ROWS_COMPARED))
        return not all(self.read(one, 0, span).float().equal(self.read(other, 0, span).float()) for span in spans)

    def _shapes(self, path: Path) -> dict[str, tuple[int, ...]]:
        if path.suffix != ".safetensors":
            return {key: tuple(tensor.shape) for key, tensor in self._unpickled(path).items()}
        try:
            with safe_open(path, "pt") as file:
                return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}). Fetch it again.") from None

    def _unpickled(self, path: Path) -> Mapping[str, Tensor]:
        if path not in self._mapped:
            document = load_mapped(path)
            state = document["model"] if isinstance(document.get("model"), dict) else document
            self._mapped[path] = {str(key): value.detach() for key, value in state.items() if isinstance(value, Tensor)}
        return self._mapped[path]
