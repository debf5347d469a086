"""Defines what every model type of `transformers` has to tell mpipe."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator

from mpipe.interop.fields import Count
from mpipe.interop.hf.quantization_config import refusal
from mpipe.interop.naming import Naming
from mpipe.model.decoder.architecture import Architecture
from mpipe.model.decoder.options import Activation

ACTIVATIONS: dict[str, Activation] = {
    "gelu_new": "gelu_accurate",
    "gelu_pytorch_tanh": "gelu_accurate",
    "gelu_fast": "gelu_accurate",
    "gelu": "gelu",
    "relu": "relu",
}


def _known_activation(name: str) -> str:
    if name not in ACTIVATIONS:
        raise ValueError(f"it must be one of {', '.join(ACTIVATIONS)}")
    return name


ActivationName = Annotated[str, AfterValidator(_known_activation)]


def activation_name(activation: Activation) -> str:
    return "gelu_new" if activation == "gelu_accurate" else activation


class Config(BaseModel):
    """Holds the options that change the mathematics, as a config object of `transformers` has them.

    An option that mpipe lacks is a field that takes only its usual value, so that it is refused by name.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    class_name: ClassVar[str]
    prefix: ClassVar[str]
    """This starts every key but the head's. Files that were saved without a head lack it."""
    naming: ClassVar[Naming]
    options: ClassVar[dict[str, str]]
    """These map the config's keys to the fields of an `Architecture` that take their values as they are."""
    sizes: ClassVar[tuple[str, ...]] = ()
    """Every real config of the type has these keys. Without them, `transformers` would assume some other model."""

    vocab_size: Count
    tie_word_embeddings: bool
    is_causal: Literal[True] = True
    attention_chunk_size: None = None
    transformers_weights: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = None
    """This file holds the weights, if they are not under the usual name."""
    quantization_config: None = None
    auto_map: dict[str, Any] = {}

    @field_validator("quantization_config", mode="before")
    @classmethod
    def _refuse_quantized(cls, value: Any) -> Any:
        if value is not None:
            raise ValueError(f"the {refusal(value)}, so start from the original model")
        return value

    @field_validator("auto_map")
    @classmethod
    def _refuse_own_code(cls, classes: dict[str, Any]) -> dict[str, Any]:
        if "AutoModelForCausalLM" in classes:
            raise ValueError("the model comes with its own code, which mpipe never runs")
        return classes

    def architecture(self) -> Architecture:
        raise NotImplementedError

    def separate_dropout(self) -> str | None:
        """Names an embedding dropout that differs from the residual branches', for which mpipe has one rate."""
        return None

    @classmethod
    def document(cls, architecture: Architecture) -> dict[str, Any]:
        """Returns the nearest config of this type. Reading it back tells whether it is the same model."""
        return {key: getattr(architecture, field) for key, field in cls.options.items()}

    def with_options(self, usual: Architecture, **others: Any) -> Architecture:
        own = {field: value for key, field in self.options.items() if (value := getattr(self, key)) is not None}
        return replace(usual, vocab_size=self.vocab_size, tied=self.tie_word_embeddings, **own, **others)
