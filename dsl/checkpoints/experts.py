"""Puts `tw.ops.moe` in the place of a transformers module of experts, which holds them all in two stacked weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import activations
from transformers.integrations import moe as integration

import tilewright as tw
from tilewright.checkpoints.families import BYTES, Layer, Source
from tilewright.checkpoints.files import Tensors
from tilewright.ops.casts import FLOATS
from tilewright.ops.custom import refuse

_ACTIVATIONS = {
    activations.SiLUActivation: "silu",
    torch.nn.SiLU: "silu",
    activations.GELUTanh: "gelu",
    torch.nn.ReLU: "relu",
}


class Experts(tw.ops.ScaledModule):
    """It is called as the module that it replaces is."""

    def __init__(
        self, w_up: tw.Scaled, w_down: tw.Scaled, biases: Sequence[torch.Tensor | None] = (None, None), **options: Any
    ) -> None:
        super().__init__()
        self.register_scaled("gate_up_proj", w_up)
        self.register_scaled("down_proj", w_down)
        self.gate_up_proj_bias, self.down_proj_bias = biases
        self.num_experts, self.options = w_up.shape[0], options

    def forward(self, x: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        w_up, w_down = self.get_scaled("gate_up_proj"), self.get_scaled("down_proj")
        biases: dict[str, Any] = {"up_bias": self.gate_up_proj_bias, "down_bias": self.down_proj_bias}
        return tw.ops.moe(x, w_up, w_down, experts, weights, **biases, **self.options)


def holds_experts(module: torch.nn.Module) -> bool:
    weights = [getattr(module, name, None) for name in ("gate_up_proj", "down_proj")]
    return all(isinstance(weight, torch.nn.Parameter) and weight.ndim == 3 for weight in weights)


def read_experts(
    tensors: Tensors, name: str, module: Any, read: Callable[[Source], Layer]
) -> Experts | dict[str, torch.Tensor]:
    """A module to replace this one, or its own state if it isn't quantized. Most checkpoints hold experts apart."""
    if tensors.is_float(f"{name}.gate_up_proj"):
        return {}
    if type(module).__name__ == "GptOssExperts":
        return _gpt_oss(tensors, name, module)
    if getattr(module, "is_transposed", True) or not module.is_concatenated or module.has_bias:
        refuse(f"{name} is a {type(module).__name__}, whose layout isn't known.", "Load a model with other experts.")
    count, k, width = module.down_proj.shape
    gate, up, down = ("w1", "w3", "w2") if tensors.has_under(f"{name}.0.w1") else ("gate_proj", "up_proj", "down_proj")
    ups = [Source(tensors, f"{name}.{e}.{part}", width, k) for e in range(count) for part in (gate, up)]
    downs = [Source(tensors, f"{name}.{e}.{down}", k, width) for e in range(count)]
    if tensors.is_float(f"{ups[0].name}.weight"):
        plain = [torch.cat([x.take("weight", FLOATS, x.n, x.k) for x in sources]) for sources in (ups, downs)]
        return {"gate_up_proj": plain[0].view(count, -1, k), "down_proj": plain[1].view(count, k, width)}
    activation = _ACTIVATIONS.get(type(getattr(module, "act_fn", None)))
    is_usual = type(module)._apply_gate is integration._default_apply_gate and not module.has_post_expert_norm
    if activation is None or not is_usual:
        refuse(f"{name} is a {type(module).__name__}, whose gate tw.ops.moe lacks.", "Load a model with other experts.")
    return Experts(_stacked(ups, count, read), _stacked(downs, count, read), activation=activation)


def _gpt_oss(tensors: Tensors, name: str, module: Any) -> Experts:
    """Its checkpoint is stacked already, in MXFP4, with a row of 16 bytes for each block."""
    if module.alpha != 1.702:
        refuse(f"The gate of {name} has the slope {module.alpha}.", "Load a model with gpt-oss's own, which is 1.702.")
    weights, biases = [], []
    for part in "gate_up_proj", "down_proj":
        (count, k, n), old = getattr(module, part).shape, getattr(module, f"{part}_bias")
        source = Source(tensors, name, n, k)
        shape = count, n, source.words(k, 32)
        codes, scales = source.take(f"{part}_blocks", BYTES, *shape, 16), source.take(f"{part}_scales", BYTES, *shape)
        weights.append(tw.Scaled(codes.flatten(-2), scales, tw.MXFP4))
        biases.append(
            torch.nn.Parameter(source.take(f"{part}_bias", FLOATS, count, n).to(old.dtype), old.requires_grad)
        )
    return Experts(weights[0], weights[1], biases, activation="qgelu", limit=module.limit, interleaved=True)


def _stacked(sources: Sequence[Source], count: int, read: Callable[[Source], Layer]) -> tw.Scaled:
    """As `count` matrices. Each source keeps its own global scale, and its own blocks."""
    layers = [read(source) for source in sources]
    first, rows = layers[0].weight, sources[0].n
    for source, layer in zip(sources, layers):
        source.check_no_bias()
        if layer.order is not None or layer.weight._key != first._key:
            source.unsupported("reordered inputs, or another format than its fellows", "experts that are all alike")
    form, weights = first.format, [layer.weight for layer in layers]
    height = form.block[0] if rows % form.block[0] else 1  # a block can't hold rows of both the gate and the other half

    def joined(parts: list[Any], repeats: int = 1) -> torch.Tensor:
        own = torch.arange(rows, device=first.device) // repeats if repeats > 1 else slice(None)
        held = torch.cat([(part.view(torch.uint8) if part.itemsize == 1 else part)[own] for part in parts])
        return held.view(parts[0].dtype).view(count, -1, held.shape[1])

    factors = (
        None
        if first.global_scale is None
        else joined([torch.as_tensor(q.global_scale).expand(rows, 1) for q in weights])
    )
    return tw.Scaled(
        joined([q.data for q in weights]),
        joined([q.scales for q in weights], height),
        form.replace(block=(form.block[0] // height, form.block[1])),
        global_scale=factors,
        zeros=joined([q.zeros for q in weights], height) if isinstance(first.zeros, torch.Tensor) else first.zeros,
    )
