"""The Python interface. Settings are keyword arguments, with the names that they have on the command line."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mpipe.config.keys import split_words
from mpipe.config.recipe import Recipe, load_recipe
from mpipe.data.batching.collated import Collate, Dataset
from mpipe.errors import UserError
from mpipe.jobs.pretrained import pretrained_architecture, pretrained_weights
from mpipe.jobs.sequential_job import Ingredients, check_settings, stored_layers
from mpipe.model import Value
from mpipe.model.sequential.layers import LayerList, Layers, Loss, generators_restored
from mpipe.planning.balancing import ADAM_BYTES, layer_counts, real_devices
from mpipe.training.script import fit_in_script

Devices = str | Sequence[str | int | torch.device]


def train(recipe: str | os.PathLike[str] | None = None, **settings: Any) -> Path:
    """Runs `mpipe train` in processes of its own, and returns the run folder."""
    save_dir = _recipe(recipe, settings).save_dir
    _run(["train", *_words({"recipe": recipe} if recipe else {}), *_words(settings)], captures=False)
    return save_dir


def plan(recipe: str | os.PathLike[str] | None = None, **settings: Any) -> dict[str, Any]:
    """Returns what `mpipe plan --json` prints. If nothing fits, that has `fits: False` and `suggestions`."""
    document: dict[str, Any] = json.loads(
        _run(["plan", *_words({"recipe": recipe} if recipe else {}), *_words(settings), "--json"], captures=True)
    )
    return document


def fit(
    layers: LayerList,
    loss: Loss,
    data: Dataset,
    valid: Dataset | None = None,
    *,
    collate: Collate | None = None,
    largest: Any = None,
    shuffle: bool = True,
    drop_last: bool = False,
    recipe: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Path:
    """Trains your own layers across the devices, and returns the run folder.

    `layers` are modules, or functions that make them. Each takes and gives a tensor or a flat tuple of tensors.
    `collate` turns a list of the data's samples into (inputs, targets), and `loss(output, targets)` is the mean
    over such a batch. `largest` is the batch that needs most memory, if looking through the data may miss it.
    """
    checked = _recipe(recipe, settings)
    check_settings(checked)
    return fit_in_script(Ingredients(layers, loss, data, valid, collate, largest, shuffle, drop_last), checked)


def load(
    checkpoint: str | os.PathLike[str],
    layers: LayerList | None = None,
    *,
    finetune_from_model: str | os.PathLike[str] | None = None,
) -> nn.Module:
    """Returns the model on the CPU, in fp32 and evaluation mode. A run of `fit` needs `layers`, which are copied.

    `finetune_from_model` says where the base of a LoRA run is, if it has moved.
    """
    name = os.fspath(checkpoint)
    if layers is None:
        architecture = pretrained_architecture(name)
        moved_base = None if finetune_from_model is None else os.fspath(finetune_from_model)
        return architecture.as_module(pretrained_weights(name, architecture, moved_base=moved_base)).eval()
    with generators_restored():
        source = Layers(layers, seed=0)
        stored, specs, tensors = stored_layers(name, source.model), source.model.tensors, {}
        for held in {held for layer in source.model.layers for held in layer.tensors}:
            spec = specs[held.name]
            values = stored.read(spec, range(spec.shape[0])).reshape(held.shape).clone()
            tensors[held.name] = values if held.buffer_type else nn.Parameter(values, held.trained)
        modules = [source.around(index, tensors) for index in range(len(source.model.layers))]
    names = list(layers._modules) if isinstance(layers, nn.Module) else list(map(str, range(len(modules))))
    return nn.Sequential(OrderedDict(zip(names, modules))).eval()


def balance(
    model: nn.Sequential,
    sample: Value,
    devices: Devices = "auto",
    *,
    chunks: int = 1,
    bytes_per_parameter: float = ADAM_BYTES,
) -> list[int]:
    """Returns how many layers `fairscale.nn.Pipe` should put on each device, in the order given.

    `sample` is one micro-batch, of which an update has `chunks`. The default allows for fp32 Adam.
    """
    return layer_counts(model, sample, real_devices(devices), chunks, bytes_per_parameter)


def pipe(
    model: nn.Sequential,
    sample: Value,
    devices: Devices = "auto",
    *,
    chunks: int = 1,
    bytes_per_parameter: float = ADAM_BYTES,
) -> nn.Module:
    """Returns a `fairscale.nn.Pipe` with that balance. It moves `model` onto the devices."""
    try:
        from fairscale.nn import Pipe
    except ImportError:
        raise UserError("mpipe.pipe needs fairscale: pip install fairscale.") from None
    specs = real_devices(devices)
    counts = layer_counts(model, sample, specs, chunks, bytes_per_parameter)
    places = [torch.device("cuda", spec.index) if spec.kind == "cuda" else torch.device("cpu") for spec in specs]
    built: nn.Module = Pipe(model, counts, devices=places, chunks=chunks)
    return built


def _words(settings: Mapping[str, Any]) -> list[str]:
    def text(value: Any) -> str:
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)

    return [f"{key}={text(value)}" for key, value in settings.items()]


def _recipe(recipe: str | os.PathLike[str] | None, settings: Mapping[str, Any]) -> Recipe:
    return load_recipe(None if recipe is None else os.fspath(recipe), split_words(_words(settings), ())[1])


def _run(words: list[str], captures: bool) -> str:
    """Runs a command, and passes its output through Python's own streams, which is where a notebook looks for it."""
    home = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    is_terminal = not captures and sys.stdout.isatty()
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "mpipe", *words],
            stdout=None if is_terminal else subprocess.PIPE,
            stderr=errors,
            text=True,
            env=os.environ | {"PYTHONPATH": home},
        ) as process,
    ):
        output = ""
        try:
            for line in process.stdout or ():
                output += line * captures
                sys.stdout.write("" if captures else line)
            process.wait()
        except KeyboardInterrupt:
            process.send_signal(signal.SIGINT)
            sys.stdout.write(process.communicate()[0] or "")  # It saves first.
            raise
        errors.seek(0)
        notes, _, message = errors.read().partition("mpipe: ")
    if process.returncode and '"suggestions"' not in output:
        raise (UserError if process.returncode == 2 else RuntimeError)(
            (message or notes).strip() or "The run was stopped."
        )
    sys.stderr.write(notes)
    return output
