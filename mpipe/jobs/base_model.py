"""Opens the published model that adapters belong to, and finds it again for a checkpoint that refers to it."""

from dataclasses import replace
from pathlib import Path

from mpipe.checkpoint.reference import BaseReference, checksum
from mpipe.checkpoint.slices import StoredCheckpoint
from mpipe.errors import UserError
from mpipe.interop.hf.models import read_model, translation_of
from mpipe.model import Model, TensorSpec, WeightSource
from mpipe.model.causal import untied
from mpipe.utils.hub import Repository


def open_base(repository: Repository) -> tuple[Model, WeightSource]:
    """Returns a published model and its weights. Its head counts as a tensor of its own, even if it is tied."""
    model = read_model(repository)
    weights = translation_of(model).read_weights(repository, lambda _: None)
    return replace(model, tied=False), untied(model, weights)


def has_tensor(model: Model, spec: TensorSpec) -> bool:
    return spec.name in model.tensors and model.tensors[spec.name].shape == spec.shape


def open_checkpoint(folder: Path, moved_base: str | None = None) -> StoredCheckpoint:
    """Returns a checkpoint that can read all its tensors. Its reference then says where the base was found."""
    stored = StoredCheckpoint.open(folder)
    if (reference := stored.manifest.reference) is None:
        return stored
    specs = [spec for spec in stored.manifest.architecture.tensors.values() if spec.name in reference.checksums]
    faults = []
    for place in [*map(Repository, filter(None, [moved_base])), *reference.places(folder)]:
        try:
            model, weights = open_base(place)
        except UserError as error:
            faults.append(str(error))
            continue
        changed = (s for s in specs if not has_tensor(model, s) or checksum(weights, s) != reference.checksums[s.name])
        if (first := next(changed, None)) is None:
            found = BaseReference.to(place, reference.checksums)
            return StoredCheckpoint(folder, stored.manifest.model_copy(update={"reference": found}), weights)
        faults.append(f"{place.name} is not the model that they were trained on: its {first.name} differs.")
    raise UserError(
        f"{folder} holds only adapters, for the base model {reference.name}. {faults[0]} "
        "Put the original back, or say where it is now with finetune_from_model=."
    )
