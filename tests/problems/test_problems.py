"""The built-in problems: their inputs against the leaderboards' layouts, and their adapters on harder data."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import tilewright as tw
from tilewright.cli.calls import diverted, record
from tilewright.cli.compare import check
from tilewright.cli.problem import find_problems
from tilewright.cli.task import Case
from tilewright.dispatch.kernel import dry_run
from tilewright.problems import _mxfp4 as mxfp4
from tilewright.problems import _nvfp4 as nvfp4

PROBLEMS = {problem.name: problem for problem in find_problems([])}
PEERS_THAT_NEED_A_GPU = "humming", "triton_kernels", "flex_attention", "FlashInfer in bf16", "FlashMLA"
every_problem = pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)


def smallest(problem):
    return min(problem.task.tests, key=lambda case: problem.work(case).flops)


def tensors(data):
    return [leaf for leaf in tree_leaves(data) if isinstance(leaf, torch.Tensor)]


def layouts(data):
    return [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors(data)]


def values(tensor):
    """Those of scales, or the bytes of codes."""
    return set((tensor.view(torch.uint8) if tensor.dtype == torch.float4_e2m1fn_x2 else tensor).flatten().tolist())


@every_problem
def test_the_smallest_case_passes_in_the_interpreter(problem):
    check(problem, smallest(problem), torch.device("cpu"))


@every_problem
def test_inputs_are_seeded_and_alike_on_meta(problem):
    case = smallest(problem)
    first, second, meta = (problem.generate_input(case, device) for device in ("cpu", "cpu", "meta"))
    assert layouts(first) == layouts(meta)
    for x, y in zip(tensors(first), tensors(second)):
        assert torch.equal(*(torch.ByteTensor(tensor.untyped_storage()) for tensor in (x, y)))


@every_problem
def test_every_benchmark_is_recorded_and_has_honest_bytes_and_a_peer(problem):
    assert problem.peers
    for case in problem.task.benchmarks:
        assert record(problem, case)
        data = problem.generate_input(case, "meta")
        with dry_run():
            touched = {tensor.untyped_storage() for tensor in tensors([data, problem.custom_kernel(data)])}
        held = sum(storage.nbytes() for storage in touched)
        if case.arguments.get("op") in ("activation", "gradient"):  # a pass for the amaxes reads x again
            held += data.x.nbytes
        if problem.name == "mxfp4_mm":  # b comes in three forms
            held -= data[1].nbytes + data[2].nbytes
        if problem.name == "moe_mxfp4":  # the weights come in two forms
            held -= sum(x.nbytes for x in data[1:5])
        if problem.name.startswith("moe") and len(data[0]) < 32 < len(next(x for x in data if x.ndim == 3)) - 1:
            held *= 0.48  # some experts have no token
        assert 0.8 * held < problem.work(case).bytes <= held  # the leaderboards hold every scale twice
        makers = [make for name, (make, _) in problem.peers.items() if not name.startswith(PEERS_THAT_NEED_A_GPU)]
        assert not makers or tensors([make(**case.arguments, device="meta") for make in makers])


def test_nvfp4_tensors_have_the_leaderboards_strides_and_order_of_scales():
    rows, k, batches = 200, 96, 2
    a = nvfp4.operand(rows, k, batches, nvfp4.integers(0, 255), nvfp4.integers(1, 16), "cpu")
    assert layouts([*a, nvfp4.output(rows, 24, batches, "cpu")]) == [
        (torch.float4_e2m1fn_x2, (200, 48, 2), (48, 1, 200 * 48)),
        (torch.float8_e4m3fn, (200, 6, 2), (6, 1, 200 * 6)),
        (torch.float8_e4m3fn, (32, 4, 2, 4, 2, 2), (16, 4, 1024, 1, 512, 2048)),
        (torch.float16, (200, 24, 2), (24, 1, 200 * 24)),
    ]
    plain, tiled = a.scales.float().numpy(), a.tiled_scales.float().numpy()
    for i, j, batch in itertools.product(*map(range, plain.shape)):
        assert plain[i, j, batch] == tiled[i % 32, i % 128 // 32, i // 128, j % 4, j // 4, batch]
    assert tiled.min() > 0


def test_the_reference_decodes_every_code_and_scale_as_ml_dtypes_does():
    pairs = np.tile(np.arange(256, dtype=np.uint8), (256, 1))
    scales = np.tile(np.arange(256, dtype=np.uint8)[:, None], (1, 32))
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(256, 512).view(ml_dtypes.float4_e2m1fn)
    want = codes.astype(np.float64) * abs(scales.view(ml_dtypes.float8_e4m3fn).astype(np.float64)).repeat(16, 1)
    got = nvfp4.decode(
        torch.from_numpy(pairs)[..., None], torch.from_numpy(scales).view(torch.float8_e4m3fn)[..., None]
    )
    np.testing.assert_array_equal(got[0].numpy(), want)


def test_the_distributions_are_the_leaderboards():
    gemm, dual = (PROBLEMS[name] for name in ("nvfp4_gemm", "nvfp4_dual_gemm"))
    a, _, sfa, *_ = gemm.generate_input(smallest(gemm), "cpu")
    assert (values(a), values(sfa)) == (set(range(256)), {0, 1, 2, 3})
    a, _, _, _, sfb, *_ = dual.generate_input(smallest(dual), "cpu")
    assert values(a) == {byte & 0xBB for byte in range(255)}
    assert values(sfb) == values(torch.arange(0x39, dtype=torch.uint8).view(torch.float8_e4m3fn))


@pytest.mark.parametrize("name", ["nvfp4_gemv", "nvfp4_gemm", "nvfp4_dual_gemm", "nvfp4_group_gemm"])
def test_nvfp4_adapters_take_any_codes_fractional_scales_ragged_shapes_and_batches(name, monkeypatch):
    """The leaderboards' own data would hide a lost sign, a lost half of a byte or a detour through FP8."""
    operand, problem = nvfp4.operand, PROBLEMS[name]

    def any_operand(rows, k, batches, draw_codes, draw_scales, device):
        return operand(rows, k, batches, nvfp4.integers(0, 255), lambda shape, device: torch.rand(shape), device)

    monkeypatch.setattr(nvfp4, "operand", any_operand)
    case = smallest(problem)
    sizes = {"m": (37, 130), "n": (150, 9), "k": (80, 272)} if "g" in case.arguments else {"m": 37, "n": 150, "k": 272}
    arguments = {key: {**sizes, "g": 2, "l": 3}.get(key, value) for key, value in case.arguments.items()}
    check(problem, Case(arguments, case.place), torch.device("cpu"))


