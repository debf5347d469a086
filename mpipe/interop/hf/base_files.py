"""Holds what a published model brings beside its weights and tokenizer, which a fine-tune's checkpoints carry on."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError, field_validator

from mpipe.errors import Say, UserError, first_line, first_problem
from mpipe.interop.hf.models import published_config
from mpipe.model.transformers.skeleton import quietly
from mpipe.utils.hub import CONFIG_FILE, Repository

GENERATION_FILE = "generation_config.json"
_LICENCE_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md")


class BaseFiles(BaseModel, frozen=True):
    config: dict[str, Any] = {}
    """This is empty for a model that did not come from `transformers`."""
    generation_config: dict[str, Any] = {}
    licences: dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], str] = {}

    @field_validator("generation_config")
    @classmethod
    def _check_stop_ids(cls, options: dict[str, Any]) -> dict[str, Any]:
        if not all(type(each) is int for each in as_ids(options.get("eos_token_id"))):
            raise ValueError("eos_token_id must be an id or a list of ids")
        return options

    @property
    def stop_ids(self) -> list[int]:
        return as_ids(self.generation_config.get("eos_token_id"))

    def stopping_at(self, *ids: int | None) -> "BaseFiles":
        """Returns the same with further tokens at which generation stops."""
        stops = with_ids(self.generation_config.get("eos_token_id"), *ids)
        return self.model_copy(update={"generation_config": self.generation_config | {"eos_token_id": stops}})

    def write_beside_config(self, folder: Path, token_ids: dict[str, int]) -> None:
        """Writes the generation config, in which `token_ids` fill the gaps, and the licences."""
        from transformers import GenerationConfig

        options = token_ids | {key: value for key, value in self.generation_config.items() if value is not None}
        # `save_pretrained` refuses what many published models have, such as a temperature without `do_sample`.
        with quietly():
            GenerationConfig(**options).to_json_file(folder / GENERATION_FILE)
        for name, text in self.licences.items():
            (folder / name).write_text(text, encoding="utf-8")


def as_ids(value: Any) -> list[int]:
    return [] if value is None else value if isinstance(value, list) else [value]


def with_ids(value: int | list[int] | None, *ids: int | None) -> int | list[int] | None:
    """Adds ids to a setting such as `eos_token_id`, which stays as it is if it has them all."""
    joined = list(dict.fromkeys([*as_ids(value), *(each for each in ids if each is not None)]))
    return value if joined == as_ids(value) else joined[0] if len(joined) == 1 else joined


def read_base_files(name: str, say: Say, adapter: str | None = None) -> BaseFiles:
    """An adapter's own generation config takes the place of the model's."""
    from transformers import GenerationConfig

    repository = Repository(name)
    config = published_config(repository)
    if repository.is_out_of_reach(GENERATION_FILE):
        say(f"Warning: the {GENERATION_FILE} of {name} is out of reach, if it has one, so its {CONFIG_FILE} stands in.")
    lenient = Repository(name, lenient=True)
    document, paths = lenient.json(GENERATION_FILE), filter(None, map(lenient.file, _LICENCE_FILES))
    document = (adapter and Repository(adapter, lenient=True).json(GENERATION_FILE)) or document
    licences = {path.name: path.read_text(encoding="utf-8", errors="replace") for path in paths}
    try:
        with quietly():
            if document is None:  # Older models keep these options in their config.
                options = GenerationConfig.from_model_config(repository.json(CONFIG_FILE) or {})
            else:
                options = GenerationConfig.from_dict(document)
        kept = {key: value for key, value in options.to_diff_dict().items() if not key.startswith("_")}
        return BaseFiles(config=config, generation_config=kept, licences=licences)
    except (ValueError, TypeError, AttributeError) as error:
        reason = first_problem(error) if isinstance(error, ValidationError) else first_line(error)
        raise UserError(f"The generation config of {name} is not valid: {reason}.") from None
