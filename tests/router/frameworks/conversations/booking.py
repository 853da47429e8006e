"""The tools of the Python conversations. Their types are those whose schemas are the hardest to serve."""

import enum
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

from pydantic import UUID4, BaseModel, Field


class Meal(enum.Enum):
    LUNCH = "lunch"
    DINNER = "dinner"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int | None


class Dog(BaseModel):
    kind: Literal["dog"]


def book(
    guest: UUID4,
    receipt: Path,
    price: Decimal,
    photo: bytes,
    pet: Annotated[Cat | Dog, Field(discriminator="kind")],
    serial: Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
) -> str:
    """Book a room."""
    return f"Booked {serial} for a {pet.kind}."


def order(meals: dict[Meal, int]) -> str:
    """Order meals."""
    return f"Ordered {meals[Meal.DINNER]} dinners."