@pytest.mark.parametrize("size", [0, 1, 8192, 8193, 3 * 8192 + 5, 40000])
def test_sort_v2_orders_any_floats(size):
    x = torch.randn(size, generator=torch.Generator().manual_seed(size))
    for i, value in enumerate([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e-45, -1.5]):
        x[i + 1 :: 23] = value
    got = PROBLEMS["sort_v2"].custom_kernel((x, torch.empty(size)))
    torch.testing.assert_close(got, x.sort().values, rtol=0, atol=0, equal_nan=True)


def test_fp8_mm_has_the_leaderboards_strides():
    problem = PROBLEMS["fp8_mm"]
    assert layouts(problem.generate_input(problem.task.tests[3], "meta")) == [
        (torch.float8_e4m3fnuz, (64, 7168), (1, 64)),
        (torch.float8_e4m3fnuz, (576, 7168), (1, 576)),
        (torch.float32, (64, 56), (1, 64)),
        (torch.float32, (5, 56), (1, 5)),
        (torch.bfloat16, (64, 576), (576, 1)),
    ]


def test_the_mxfp4_quantizer_gives_torchaos_bytes_and_decodes_as_it_does():
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode

    torch.manual_seed(0)
    x = (torch.randn(64, 256) * torch.randn(64, 1).mul(8).exp2()).bfloat16()
    theirs = MXTensor.to_mx(x, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.EVEN)
    codes, scales = mxfp4.quantize(x)
    assert torch.equal(codes, theirs.qdata.view(torch.uint8))
    assert torch.equal(scales, theirs.scale.view(torch.uint8))
    assert torch.equal(mxfp4.rounded(x), theirs.dequantize(torch.float32).double())


