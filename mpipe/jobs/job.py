"""What planning and the trainer ask of a job, whatever its model and data."""

from typing import Any, Protocol

import torch

from mpipe.checkpoint.slices import StoredCheckpoint
from mpipe.config.recipe import Recipe
from mpipe.config.settings import Settings
from mpipe.data.batching.batch import Feed
from mpipe.data.tokenize.tokenizer import Tokenizer
from mpipe.distributed.world import World
from mpipe.errors import Say
from mpipe.hardware.kernels import Kernels
from mpipe.jobs.remedies import Remedies, Words
from mpipe.model import Model, ParallelGroup, Share, Unit, WeightSource
from mpipe.planner.cost.workload import Workload


class Job(Protocol):
    @property
    def recipe(self) -> Recipe: ...

    @property
    def resume(self) -> StoredCheckpoint | None: ...

    @property
    def architecture(self) -> Model: ...

    @property
    def workload(self) -> Workload: ...

    @property
    def training(self) -> Feed: ...

    @property
    def data_identity(self) -> str: ...

    @property
    def resolved_settings(self) -> Settings: ...

    @property
    def tokenizer(self) -> Tokenizer | None: ...

    @property
    def provenance(self) -> dict[str, Any]:
        """The fields of a checkpoint's manifest that describe this kind of job's model and where it came from."""

    @property
    def size_is_bounded(self) -> bool:
        """The model is known to be no larger than `architecture`, even if the data has not been read."""

    @property
    def no_fit_advice(self) -> str:
        """What else needs less memory, but cannot be verified without measuring again."""

    def least_workload(self, devices: int) -> Workload:
        """Returns the smallest that the data could make of it."""

    def remedies(self, more_ram: list[Words]) -> Remedies: ...

    def with_recipe(self, recipe: Recipe) -> "Job": ...

    def open_weights(self, world: World, say: Say) -> WeightSource:
        """Returns what the run starts from. Every rank calls this together."""

    def build_unit(
        self, name: str, share: Share, dtype: torch.dtype, kernels: Kernels, group: ParallelGroup
    ) -> Unit: ...
