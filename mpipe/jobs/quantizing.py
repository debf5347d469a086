"""What `quantize=` makes of a model, whether or not that is stored in NF4 already."""

from dataclasses import replace

from mpipe.checkpoint.manifest import Manifest
from mpipe.config.recipe import Recipe
from mpipe.errors import UserError
from mpipe.model.causal import CausalModel
from mpipe.model.quantization import Nf4


def chosen_format(architecture: CausalModel, recipe: Recipe) -> Nf4 | None:
    """A model in NF4 stays as it is stored, unless `quantize=none` is typed."""
    if recipe.settings.model.quantize == "none":
        return None if "quantize" in recipe.typed else architecture.nf4
    if not architecture.packable:
        raise UserError(f"quantize=nf4 finds no linear layer to quantize in {architecture.description}. Leave it out.")
    return replace(architecture.nf4, trained=()) if architecture.nf4 else Nf4()


def check_frozen(architecture: CausalModel, recipe: Recipe) -> None:
    """Refuses to train with NF4 if no matrix would be held in it."""
    if not architecture.packings or any(spec.packing for spec in architecture.tensors.values()):
        return
    if recipe.settings.model.quantize == "nf4":
        problem, otherwise = "quantize=nf4 is for frozen matrices, and this run trains them all", "set quantize=none"
    else:
        problem = f"{recipe.settings.checkpoint.finetune_from_model} is stored in NF4, which cannot be trained itself"
        otherwise = "add quantize=none to dequantize it and train all of it"
    raise UserError(f"{problem}. Add lora_rank=16, or a train_layers below {architecture.layers}, or else {otherwise}.")


def format_notes(architecture: CausalModel) -> list[str]:
    """Names what NF4 does not cover in the model's blocks, which may be most of its weights."""
    if not architecture.nf4:
        return []
    notes = []
    if layers := architecture.unpackable_layers:
        notes.append(f"Note: these layers of the blocks are not held in NF4: {', '.join(layers)}.")
    blocks = (unit for unit in architecture.units.values() if unit.routes_tokens)
    stacked = sum(spec.elements for unit in blocks for spec in unit.tensors if len(spec.shape) > 2)
    if stacked:
        notes.append(
            f"Warning: NF4 covers linear layers only, so the {stacked:,} parameters of stacked experts stay "
            "unquantized."
        )
    return notes


def changed_format(manifest: Manifest, current: CausalModel, recipe: Recipe) -> list[str]:
    was_asked = manifest.setting("model", "quantize") == "nf4"
    if manifest.decoder.nf4 == current.nf4 and not (was_asked and recipe.settings.model.quantize == "none"):
        return []
    now = recipe.settings.model.quantize
    return [f"quantize was {'none' if now == 'nf4' else 'nf4'} and is now {now}"]
