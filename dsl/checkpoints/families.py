"""How each family of checkpoints holds one linear layer of n outputs and k inputs.

A reader gives the codes as they are stored, but for GPTQ's and AWQ's, which it lays along rows. It takes every tensor
of the layer's, wanted or not, so that whatever is left over is unknown.
"""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch

import tilewright as tw
from tilewright.checkpoints.files import Tensors, read_json
from tilewright.core.formats import UINT4, WHOLE, one_of
from tilewright.core.integers import cdiv
from tilewright.ops.casts import FLOATS, FP8_PER_ROW, FP8_PER_TENSOR
from tilewright.ops.custom import refuse

Settings = dict[str, Any]
E4M3, E8M0, BYTES, WORDS = torch.float8_e4m3fn, torch.float8_e8m0fnu, (torch.uint8,), (torch.int32,)
_AWQ_NIBBLES = 0, 4, 1, 5, 2, 6, 3, 7  # of a word, for each of its 8 outputs


class Layer(NamedTuple):
    """The arguments of a `QuantizedLinear`. `inputs` is a text where no format does what the checkpoint asks."""

    weight: tw.Scaled
    inputs: tw.Format | str | None = None
    input_scale: torch.Tensor | None = None
    order: torch.Tensor | None = None


class Source(NamedTuple):
    """The tensors of the layer `name`."""

    tensors: Tensors
    name: str
    n: int
    k: int

    @property
    def stored_name(self) -> str:
        return self.tensors.stored_name(self.name)

    @property
    def names(self) -> tuple[str, str]:
        """Settings may call it what the checkpoint's tensors do, or what the model does."""
        return self.stored_name, self.name

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.tensors

    def take(self, part: str, dtypes: tuple[torch.dtype, ...], *shape: int) -> torch.Tensor:
        return self.tensors.take(f"{self.name}.{part}", dtypes, *shape)

    def number(self, part: str) -> torch.Tensor:
        return self.take(part, FLOATS).float()

    def scales(self, part: str, dtypes: tuple[torch.dtype, ...], block: tuple[int, int]) -> torch.Tensor:
        return self.take(part, dtypes, cdiv(self.n, block[0]), cdiv(self.k, block[1]))

    def check_no_bias(self) -> None:
        """AutoGPTQ writes zeros for none."""
        if self.has("bias") and self.take("bias", FLOATS, self.n).any():
            fact = f"The model has no place for the checkpoint's {self.stored_name}.bias."
            refuse(fact, "Pass the model that it is for.")

    def block(self, extents: Any) -> tuple[int, int]:
        """From the checkpoint's settings."""
        if not isinstance(extents, list) or len(extents) != 2 or not all(type(n) is int and n > 0 for n in extents):
            self.unsupported(f"blocks of {extents}", "a positive size for its groups or blocks")
        return extents[0], extents[1]

    def words(self, extent: int, codes: int) -> int:
        """How many hold `extent` elements, at `codes` each."""
        if extent % codes:
            self.unsupported(f"{extent} codes, packed {codes} together", "layers with whole words of codes")
        return extent // codes

    def unsupported(self, what: str, supported: str) -> NoReturn:
        refuse(f"{self.stored_name} has {what}, which can't be loaded.", f"Use a checkpoint with {supported}.")


def find_reader(folder: Path) -> Callable[[Source], Layer]:
    """From the folder's settings. Older ModelOpt writes a file of its own."""
    settings = read_json(folder / "config.json").get("quantization_config") or {}
    if not settings and (folder / "hf_quant_config.json").exists():
        settings = {"quant_method": "modelopt", **read_json(folder / "hf_quant_config.json")}
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if not isinstance(method, str) or method not in _READERS:
        fact = f"The quant_method in {folder / 'config.json'} is {method!r}."
        refuse(fact, f"Pass a checkpoint of {one_of(_READERS)}. For one that isn't quantized, use tw.ops.convert.")
    return functools.partial(_READERS[method], settings)


