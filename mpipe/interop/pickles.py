"""Loads `torch.save` files without running their code and without reading their tensors."""

import argparse
import pickle
import pickletools
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import UntypedStorage

from mpipe.errors import UserError


class _Ignored:
    """Stands in for the progress meters that fairseq pickled up to 0.9."""


_ALLOWED: list[Any] = [
    argparse.Namespace,
    *((_Ignored, f"fairseq.meters.{kind}Meter") for kind in ("Average", "Time", "Stopwatch")),
]
_COUNT_BYTES = 8


def load_mapped(path: Path) -> dict[Any, Any]:
    """Returns a file's contents, whose tensors are views of the file."""
    try:
        with torch.serialization.safe_globals(_ALLOWED):
            is_zip = zipfile.is_zipfile(path)
            document = torch.load(path, "cpu", weights_only=True, mmap=True) if is_zip else _load_old(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError, LookupError) as error:
        if name := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise UserError(
                f"{path} holds a pickled {name[1]}, and mpipe runs no code from a checkpoint. "
                "Load it where you trust it, and save it again with only tensors and plain values."
            ) from None
        raise UserError(f"{path} is cut short, or is not a file that torch.save wrote. Fetch it again.") from None
    if not isinstance(document, dict):
        raise UserError(f"{path} holds a {type(document).__name__}, not a model's weights.")
    return document


def _load_old(path: Path) -> Any:
    """Loads the format before torch 1.6, which `torch.load` cannot map. megatron_11b is older than that.

    It is five pickles, of which the fourth is the object and the fifth lists the keys of its storages. Then
    comes each storage, after a count.
    """
    with path.open("rb") as file:
        strings = [[text for _, text, _ in pickletools.genops(file) if isinstance(text, str)] for _ in range(5)]
        offset = file.tell()
    in_object, keys = strings[3:]
    known = set(keys)
    in_order_of_use = list(dict.fromkeys(text for text in in_object if text in known))
    sizes: list[int] = []

    def record_size(storage: UntypedStorage, _: str) -> UntypedStorage:
        sizes.append(storage.nbytes())
        return storage

    with torch.serialization.skip_data():
        torch.load(path, record_size, weights_only=True)  # type: ignore[arg-type]
        size_of, spans = dict(zip(in_order_of_use, sizes, strict=True)), {}
        for key in keys:
            start = offset + _COUNT_BYTES
            offset = start + size_of[key]
            spans[key] = slice(start, offset)
        whole = UntypedStorage.from_file(str(path), False, offset)
        storages = (whole[spans[key]] for key in in_order_of_use)
        return torch.load(path, lambda *_: next(storages), weights_only=True)
