"""Trains a small speech-like model, whose blocks each pick a branch at random, across whatever devices there are.

torchrun launch/own_layers.py [key=value ...]
python launch/own_layers.py devices=cpu@24MiB,cpu@11MiB
"""

import math
import random
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mpipe

BANDS, WIDTH, CLASSES, BLOCKS = 24, 48, 6, 4
Frames = tuple[Tensor, Tensor]
"""Frames are the features [clips, frames, width], and which frames are not padding."""


class Chirps(torch.utils.data.Dataset[tuple[Tensor, int]]):
    """Makes noisy spectrograms of different lengths. The class is how fast the pitch rises."""

    def __init__(self, first: int, count: int) -> None:
        self._first, self._count = first, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        generator = torch.Generator().manual_seed(self._first + index)
        label, frames = index % CLASSES, int(torch.randint(20, 60, (), generator=generator))
        pitch = torch.arange(frames)[:, None] * label * 0.15 + torch.rand((), generator=generator) * 2 * math.pi
        clean = torch.cos(torch.arange(BANDS) * 2 * math.pi / BANDS - pitch)
        return clean + 0.5 * torch.randn(frames, BANDS, generator=generator), label


def collate(clips: list[tuple[Tensor, int]]) -> tuple[Frames, Tensor]:
    spectra = nn.utils.rnn.pad_sequence([spectrum for spectrum, _ in clips], batch_first=True)
    lengths, labels = torch.tensor([(len(spectrum), label) for spectrum, label in clips]).T
    return (spectra, lengths), labels


class Frontend(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv1d(BANDS, WIDTH, 5, padding=2, bias=False), nn.BatchNorm1d(WIDTH)

    def forward(self, inputs: Frames) -> Frames:
        spectra, lengths = inputs
        is_real = torch.arange(spectra.shape[1], device=spectra.device) < lengths[:, None]
        return F.gelu(self.norm(self.conv(spectra.transpose(1, 2)))).transpose(1, 2), is_real


class Block(nn.Module):
    """Runs one of its two branches in training, so the other's weights get no gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.over_time = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.by_frame = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, inputs: Frames) -> Frames:
        x, is_real = inputs
        normed = F.layer_norm(x, (WIDTH,)) * is_real[..., None]
        branches = [lambda: self.over_time(normed.transpose(1, 2)).transpose(1, 2), lambda: self.by_frame(normed)]
        chosen = [random.choice(branches)] if self.training else branches
        return x + sum(branch() for branch in chosen) / len(chosen), is_real


class Classifier(nn.Linear):
    def forward(self, inputs: Frames) -> Tensor:  # type: ignore[override]
        x, is_real = inputs
        return super().forward((x * is_real[..., None]).sum(1) / is_real.sum(1, keepdim=True))


# Functions, not modules, so that no process ever holds more than its own layers.
LAYERS = [Frontend, *[Block] * BLOCKS, lambda: Classifier(WIDTH, CLASSES)]
SETTINGS = {"batch_size": 8, "update_freq": 4, "max_update": 60, "optimizer": "adamw", "lr": 3e-3, "log_interval": 10}


def main(words: list[str]) -> None:
    settings = {"save_dir": "runs/chirps", "keep_last_epochs": 1, **SETTINGS} | dict(
        word.split("=", 1) for word in words
    )
    valid = Chirps(10_000, 60)
    run = mpipe.fit(LAYERS, F.cross_entropy, Chirps(0, 640), valid, collate=collate, **settings)  # type: ignore[arg-type]

    model = mpipe.load(run, LAYERS)
    inputs, labels = collate([valid[index] for index in range(len(valid))])
    print(f"Accuracy: {(model(inputs).argmax(1) == labels).float().mean():.0%}")


if __name__ == "__main__":
    main(sys.argv[1:])