def _modelopt(settings: Settings, source: Source) -> Layer:
    settings = settings.get("quantization", settings)
    algorithm = settings.get("quant_algo")
    if algorithm == "MIXED_PRECISION":
        layers = settings.get("quantized_layers", {})
        owners = [owner for owner in layers for name in source.names if f"{name}.".startswith(f"{owner}.")]
        algorithm = layers[max(owners, key=len)].get("quant_algo") if owners else None
    match algorithm:
        case "NVFP4":
            weight = _fp4(source, "weight", tw.NVFP4, source.number("weight_scale_2"))
            return Layer(weight, tw.NVFP4, source.number("input_scale"))
        case "W4A16_NVFP4":
            return Layer(_fp4(source, "weight", tw.NVFP4, source.number("weight_scale_2")))
        case "FP8":
            return Layer(_fp8(source, "weight_scale", (WHOLE, WHOLE)), FP8_PER_TENSOR, source.number("input_scale"))
        case "FP8_PER_CHANNEL_PER_TOKEN":
            return Layer(_fp8(source, "weight_scale", (1, WHOLE)), FP8_PER_ROW)
        case "FP8_PB_WO":
            return Layer(_fp8(source, "weight_scale", (128, 128)))
        case "MXFP8":
            return Layer(_fp8(source, "weight_scale", (1, 32), BYTES), tw.MXFP8)
    return source.unsupported(f"the quant_algo {algorithm}", "NVFP4, FP8 or MXFP8")


def _plain_fp8(settings: Settings, source: Source) -> Layer:
    """DeepSeek's, or AutoFP8's, which has other names for the same scales."""
    is_auto = source.has("weight_scale")
    block = source.block(settings.get("weight_block_size") or [WHOLE, WHOLE])
    weight = _fp8(source, "weight_scale" if is_auto else "weight_scale_inv", block, (*FLOATS, E8M0, *BYTES))
    if settings.get("activation_scheme") == "static":
        return Layer(weight, FP8_PER_TENSOR, source.number("input_scale" if is_auto else "activation_scale"))
    scale = E8M0 if settings.get("scale_fmt") == "ue8m0" and block[1] != WHOLE else torch.float32
    return Layer(weight, tw.Format(E4M3, scale, (1, block[1])))


def _compressed_tensors(settings: Settings, source: Source) -> Layer:
    group = _group_of(settings, source)
    own, inputs = group.get("weights") or {}, group.get("input_activations")
    kind, block, order = (own.get("type"), own.get("num_bits")), _block_of(own, source), None
    if source.has("weight_g_idx") or own.get("actorder") in ("group", "dynamic", True):
        order = _order(source, "weight_g_idx", block[1])
    if kind == ("float", 4) and block == tw.NVFP4.block:
        weight = _fp4(source, "weight_packed", tw.NVFP4, 1 / source.number("weight_global_scale"))
    elif kind == ("float", 4) and block == tw.MXFP4.block:
        weight = _fp4(source, "weight_packed", tw.MXFP4)
    elif kind == ("float", 8) and own.get("symmetric", True):
        weight = _fp8(source, "weight_scale", block, BYTES if own.get("scale_dtype") == "torch.uint8" else FLOATS)
    elif kind in (("int", 4), ("int", 8)):
        is_packed = (group.get("format") or settings.get("format")) == "pack-quantized"
        weight = _compressed_integers(source, own, block, order, is_packed)
    else:
        source.unsupported(f"{kind[0]} weights of {kind[1]} bits", "NVFP4, MXFP4, FP8, int4 or int8")
    if not inputs:
        return Layer(weight, order=order)
    kind, block, scale = (inputs.get("type"), inputs.get("num_bits")), _block_of(inputs, source), None
    if inputs.get("strategy") == "tensor_group" and inputs.get("dynamic") is not True:
        scale = 1 / source.number("input_global_scale")
    elif not inputs.get("dynamic"):
        scale = source.number("input_scale")
        if not inputs.get("symmetric", True):
            source.take("input_zero_point", (torch.int8,))
    form: tw.Format | str = f"{kind[0]} of {kind[1]} bits, by {inputs.get('strategy')}"
    if kind == ("float", 4) and block in (tw.NVFP4.block, tw.MXFP4.block):
        form = tw.NVFP4 if block == tw.NVFP4.block else tw.MXFP4.replace(rule="even")
    elif kind == ("float", 8) and inputs.get("scale_dtype") == "torch.uint8":
        form = tw.MXFP8.replace(block=block)
    elif kind == ("float", 8):
        form = tw.Format(E4M3, torch.float32, block)
    return Layer(weight, form, scale, order)