def test_the_mxfp4_shuffles_put_each_byte_where_aiter_does():
    codes, scales = (torch.randint(255, shape, dtype=torch.uint8) for shape in ((48, 64), (48, 10)))
    flat = mxfp4.shuffle_codes(codes).view(torch.uint8).flatten()
    n, j = torch.meshgrid(*map(torch.arange, codes.shape), indexing="ij")
    assert torch.equal(flat[n // 16 * 16 * 64 + j // 16 * 256 + n % 16 * 16 + j % 16], codes)
    shuffled = mxfp4.shuffle_scales(scales).view(torch.uint8)
    n, s = torch.meshgrid(*map(torch.arange, scales.shape), indexing="ij")
    places = n // 32 * 32 * 16 + s // 8 * 256 + s % 4 * 64 + n % 16 * 4 + s % 8 // 4 * 2 + n % 32 // 16
    assert shuffled.shape == (256, 16)
    assert torch.equal(shuffled.flatten()[places], scales)


def test_moe_has_the_leaderboards_twelve_items_and_its_rule_for_weights():
    problem = PROBLEMS["moe_mxfp4"]
    *items, config = problem.generate_input(problem.task.tests[1], "meta")
    weights = [(mxfp4.FP4, (33, 4096, 3584)), (mxfp4.FP4, (33, 7168, 1024))]
    weights += [(mxfp4.E8M0, (33 * 4096, 224)), (mxfp4.E8M0, (33 * 7168, 64))]
    routing = [(torch.float32, (32, 9)), (torch.int32, (32, 9))]
    assert [(x.dtype, x.shape) for x in items] == [(torch.bfloat16, (32, 7168)), *weights, *weights, *routing]
    assert (config["total_top_k"], all(x.is_contiguous() for x in items)) == (9, True)
    amaxes = torch.tensor([5.96875, 6, 7])[:, None].expand(3, 32)
    assert [mxfp4.quantize(amaxes, x)[1].flatten().tolist() for x in (1.5, 1.75)] == [[127, 128, 128], [127, 127, 128]]


@pytest.mark.parametrize(
    ("name", "arch"), [("fp8_block_gemm", "sm_100a"), ("nvfp4_dual_gemm", "gfx1250"), ("attention_backward", "gfx942")]
)
def test_the_builds_that_are_shortest_of_registers_do_not_spill(name, arch):
    calls = record(PROBLEMS[name], PROBLEMS[name].first_case)
    assert not any(launch.spilled_bytes for call in calls for launch in call.build(arch).launches)


def test_latent_decoding_with_128_heads_does_not_spill():
    calls = record(PROBLEMS["latent_attention"], PROBLEMS["latent_attention"].task.benchmarks[1])
    assert not any(launch.spilled_bytes for call in calls for launch in call.build("sm_100a").launches)


def test_a_default_gives_a_thread_too_little_work_rather_than_spill():
    _, call = record(PROBLEMS["conv2d_v2"], PROBLEMS["conv2d_v2"].task.benchmarks[1])
    untiled = tw.kernel(call.kernel.__wrapped__)._with_schedule("sm_86", split_k=1)
    assert not any(launch.spilled_bytes for launch in call._replace(kernel=untiled).build("sm_86").launches)


def test_ptxas_does_not_spill_for_the_sake_of_another_block():
    (call,) = record(PROBLEMS["attention"], PROBLEMS["attention"].task.tests[0])
    assert not any(launch.spilled_bytes for launch in call.build("sm_90a").launches)


@pytest.mark.parametrize("length", [300, 40000])
def test_a_softmax_may_start_with_masked_elements(length):
    x, y = torch.randn(2, length).bfloat16(), torch.empty(2, length).bfloat16()
    x[0, :-3] = -torch.inf
    with diverted(lambda call: call.simulate("sm_90a")):
        PROBLEMS["softmax"].custom_kernel((x, y))
    torch.testing.assert_close(y, x.softmax(1))
