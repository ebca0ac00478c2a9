"""`convert`: replaces a model's linear layers, all of them or none."""

import fnmatch
from collections.abc import Sequence
from typing import TypeVar

import torch

import tilewright as tw
from tilewright.core.locations import public
from tilewright.ops.casts import quantize
from tilewright.ops.custom import describe, refuse
from tilewright.ops.layers.inference import QuantizedLinear
from tilewright.ops.layers.recipes import Recipe, find_recipe
from tilewright.ops.layers.sharding import is_distributed
from tilewright.ops.layers.training import Linear

Model = TypeVar("Model", bound=torch.nn.Module)


@public
def convert(
    model: Model, to: tw.Format | str | Recipe, *, inputs: tw.Format | None = None, skip: str | Sequence[str] = ()
) -> Model:
    """Makes each `torch.nn.Linear` a `QuantizedLinear` if `to` is a format, or a `Linear` if it is a recipe.

    `skip` has shell patterns for the names of layers to leave. So are subclasses, whose owners may read their weights.
    """
    if not isinstance(model, torch.nn.Module):
        refuse(f"model is {describe(model)}.", "Pass a torch.nn.Module.")
    target = to if isinstance(to, tw.Format) else find_recipe(to)
    if inputs is not None and isinstance(target, Recipe):
        refuse("inputs is given, but a recipe has its own format for them.", "Leave it out.")
    layers = {name: x for name, x in model.named_modules(remove_duplicate=False) if name and type(x) is torch.nn.Linear}
    skipped: set[str] = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not (names := fnmatch.filter(layers, pattern)):
            refuse(f"No linear layer's name matches {pattern!r}.", 'Match the whole name, as "*.down_proj" does.')
        skipped.update(names)
    if not (layers := {name: layer for name, layer in layers.items() if name not in skipped}):
        refuse("The model holds no torch.nn.Linear to convert.", "Pass a module that holds some, and skip fewer.")
    made: dict[torch.nn.Linear, torch.nn.Module] = {}  # a layer that is used twice stays one layer
    for name, layer in layers.items():
        try:
            made[layer] = made[layer] if layer in made else _converted(layer, target, inputs)
        except tw.ArgumentError as error:
            refuse(f"{name} can't be converted. {error.fact}", f"{error.remedy} Or skip that layer.")
    for name, layer in layers.items():
        model.set_submodule(name, made[layer].train(layer.training))
    return model


def _converted(layer: torch.nn.Linear, to: tw.Format | Recipe, inputs: tw.Format | None) -> torch.nn.Module:
    if is_distributed(layer.weight):
        refuse("Its weight is a DTensor.", "Convert the model before you shard it.")
    if isinstance(to, tw.Format):
        return QuantizedLinear(quantize(layer.weight.detach(), to), layer.bias, inputs=inputs)
    if not isinstance(layer.weight, torch.nn.Parameter):
        refuse("Its weight is computed by a hook, as after pruning.", "Make the weight a parameter again.")
    result = Linear(layer.in_features, layer.out_features, device="meta", recipe=to)
    result.weight, result.bias = layer.weight, layer.bias
    return result