def _group_of(settings: Settings, source: Source) -> Settings:
    """A layer's own name counts before a pattern, and that before its class."""
    if settings.get("transform_config") or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        source.unsupported("transforms or a sparse format", "neither")
    groups = {target: x for x in settings.get("config_groups", {}).values() for target in x.get("targets", ())}
    patterns = sorted(x for x in groups for name in source.names if x.startswith("re:") and re.match(x[3:], name))
    for target in *source.names, *patterns, "Linear":
        if target in groups:
            return dict(groups[target])
    return source.unsupported("quantized tensors but no entry in config_groups", "settings for each quantized layer")


def _block_of(own: Settings, source: Source) -> tuple[int, int]:
    match own.get("strategy"):
        case "tensor":
            return WHOLE, WHOLE
        case "channel" | "token":
            return 1, WHOLE
        case "group" | "tensor_group":
            return source.block([1, own.get("group_size")])
        case "block":
            return source.block(own.get("block_structure"))
    return source.unsupported(f"the strategy {own.get('strategy')}", "scales by tensor, channel, group or block")


def _compressed_integers(
    source: Source, own: Settings, block: tuple[int, int], order: torch.Tensor | None, is_packed: bool
) -> tw.Scaled:
    """Packed codes and zero points are raised by half their range, and the latter are packed down columns."""
    n, k, bits, is_symmetric = source.n, source.k, own["num_bits"], own.get("symmetric", True)
    scales = source.scales("weight_scale", FLOATS, block)
    if not is_packed:
        if not is_symmetric or order is not None:
            source.unsupported("unpacked integers with zero points or reordered groups", "the format pack-quantized")
        return tw.Scaled(source.take("weight", (torch.int8,), n, k), scales, tw.Format(torch.int8, scales.dtype, block))
    words = source.take("weight_packed", WORDS, n, source.words(k, 32 // bits))
    if (shape := source.take("weight_shape", (torch.int32, torch.int64), 2).tolist()) != [n, k]:
        refuse(f"The checkpoint's {source.stored_name}.weight_shape is {shape}.", f"The model needs {[n, k]}.")
    if is_symmetric:
        return _integers(words.view(torch.uint8), bits, scales, 1 << bits - 1, block, order)
    points = source.take("weight_zero_point", WORDS, cdiv(n, 32 // bits), scales.shape[1])
    return _integers(words.view(torch.uint8), bits, scales, _unpack(points.T, bits).T[:n], block, order)


def _gptq(settings: Settings, source: Source) -> Layer:
    bits, form = settings.get("bits"), settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if bits not in (4, 8) or form not in ("gptq", "gptq_v2") or settings.get("dynamic"):
        source.unsupported(
            f"{bits} bits in the format {form}, or settings of its own", "4 or 8 bits in gptq or gptq_v2"
        )
    words = source.take("qweight", WORDS, source.words(source.k, 32 // bits), source.n)
    block, scales, points = _grouped(settings, source, bits)
    points = (points + (form == "gptq")) & (1 << bits) - 1  # the first format holds each less 1
    order = _order(source, "g_idx", block[1]) if source.has("g_idx") or settings.get("desc_act") else None
    return Layer(_integers(_bytes(words.T), bits, scales, points.T, block, order), order=order)


def _awq(settings: Settings, source: Source) -> Layer:
    bits, version = settings.get("bits"), str(settings.get("version") or settings.get("format") or "gemm").lower()
    if (bits, version) != (4, "gemm") or not settings.get("zero_point", True):
        source.unsupported(f"{bits} bits in the version {version}", "4 bits and zero points, in the version gemm")
    codes = _unpack(source.take("qweight", WORDS, 2 * source.words(source.k, 2), source.words(source.n, 8)), 4)
    block, scales, points = _grouped(settings, source, 4)
    codes, points = (x.unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T for x in (codes, points))
    return Layer(_integers(_pairs(codes), 4, scales, points, block, None))


def _gpt_oss(settings: Settings, source: Source) -> Layer:
    source.unsupported("no weight of 16 or 32 bits", "only its experts in mxfp4")


def _grouped(settings: Settings, source: Source, bits: int) -> tuple[tuple[int, int], torch.Tensor, torch.Tensor]:
    """GPTQ's or AWQ's block, its scales with a row for each output, and its zero points in the stored order."""
    size = settings.get("group_size", 128)
    block = source.block([1, WHOLE if size == -1 else size])
    groups = cdiv(source.k, block[1])
    points = _unpack(source.take("qzeros", WORDS, groups, source.words(source.n, 32 // bits)), bits)
    return block, source.take("scales", FLOATS, groups, source.n).T, points


def _order(source: Source, part: str, size: int) -> torch.Tensor | None:
    """The order of inputs that makes each group a block, unless they have it."""
    given = source.take(part, (torch.int32, torch.int64), source.k).long()
    (groups, order), usual = given.sort(stable=True), torch.arange(source.k, device=given.device) // size
    if not torch.equal(groups, usual):
        fact = f"The checkpoint's {source.stored_name}.{part} has groups of other sizes."
        refuse(fact, f"Each must have {size} inputs.")
    return None if torch.equal(given, usual) else order


def _integers(
    codes: torch.Tensor,
    bits: int,
    scales: torch.Tensor,
    zeros: int | torch.Tensor,
    block: tuple[int, int],
    order: torch.Tensor | None,
) -> tw.Scaled:
    if order is not None:
        codes = codes[:, order] if bits == 8 else _pairs(_unpack(codes, 4)[:, order])
    return tw.Scaled(codes, scales, tw.Format(UINT4 if bits == 4 else torch.uint8, scales.dtype, block), zeros=zeros)


def _fp4(source: Source, part: str, form: tw.Format, global_scale: torch.Tensor | None = None) -> tw.Scaled:
    codes = source.take(part, BYTES, source.n, source.words(source.k, 2))
    scales = source.scales("weight_scale", (form.scale, *BYTES), form.block)
    return tw.Scaled(codes, scales, form, global_scale=global_scale)


def _fp8(source: Source, part: str, block: tuple[int, int], dtypes: tuple[torch.dtype, ...] = FLOATS) -> tw.Scaled:
    """Scales of 16 bits are widened, since only FP8 with fp32 scales goes to the matrix unit as it is."""
    codes, scales = source.take("weight", (E4M3,), source.n, source.k), source.scales(part, dtypes, block)
    scales = scales.view(E8M0) if scales.itemsize == 1 else scales
    scales = scales if scales.itemsize == 1 and block == tw.MXFP8.block else scales.float()
    return tw.Scaled(codes, scales, tw.Format(E4M3, scales.dtype, block))


def _bytes(words: torch.Tensor) -> torch.Tensor:
    return words.reshape(-1).contiguous().view(torch.uint8).view(len(words), -1)


def _unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """A byte for each code along a row, the lowest bits first."""
    held = _bytes(words)
    return held if bits == 8 else torch.stack([held & 15, held >> 4], -1).flatten(1)


def _pairs(codes: torch.Tensor) -> torch.Tensor:
    return codes[:, 0::2] | codes[:, 1::2] << 4


_READERS = {
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "fp8": _plain_fp8,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": _gpt_oss,
}
