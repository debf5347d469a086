"""The jobs and cards of the benchmark, planned as `mpipe plan` would."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from mpipe.config.keys import split_words
from mpipe.config.recipe import load_recipe
from mpipe.config.settings import Settings
from mpipe.hardware.specs import DeviceSpec, parse_devices
from mpipe.jobs.text_job import TextJob
from mpipe.measure.catalogue import Catalogue
from mpipe.planner.cost.predict import Forecast
from mpipe.planner.cost.profile import Link, Profile
from mpipe.planning.choice import choose_plan

_TEN_GIGABITS = Link(50e-6, 1.25e9)


class Case(NamedTuple):
    name: str
    recipe: str
    devices: str
    """A semicolon comes between machines."""
    words: tuple[str, ...] = ()

    def planned(self, samples: int) -> Forecast:
        words = [f"batch_size={samples}", "update_freq=1", "host_memory=256GiB", *self.words]
        recipe = load_recipe(self.recipe, split_words(words, ())[1])
        cards = _Machines([parse_devices(each) for each in self.devices.split(";")], recipe.settings)
        return choose_plan(TextJob.draft(recipe, resuming=False, only_plans=True), cards, lambda work: work())


class _Machines(Catalogue):
    def __init__(self, machines: Sequence[Sequence[DeviceSpec]], settings: Settings) -> None:
        super().__init__([spec for specs in machines for spec in specs], settings)
        self._machines = [machine for machine, specs in enumerate(machines) for _ in specs]

    def outline(self) -> Profile:
        outline, machines = super().outline(), self._machines
        return replace(
            outline,
            devices=[replace(device, machine=machine) for device, machine in zip(outline.devices, machines)],
            links={
                (a, b): link if machines[a] == machines[b] else _TEN_GIGABITS for (a, b), link in outline.links.items()
            },
            host_memory=dict.fromkeys(machines, outline.host_memory[0]),
        )


_TURING, _FOUR = "titan-rtx,rtx-2080-ti", "rtx-4090,rtx-3090,titan-rtx,rtx-3060"
CASES = [
    Case("`gpt2_big`, Titan RTX + 2080 Ti", "gpt2_big", _TURING),
    Case("GPT-Neo 2.7B, the same", "gpt_neo_2_7b", _TURING),
    Case("`megatron_11b`, the same", "megatron_11b", _TURING),
    Case("Qwen3 8B with LoRA, RTX 4090 + 3060", "qwen3_lora", "rtx-4090,rtx-3060"),
    Case("`gpt2_big`, RTX 4090 + P40", "gpt2_big", "rtx-4090,p40"),
    Case("`gpt2_big`, RTX 4090 + 3090 + Titan RTX + 3060", "gpt2_big", _FOUR),
    Case("GPT-Neo 2.7B, those four on each of two machines", "gpt_neo_2_7b", f"{_FOUR};{_FOUR}"),
]
