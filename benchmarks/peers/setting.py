"""What every contender trains, and on what."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

LR, SAMPLES = 1e-4, 32


class Shape(NamedTuple):
    layers: int
    dim: int
    heads: int
    vocab: int
    tied: bool
    length: int
    precision: str

    @property
    def parameters(self) -> int:
        """In its matrices."""
        return (12 * self.layers * self.dim + (2 - self.tied) * self.vocab) * self.dim


CPU_SHAPES = {
    "tiny": Shape(2, 32, 2, 128, True, 16, "fp32"),
    "small": Shape(8, 256, 4, 8192, False, 128, "fp32"),
    "gpt2": Shape(12, 768, 12, 50257, True, 64, "bf16"),
}
CARD_SHAPES = {name: shape._replace(length=8 * shape.length) for name, shape in CPU_SHAPES.items()}

Update = Callable[[], float]
"""Runs one, and returns this rank's part of its loss."""


@dataclass
class Inside:
    """What mpipe tells of itself."""

    plan: str = ""
    shares: list[list[float]] = field(default_factory=list)
    """Of each update: the part that each rank spent in passes, and the part after the last pass."""


@dataclass(frozen=True)
class Setting:
    shape: Shape
    folder: Path
    """Holds the initial weights and the data."""
    devices: tuple[str, str]
    budgets: tuple[int, int] | None
    rank: int = 0
    groups: Any = None
    """For the peers: both ranks in order, and reversed."""

    @property
    def device(self) -> torch.device:
        return torch.device(self.devices[self.rank])

    @cached_property
    def batch(self) -> tuple[Tensor, Tensor]:
        """The data is one update long, so its order does not matter."""
        ids = torch.from_numpy(np.fromfile(self.folder / "data" / "train.bin", np.uint16).astype(np.int64))
        samples = ids.unfold(0, self.shape.length + 1, self.shape.length).to(self.device)
        return samples[:, :-1].contiguous(), samples[:, 1:].contiguous()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.shape.precision == "bf16")

    def write_files(self) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        shape = self.shape
        sizes = {"n_layer": shape.layers, "n_embd": shape.dim, "n_head": shape.heads, "vocab_size": shape.vocab}
        rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        # The same function as GPT-2's own `gelu_new`, in one kernel.
        options = {"activation_function": "gelu_pytorch_tanh", "tie_word_embeddings": shape.tied, "use_cache": False}
        config: dict[str, Any] = {**sizes, **rates, **options, "bos_token_id": 0, "eos_token_id": 0}
        torch.manual_seed(0)
        GPT2LMHeadModel(GPT2Config(**config)).save_pretrained(self.folder / "model")
        (self.folder / "data").mkdir()
        ids = np.random.default_rng(0).zipf(1.2, SAMPLES * shape.length + 1) * 7919 % shape.vocab
        ids.astype(np.uint16).tofile(self.folder / "data" / "train.bin")


def adamw(parameters: Any) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameters, LR, weight_decay=0.0, fused=True)
