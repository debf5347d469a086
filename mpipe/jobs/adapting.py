"""What a LoRA run starts from, and which of its frozen weights its checkpoints leave to a published model."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from mpipe.checkpoint.directory import find_checkpoint
from mpipe.checkpoint.manifest import read_manifest
from mpipe.checkpoint.reference import BaseReference, checksum
from mpipe.checkpoint.slices import StoredCheckpoint
from mpipe.config.recipe import Recipe
from mpipe.errors import Say, UserError
from mpipe.interop.fairseq.checkpoint import FairseqCheckpoint
from mpipe.interop.hf.adapters import WithUpdates, obstacle_to_holding
from mpipe.interop.hf.blocks.named import HUB_CONFIGS
from mpipe.interop.hf.models import translation_of
from mpipe.interop.hf.peft_files import PeftAdapter
from mpipe.jobs.base_model import Base, open_base, open_checkpoint
from mpipe.jobs.job import Job
from mpipe.jobs.pretrained import open_pretrained
from mpipe.model import TensorSpec, WeightSource
from mpipe.model.causal import CausalModel
from mpipe.model.decoder.named import HUB_ARCHITECTURES
from mpipe.model.decoder.weights import WithNewTokens
from mpipe.utils.hub import Repository

_TRAINERS_FILE = "trainer_state.json"


def starting_weights(recipe: Recipe, pretrained: CausalModel, tuned: CausalModel, say: Say) -> WeightSource:
    """Returns the weights of `finetune_from_model`. Its adapters learn on if the run's can hold them, or are merged."""
    name = str(recipe.settings.checkpoint.finetune_from_model)
    start = open_pretrained(name, pretrained, say, recipe.moved_base)

    if pretrained.nf4 and not tuned.nf4 and start.updates and find_checkpoint(name):
        say(
            f"Warning: the frozen weights of {name} stay as NF4 has rounded them. To go on from an unrounded base, "
            "export that run with adapter=true, and start from the export."
        )

    def extended(weights: WeightSource) -> WeightSource:
        return tuned.with_fresh_adapters(WithNewTokens(weights, pretrained.vocab_size), recipe.settings.common.seed)

    def merged() -> WeightSource:
        if start.updates and tuned.nf4:
            say(
                f"Warning: the adapter of {name} is merged into weights that are then rounded to NF4, which loses "
                "part of it. Use its own LoRA settings, or quantize=none."
            )
        return extended(start.merged)

    if not (start.updates and tuned.lora):
        return merged()
    if obstacle := obstacle_to_holding(start.updates, own := translation_of(tuned).sites()):
        say(
            f"Warning: the adapter of {name} cannot go on learning, since {obstacle}. It is merged into the frozen "
            "weights, so this run can be exported whole, but not as an adapter for the original base."
        )
        return merged()
    if tuned.learns:
        say(f"The adapter of {name} goes on learning.")
    return WithUpdates(extended(start.unadapted), start.updates, own)


def resumed_weights(resume: StoredCheckpoint, recipe: Recipe, say: Say) -> StoredCheckpoint:
    """A `finetune_from_model` other than the run's own may be its base, under a new name."""
    name = recipe.settings.checkpoint.finetune_from_model
    if resume.manifest.reference is None:
        return resume
    new_name = None if name == resume.manifest.setting("checkpoint", "finetune_from_model") else name
    stored = open_checkpoint(resume.folder, new_name)
    assert stored.manifest.reference
    if new_name and stored.manifest.reference.name not in (new_name, str(Path(new_name).expanduser().resolve())):
        say(f"Warning: {new_name} is not loaded. To start from it, choose another save_dir.")
    return stored


def referable(job: Job) -> list[TensorSpec]:
    """Returns the most tensors that the job's checkpoints may leave out. It reads no weights."""
    frozen = [spec for spec in job.architecture.tensors.values() if not (spec.trained or spec.dense.buffer_type)]
    if job.resume:
        reference = job.resume.manifest.reference
        return [spec for spec in frozen if reference and spec.name in reference.checksums]
    return frozen if _lasting_bases(job.recipe) else []


def base_reference(job: Job, start: WeightSource, on_tensor: Callable[[], None]) -> BaseReference | None:
    """Refers to each frozen tensor that a published model has with the very values that the run has started from."""
    if job.resume:
        return start.manifest.reference if isinstance(start, StoredCheckpoint) else None
    name, of_start = str(job.recipe.settings.checkpoint.finetune_from_model), cache(partial(checksum, start))
    earlier = find_checkpoint(name) if isinstance(start, WithUpdates) else None  # Then nothing has been merged.
    inherited = reference.checksums if earlier and (reference := read_manifest(earlier).reference) else {}

    def is_unchanged(spec: TensorSpec, base: Base) -> bool:
        """Compares packed bytes last, since making them takes as long as loading the model."""
        known = base.checksum(spec)
        if inherited.get(spec.name) == known or of_start(spec.dense) == known:
            return True
        return spec.packing is not None and of_start(spec) == checksum(base.weights, spec)

    for place in _lasting_bases(job.recipe):
        with suppress(UserError):
            base, checksums = open_base(place), dict[str, int]()
            for spec in referable(job):
                on_tensor()
                if base.has(spec) and (place.name == name or is_unchanged(spec, base)):
                    checksums[spec.name] = base.checksum(spec)
            if checksums:
                return BaseReference.to(place, checksums)
    return None


def _lasting_bases(recipe: Recipe) -> list[Repository]:
    """Leaves out the checkpoints of mpipe, fairseq and `transformers`' Trainer, which their runs delete or replace."""
    name = recipe.settings.checkpoint.finetune_from_model
    if not (name and recipe.settings.model.lora_rank):
        return []
    if checkpoint := find_checkpoint(name):
        reference = read_manifest(checkpoint).reference
        return reference.places(checkpoint) if reference else []
    if FairseqCheckpoint.find(name):
        return []
    adapter = None if name in HUB_ARCHITECTURES or name in HUB_CONFIGS else PeftAdapter.find(name)
    base = adapter.base if adapter else Repository(name)
    return [] if Path(base.name, _TRAINERS_FILE).expanduser().is_file() else [base]
