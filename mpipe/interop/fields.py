"""Validates the numbers in other libraries' configs."""

from typing import Annotated

from pydantic import Field

Count = Annotated[int, Field(ge=1)]
Layers = Annotated[int, Field(ge=1, le=512)]
Positive = Annotated[float, Field(gt=0)]
Rate = Annotated[float, Field(ge=0, lt=1)]


def check_divides(parts: int, whole: int, names: str) -> None:
    if whole % parts:
        raise ValueError(f"{names}: {whole} is not a multiple of {parts}")
