"""The settings with which a recipe's decoder needs less memory."""

from collections.abc import Iterator

from mpipe.config.settings import Settings
from mpipe.jobs.job import Words
from mpipe.model.decoder.architecture import Architecture

_SHORTEST_SAMPLE = 16


def narrower(settings: Settings) -> Words:
    """Returns the changes to 16-bit formats that are still to be made."""
    needed = {
        "precision=auto": settings.common.precision == "fp32",
        "memory_efficient=true": not settings.common.memory_efficient,
        "fp32_gradients=false": settings.common.fp32_gradients,
    }
    return [word for word, is_needed in needed.items() if is_needed]


def another_run(
    settings: Settings,
    architecture: Architecture,
    is_pretrained: bool,
    unbind: Words,
    adafactor: Words,
    more_ram: list[Words],
) -> Iterator[list[Words]]:
    """Yields the remedies that a run cannot resume with: another length, optimizer or shape."""
    length, narrow = settings.task.tokens_per_sample, narrower(settings)
    lengths = [[f"tokens_per_sample={length >> n}"] for n in range(1, 16) if length >> n >= _SHORTEST_SAMPLE]
    lora = ["lora_rank=8"] if is_pretrained and not architecture.lora else []
    yield lengths[:2]
    for change in (adafactor, lora):
        yield [change, narrow + change, unbind + narrow + change] if change else []
    yield more_ram
    for change in ([], adafactor, lora):
        yield [unbind + narrow + change + words for words in lengths]
    if not is_pretrained:
        fewer = sorted({max(architecture.layers * n // 8, 1) for n in range(8)} - {architecture.layers}, reverse=True)
        yield [[f"decoder_layers={layers}"] for layers in fewer]
