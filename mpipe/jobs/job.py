"""What planning and the trainer ask of a job, be it a recipe's decoder or a user's own layers."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from mpipe.checkpoint.slices import StoredCheckpoint
from mpipe.config.recipe import Recipe
from mpipe.config.settings import Settings
from mpipe.data.batching.collated import CollatedFeed
from mpipe.data.batching.feed import TrainingFeed
from mpipe.data.tokenize.tokenizer import Tokenizer
from mpipe.hardware.kernels import Kernels
from mpipe.model.decoder.units import Unit
from mpipe.model.decoder.weights import WeightSource
from mpipe.model.parallel_group import ParallelGroup
from mpipe.model.sequential.unit import LayerUnit
from mpipe.model.spec import Model, Share
from mpipe.planner.cost.profile import Workload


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
    def training(self) -> TrainingFeed | CollatedFeed: ...

    @property
    def data_identity(self) -> str: ...

    @property
    def resolved_settings(self) -> Settings: ...

    @property
    def tokenizer(self) -> Tokenizer | None: ...

    @property
    def provenance(self) -> dict[str, Any]:
        """The fields of a checkpoint's manifest that only this kind of job has."""

    def with_recipe(self, recipe: Recipe) -> "Job": ...

    def weights(self, say: Callable[[str], None]) -> WeightSource: ...

    def build_unit(
        self, name: str, share: Share, dtype: torch.dtype, kernels: Kernels, partners: ParallelGroup
    ) -> Unit | LayerUnit: ...
