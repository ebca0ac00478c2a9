"""Private. Other libraries' mixtures of experts, each made ready to call. Import it on first use: it needs Triton."""

# mypy: disable-error-code="untyped-decorator, import-not-found"

import importlib
import json
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

_COLUMNS = 1024  # that one block of `_combine` takes


@triton.jit
def _add_rows(
    rows: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    hidden: tl.constexpr,
    slots: tl.constexpr,
    count: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0), tl.program_id(1) * count + tl.arange(0, count)
    total = tl.zeros((count,), tl.float32)
    for slot in tl.static_range(slots):
        pair = token * slots + slot
        total += tl.load(rows + tl.load(places + pair) * hidden + columns).to(tl.float32) * tl.load(weights + pair)
    tl.store(y + token * hidden + columns, total)


def _combine(rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    (tokens, slots), hidden = weights.shape, rows.shape[-1]
    y = rows.new_empty(tokens, hidden)
    _add_rows[tokens, hidden // _COLUMNS](rows, places, weights, y, hidden, slots, _COLUMNS)
    return y


def humming(
    kind: str, x: torch.Tensor, weights: torch.Tensor, experts: torch.Tensor, *matrices: torch.Tensor
) -> Callable[[], torch.Tensor]:
    """With the configuration that its own heuristics choose."""
    from humming.forward import may_process_input
    from humming.layer import HummingLayer
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    def prepare(codes: torch.Tensor, scales: torch.Tensor) -> Callable[..., torch.Tensor]:
        (count, n, nbytes), form = codes.shape, {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
        with x.device:
            layer = HummingLayer(
                shape_n=n, shape_k=2 * nbytes, weight_config=form, torch_dtype=x.dtype, num_experts=count
            )
        layer.weight.data.copy_(codes.view(torch.int32))
        layer.weight_scale.data.view(torch.uint8).copy_(scales)
        layer.transform()
        tuning = get_heuristics_config(
            json.loads(layer.humming_config.to_str()), shape_m=experts.numel(), gemm_type=kind
        )
        tables = generate_moe_tensors(experts, count, kind, block_size_config=tuning["block_shape"][0])[1:]
        options = dict(zip(("expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded"), tables))
        options |= {"compute_config": json.dumps({"gemm_type": kind}), "tuning_config": json.dumps(tuning)}

        def multiply(rows: torch.Tensor, top_k: int, **processing: object) -> torch.Tensor:
            product: torch.Tensor = layer(
                may_process_input(layer.humming_config, rows, **processing)[0], top_k=top_k, **options
            )
            return product

        return multiply

    up, down, is_indexed = prepare(*matrices[:2]), prepare(*matrices[2:]), kind == "indexed"
    order = torch.arange(experts.numel(), device=x.device) if is_indexed else experts.flatten().argsort(stable=True)
    places = order.argsort().int().view(experts.shape)

    def call() -> torch.Tensor:
        halves = up(x, experts.shape[1]) if is_indexed else up(x, 1, layout="scatter", scatter_idx=places)
        rows = down(halves, 1, activation_type="binary_split", activation_impl="a / (1.f + __expf(-a)) * b")
        return _combine(rows, places, weights)

    return call


@triton.jit
def _gated(x: tl.tensor) -> tl.tensor:
    gate, value = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return gate * tl.sigmoid(gate) * value


def triton_kernels(
    warps: int, x: torch.Tensor, weights: torch.Tensor, experts: torch.Tensor, *matrices: torch.Tensor
) -> Callable[[], torch.Tensor]:
    """OpenAI's, of May 2026. It takes the gates to be interleaved, which changes no time."""
    info: Any = importlib.import_module("triton.language.target_info")
    if not hasattr(info, "is_hip_gfx1250"):  # what it needs of a Triton newer than 3.6
        info.is_hip_gfx1250 = info.is_hip_cdna4
        triton.JITFunction.def_file_line_number = triton.JITFunction.def_file_col_number = 1
    from triton_kernels.matmul import FnSpecs, FusedActivation, PrecisionConfig, matmul
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details import layout
    from triton_kernels.tensor_details.ragged_tensor import make_ragged_tensor_metadata

    order = experts.flatten().argsort(stable=True)
    places, tokens = order.argsort().int().view(experts.shape), (order // experts.shape[1]).int()
    ragged = make_ragged_tensor_metadata(experts.flatten().bincount(minlength=len(matrices[0])).int(), len(order))

    def prepare(codes: torch.Tensor, scales: torch.Tensor) -> Callable[..., torch.Tensor]:
        values = convert_layout(wrap_torch_tensor(codes.mT, dtype=FP4), layout.make_default_matmul_mxfp4_w_layout(-2))
        factors = convert_layout(
            wrap_torch_tensor(scales.mT), layout.make_default_matmul_mxfp4_w_scale_layout(-2, warps)
        )
        precision = PrecisionConfig(b_microblock_size=32, b_mx_scale=factors)
        return lambda rows, **options: matmul(rows, values, None, ragged, precision_config=precision, **options)

    up, down = prepare(*matrices[:2]), prepare(*matrices[2:])
    gate = FusedActivation(FnSpecs("gated", _gated, (), reduction_n=2), ())
    return lambda: _combine(down(up(x, gather_indx=tokens, fused_activation=gate)), places, weights)
