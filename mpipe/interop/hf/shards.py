"""Writes safetensors files as `transformers` names and indexes them."""

import json
from collections.abc import Iterable, Iterator
from functools import reduce
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from mpipe.interop.hf.reader import WEIGHTS_FILE


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> torch.dtype:
    """Writes the tensors, holding one shard at a time. Returns the narrowest type that all the tensors fit."""
    keys: list[list[str]] = []
    dtypes, size = set(), 0
    for shard in _grouped(tensors, shard_bytes):
        save_file(shard, folder / str(len(keys)), {"format": "pt"})
        keys.append(list(shard))
        dtypes |= {tensor.dtype for tensor in shard.values()}
        size += sum(tensor.nbytes for tensor in shard.values())
    count = len(keys)
    names = [f"model-{n + 1:05d}-of-{count:05d}.safetensors" for n in range(count)] if count > 1 else [WEIGHTS_FILE]
    for number, name in enumerate(names):
        # safetensors ignores the umask.
        (folder / str(number)).rename(folder / name).chmod(folder.stat().st_mode & 0o666)
    if count > 1:
        weight_map = {key: name for name, own in zip(names, keys) for key in own}
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folder / f"{WEIGHTS_FILE}.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
    return reduce(torch.promote_types, dtypes)


def _grouped(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for key, tensor in tensors:
        if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > limit:
            yield shard
            shard.clear()
        shard[key] = tensor
    yield shard
