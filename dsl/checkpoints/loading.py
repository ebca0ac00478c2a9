"""`load`: reads and checks every tensor first, and only then changes the model."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import conversion_mapping, core_model_loading

import tilewright as tw
from tilewright.checkpoints.experts import holds_experts, read_experts
from tilewright.checkpoints.families import Layer, Source, find_reader
from tilewright.checkpoints.files import Tensors
from tilewright.core.locations import public
from tilewright.ops.casts import FLOATS
from tilewright.ops.custom import describe, refuse

# The cache stays in the model's dtype, so its scales go unused. Old checkpoints hold what the model now computes.
_SPARE = r"\.[kv]_scale$", r"rotary_emb\.inv_freq$"
_CODES = "weight", "weight_packed", "qweight", "weight_scale", "scales"


@public
def load(
    folder: str | os.PathLike[str],
    model: Any = None,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    quantize_inputs: bool = False,
) -> Any:
    """`model` with the checkpoint's tensors, and with `tw.ops`' layers where they are quantized.

    With no model, the causal language model that the folder describes is made, in `dtype` or the checkpoint's own.
    `device` is by default the model's, or the CPU. `quantize_inputs` follows the checkpoint's settings for activations.
    """
    folder = Path(folder)
    read = find_reader(folder)
    if dtype is not None and (model is not None or dtype not in FLOATS):
        refuse(f"dtype is {dtype}.", "Pass fp32, fp16 or bf16, and only if load makes the model.")
    if model is None:
        model = _empty_model(folder, dtype)
    elif not isinstance(model, transformers.PreTrainedModel):
        refuse(f"model is {describe(model)}.", "Pass a transformers model, or leave it out.")
    if done := [name for name, module in model.named_modules() if isinstance(module, tw.ops.ScaledModule)]:
        refuse(f"The model's {done[0]} is quantized already.", "Pass a new model, or leave it out.")
    device = torch.device(device or ("cpu" if model.device.type == "meta" else model.device))
    tensors = Tensors(folder, _renaming(model), device)
    modules: dict[str, torch.nn.Module] = {}
    given: dict[str, torch.Tensor] = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and not tensors.is_float(f"{name}.weight"):
            source = Source(tensors, name, module.out_features, module.in_features)
            if any(map(source.has, _CODES)):
                modules[name] = _linear(source, module, read(source), quantize_inputs)
        elif holds_experts(module):
            if isinstance(found := read_experts(tensors, name, module, read), dict):
                given |= {f"{name}.{key}": tensor for key, tensor in found.items()}
            else:
                modules[name] = found
    state = _plain_state(model, tensors, modules, given)
    tensors.check_none_left(re.compile("|".join((*_SPARE, *(model._keys_to_ignore_on_load_unexpected or ())))).search)

    _reset(model, device)
    for name, module in modules.items():
        model.set_submodule(name, module.train(model.get_submodule(name).training))
    _assign(model, state)
    return model.to(device)


def _empty_model(folder: Path, dtype: torch.dtype | None) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        vars(config).pop("quantization_config", None)  # the model will hold our layers, and not that library's
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=dtype or config.dtype, trust_remote_code=False
            )
    except ValueError as error:
        reason = str(error).partition("\n")[0]
        refuse(f"transformers makes no causal language model from {folder}. {reason}", "Make the model, and pass it.")
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model.eval()


def _renaming(model: Any) -> Callable[[str], str]:
    """transformers knows where a model's names have moved since its checkpoints were written."""
    steps = conversion_mapping.get_model_conversion_mapping(model)
    steps, state = [step for step in steps if isinstance(step, core_model_loading.WeightRenaming)], model.state_dict()
    roots, prefix = {name.partition(".")[0] for name in state}, f"{model.base_model_prefix}."

    def rename(key: str) -> str:
        name: str = core_model_loading.rename_source_key(key, steps, [], model.base_model_prefix, state)[0]
        # It adds or drops a base model's prefix only for the model's own tensors, and so not for scales.
        return next((x for x in (name, name.removeprefix(prefix), prefix + name) if x.partition(".")[0] in roots), name)

    return rename


def _linear(source: Source, old: torch.nn.Linear, layer: Layer, quantize_inputs: bool) -> torch.nn.Module:
    if type(old).forward is not torch.nn.Linear.forward:
        refuse(f"{source.name} is a {type(old).__name__}, with a forward of its own.", "Leave that layer unquantized.")
    bias = old.bias
    if bias is None:
        source.check_no_bias()
    else:
        bias = torch.nn.Parameter(source.take("bias", FLOATS, source.n).to(bias.dtype), bias.requires_grad)
    inputs, scale = (layer.inputs, layer.input_scale) if quantize_inputs else (None, None)
    if isinstance(inputs, str):
        refuse(f"The inputs of {source.name} can't be quantized to {inputs}.", "Leave out quantize_inputs.")
    return tw.ops.QuantizedLinear(layer.weight, bias, inputs=inputs, input_scale=scale, order=layer.order)


def _plain_state(
    model: Any, tensors: Tensors, replaced: dict[str, torch.nn.Module], given: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """What isn't quantized. Tied tensors stay one, unless the checkpoint has different ones."""
    tied: dict[int, dict[str, torch.Tensor]] = {}
    for name, old in model.state_dict(keep_vars=True).items():
        if name.rpartition(".")[0] not in replaced:
            tied.setdefault(id(old), {})[name] = old
    state: dict[str, torch.Tensor] = {}
    plan = model._get_dtype_plan(model.dtype)  # of those that the model keeps in fp32
    for group in tied.values():
        first = None
        for name in [name for name in group if name in tensors or name in given] or list(group):
            old = group[name]
            dtypes = FLOATS if old.is_floating_point() else (old.dtype,)
            new = given.pop(name) if name in given else tensors.take(name, dtypes, *old.shape)
            new = new.to(next((dtype for pattern, dtype in plan.items() if re.search(pattern, name)), old.dtype))
            new = torch.nn.Parameter(new, old.requires_grad) if isinstance(old, torch.nn.Parameter) else new
            if first is None:
                state |= dict.fromkeys(group, first := new)
            elif not torch.equal(first, new):
                state[name] = new
    return state


def _reset(model: Any, device: torch.device) -> None:
    """Lets go of the model's state, and computes the buffers that no checkpoint has, such as the rotary frequencies.

    Those may hold anything, as after `to_empty`. transformers computes them only while it initializes all the weights,
    which takes no time on the meta device.
    """
    saved = model.state_dict().keys()
    computed = {name: x for name, x in model.named_buffers(remove_duplicate=False) if name not in saved}
    model.to("meta")
    _assign(model, {k: torch.empty_like(x, device=device) if x.is_meta else x.clone() for k, x in computed.items()})
    for module in model.modules():
        module._is_hf_initialized = False
    model.initialize_weights()


def _assign(model: Any, tensors: dict[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        owner, _, key = name.rpartition(".")
        setattr(model.get_submodule(owner), key, tensor)
