"""What must stay the same for a run to carry on, whatever its model."""

from mpipe.checkpoint.manifest import Manifest
from mpipe.config.recipe import Recipe
from mpipe.config.settings import Settings
from mpipe.errors import UserError
from mpipe.optim.rule import rule_for


def changed_training(manifest: Manifest, settings: Settings, data_identity: str) -> list[str]:
    changes, optimizer, used = [], settings.optimizer, manifest.optimizer
    if rule_for(used).state_names != rule_for(optimizer).state_names:
        other = "with other momentum" if used.name == optimizer.name else optimizer.name
        changes.append(f"the optimizer was {used.name} and is now {other}")
    if (seed := manifest.setting("common", "seed")) != settings.common.seed:
        changes.append(f"seed was {seed} and is now {settings.common.seed}")
    if manifest.data != data_identity:
        changes.append(f"the data was ({manifest.data}) and is now ({data_identity})")
    return changes


def refuse_to_resume(recipe: Recipe, changes: list[str]) -> None:
    if changes:
        raise UserError(
            f"{recipe.save_dir} holds a different run: {'; '.join(changes)}. Choose another save_dir, "
            f"with finetune_from_model={recipe.save_dir} to start from that run's weights."
        )
