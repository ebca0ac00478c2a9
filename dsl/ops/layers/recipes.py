"""What a training layer quantizes its three tensors to. docs/layers.md says whose definition each recipe follows."""

import dataclasses
import types
from typing import Any

import torch

import tilewright as tw
from tilewright.core.formats import INTEGERS, WHOLE, one_of
from tilewright.ops.casts import FP8_PER_ROW, FP8_PER_TENSOR
from tilewright.ops.custom import refuse


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The formats of the input, the weight and the result's gradient. Each is cast along the sum of each matmul.

    `hadamard` transforms both operands of the weight's gradient along the tokens, where it cancels. `stochastic` rounds
    the result's gradient so.
    """

    input: tw.Format
    weight: tw.Format
    gradient: tw.Format
    hadamard: bool = False
    stochastic: bool = False

    def __post_init__(self) -> None:
        for name, form in ("input", self.input), ("weight", self.weight), ("gradient", self.gradient):
            if not isinstance(form, tw.Format):
                refuse(f"The recipe's {name} is {form!r}.", "Pass a tw.Format.")
            if form.element in INTEGERS:
                fact = f"The recipe trains in floats, and the {name}'s codes are {form.element}."
                refuse(fact, "Use FP8 or FP4 codes, as tw.MXFP8 and tw.NVFP4 have.")
        if (self.hadamard and WHOLE in self.input.block) or (
            (self.hadamard or self.stochastic) and WHOLE in self.gradient.block
        ):
            refuse("hadamard and stochastic need formats with blocks.", "Use such formats, or switch them off.")

    def replace(self, **changes: Any) -> "Recipe":
        """This recipe with some fields changed."""
        if unknown := changes.keys() - vars(self):
            refuse(f"A recipe has no {one_of(sorted(unknown))}.", f"Set {one_of(vars(self))}.")
        return Recipe(**vars(self) | changes)


_BY_128 = tw.MXFP8.replace(block=(1, 128))
RECIPES = types.MappingProxyType(
    {
        "fp8_tensor": Recipe(FP8_PER_TENSOR, FP8_PER_TENSOR, FP8_PER_TENSOR.replace(element=torch.float8_e5m2)),
        "fp8_row": Recipe(FP8_PER_ROW, FP8_PER_ROW, FP8_PER_ROW),
        "fp8_block": Recipe(_BY_128, _BY_128.replace(block=(128, 128)), _BY_128),
        "mxfp8": Recipe(tw.MXFP8, tw.MXFP8, tw.MXFP8),
        "nvfp4": Recipe(tw.NVFP4, tw.NVFP4.replace(amax_rows=16), tw.NVFP4, hadamard=True, stochastic=True),
    }
)


def find_recipe(recipe: str | Recipe) -> Recipe:
    if not isinstance(recipe, Recipe) and not (isinstance(recipe, str) and recipe in RECIPES):
        refuse(f"There is no recipe {recipe!r}.", f"Use {one_of(map(repr, RECIPES))}, or a tw.ops.Recipe.")
    return recipe if isinstance(recipe, Recipe) else RECIPES[recipe]
