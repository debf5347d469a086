"""Opens the published model that adapters belong to, and finds it again for a checkpoint that refers to it."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from mpipe.checkpoint.reference import BaseReference, checksum
from mpipe.checkpoint.slices import StoredCheckpoint
from mpipe.errors import UserError
from mpipe.interop.hf.models import read_model, translation_of
from mpipe.model import TensorSpec, WeightSource
from mpipe.model.causal import CausalModel, untied
from mpipe.model.quantization import EitherFormat
from mpipe.utils.hub import Repository


@dataclass(frozen=True)
class Base:
    """A published model. Its head counts as a tensor of its own, even if it is tied."""

    model: CausalModel
    weights: WeightSource
    _checksums: dict[str, int] = field(default_factory=dict)

    def has(self, spec: TensorSpec) -> bool:
        own = self.model.tensors.get(spec.dense.name)
        return own is not None and own.shape == spec.dense.shape

    def checksum(self, spec: TensorSpec) -> int:
        """A matrix that is quantised at loading is known by its published values, so checking it quantises nothing."""
        stored = spec if spec.dense.name in self.model.packings else spec.dense
        if stored.name not in self._checksums:
            self._checksums[stored.name] = checksum(self.weights, stored)
        return self._checksums[stored.name]


def open_base(repository: Repository) -> Base:
    model = read_model(repository)
    weights = translation_of(model).read_weights(repository, lambda _: None)
    return Base(replace(model, tied=False), EitherFormat(untied(model, weights), model.packings))


def open_checkpoint(folder: Path, moved_base: str | None = None) -> StoredCheckpoint:
    """Returns a checkpoint that can read all its tensors. Its reference then says where the base was found."""
    stored = StoredCheckpoint.open(folder)
    if (reference := stored.manifest.reference) is None:
        return stored
    specs = [spec for spec in stored.manifest.architecture.tensors.values() if spec.name in reference.checksums]
    faults = []
    for place in [*map(Repository, filter(None, [moved_base])), *reference.places(folder)]:
        try:
            base = open_base(place)
        except UserError as error:
            faults.append(str(error))
            continue
        changed = (s for s in specs if not base.has(s) or base.checksum(s) != reference.checksums[s.name])
        if (first := next(changed, None)) is None:
            found = BaseReference.to(place, reference.checksums)
            return StoredCheckpoint(folder, stored.manifest.model_copy(update={"reference": found}), base.weights)
        faults.append(f"{place.name} is not the model that they were trained on: its {first.dense.name} differs.")
    raise UserError(
        f"{folder} holds only adapters, for the base model {reference.name}. {faults[0]} "
        "Put the original back, or say where it is now with finetune_from_model=."
    )
