"""Each instruction that an AMD target names, in a thread program of its own: as text on the CPU, and through clang."""

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.hip_cpu import Fault, run_source
from tests.simulator.programs import BLOCK, THREAD, X, Y, Z, launch, loop, op, registers
from tilewright.core import dtypes
from tilewright.core.dtypes import F32, I32, I64
from tilewright.core.index import Const, call
from tilewright.core.schedule import Schedule
from tilewright.emit import emit
from tilewright.ir.hardware import COLUMNS, ROWS, K
from tilewright.ir.thread import Assign, Module
from tilewright.runtime.toolchains import compile_sources
from tilewright.targets import TARGETS

# Of the chips that have the same templates, one stands for all.
AMD = list({target.templates: name for name, target in TARGETS.items() if target.language == "hip"}.values())
KINDS = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "ue4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
    "i4": ml_dtypes.int4,
    "u4": ml_dtypes.uint4,
    "i8": np.int8,
    "u8": np.uint8,
}
FP8 = dtypes.E4M3, dtypes.E5M2, dtypes.E4M3_FNUZ, dtypes.E5M2_FNUZ
TRUE = Const(1, dtypes.BOOL)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def values(codes, dtype):
    found = np.asarray(codes).astype(f"u{max(1, dtype.bits // 8)}").view(KINDS[dtype.name]).astype(np.float64)
    return abs(found) if dtype == dtypes.UE4M3 else found


def unpacked(words, dtype):
    """The codes in each row of words."""
    codes = words.view(np.uint32)[..., None] >> np.arange(0, 32, dtype.bits, dtype=np.uint32) & 2**dtype.bits - 1
    return codes.reshape(len(words), -1)


def assert_same(got, wanted):
    """The signs of zeros too."""
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(np.signbit(got) & (got == 0), np.signbit(wanted) & (wanted == 0))


def random_words(*shape):
    return np.random.default_rng(0).integers(-(2**31), 2**31, shape, np.int32)


def run(arch, body, blocks=1, alter=None, **tensors):
    """Runs blocks of one wave, and returns the assembly unless the text was altered."""
    function = launch(body, blocks=blocks, lanes=TARGETS[arch].lanes)
    module = Module("test", arch, Schedule(), [X, Y, Z], [], [function])
    source = (alter or str)(emit(module))
    run_source(source, module, {var: torch.from_numpy(tensors[var.name]) for var in function.parameters})
    return None if alter else next(iter(compile_sources([source], arch))).assembly


def each_thread(arch, inputs, count, body, **tensors):
    """A thread takes a row of `inputs`, and `body` makes `count` words of it. Returns those, and the assembly."""
    lanes, (rows, width) = TARGETS[arch].lanes, inputs.shape
    row, outputs = call("to_i64", I64, BLOCK * lanes + THREAD), np.full((rows, count), -1, np.int32)
    (given, declare_given), (made, declare_made) = registers(width), registers(count, value=0)

    def load(i):
        address = X + 4 * (row * width + i)
        return [op("load_global", address, TRUE, out=given.span(i, 1), nbytes=4, type=I32)]

    def store(i):
        return [op("store_global", Y + 4 * (row * count + i), made.span(i, 1), TRUE, nbytes=4, type=I32)]

    statements = [declare_given, declare_made, loop(width, load), *body(given, made), loop(count, store)]
    return outputs, run(arch, statements, rows // lanes, x=inputs, y=outputs, **tensors)


def places(layout, lanes, count, *axes):
    """For each axis, the coordinate of each lane's each register."""
    at = {"lane": np.arange(lanes)[:, None], "reg": np.arange(count)}
    terms = [[at[d.unit] // d.stride % d.extent * d.weight for d in layout.along(axis)] for axis in axes]
    return tuple(sum(parts, np.zeros((lanes, count), int)) for parts in terms)


@pytest.mark.parametrize("arch", AMD)
def test_every_matrix_instruction_multiplies_as_its_layouts_say(arch):
    lanes, instructions, held = TARGETS[arch].lanes, TARGETS[arch].instructions, 256 // TARGETS[arch].lanes
    # For each instruction: 16 words for each operand, and 2 for each one's scales. No element is NaN or infinite.
    inputs = random_words(lanes, len(instructions), 36)
    for i, instruction in enumerate(instructions):
        for side, dtype in enumerate(instruction.dtypes):
            if dtype.bits > 4 and dtype.is_float:
                inputs.view(np.uint32)[:, i, 16 * side : 16 * side + 16] &= 0xBFBFBFBF
                inputs[:, i, 16 * side : 16 * side + 16] |= 0x01010101
        is_mx = instruction.scaling and instruction.scaling.dtype == dtypes.E8M0
        inputs.view(np.uint32)[:, i, 32:] &= 0x07070707 if is_mx else 0xBFBFBFBF
        inputs[:, i, 32:] += 0x7C7C7C7C if is_mx else 0

    def body(given, made):
        for i, instruction in enumerate(instructions):
            (a, b), depth, (scale, block) = instruction.dtypes, instruction.k, instruction.scaling or (False, False)
            acc, declaration = registers(held, instruction.acc_dtype, 1.0 if a.is_float else 1)
            operands = [given.span(36 * i + 16 * side, depth * x.bits // 2 // lanes) for side, x in enumerate((a, b))]
            operands += [given.span(36 * i + at, depth // block // 4) for at in (32, 34) if scale]
            form = {"k": depth, "dtype": a, "b_dtype": b, "scale": scale, "block": block}
            yield from (declaration, op(instruction.unit.name, acc.span(), *operands, out=acc.span(), **form))
            yield from (
                Assign(made[held * i + r], call("bits", I32, acc[r]) if a.is_float else acc[r]) for r in range(held)
            )

    got, assembly = each_thread(arch, inputs.reshape(lanes, -1), held * len(instructions), body)
    for i, instruction in enumerate(instructions):
        factors, count = np.full((2, 16, instruction.k), np.nan), 16 * instruction.k // lanes
        for side, (layout, axis) in enumerate([(instruction.a, ROWS), (instruction.b, COLUMNS)]):
            codes = unpacked(inputs[:, i, 16 * side : 16 * side + 16].copy(), instruction.dtypes[side])[:, :count]
            factors[side][places(layout, lanes, count, axis, K)] = values(codes, instruction.dtypes[side])
            if instruction.scaling:
                (dtype, block), holders = instruction.scaling, 64 if lanes == 64 else 16
                scales = np.full((16, instruction.k // block), np.nan)
                rows, depths = places(instruction.scales, holders, scales.size // holders, ROWS, K)
                codes = unpacked(inputs[:holders, i, 32 + 2 * side : 34 + 2 * side].copy(), dtype)
                scales[rows, depths // block] = values(codes[:, : rows.shape[1]], dtype)
                factors[side] *= scales.repeat(block, 1)
        wanted = (1 + factors[0] @ factors[1].T)[places(instruction.acc, lanes, held, ROWS, COLUMNS)]
        sums, atol = got[:, held * i : held * (i + 1)], 0
        if instruction.acc_dtype == F32:
            sums, atol = sums.view(np.float32), 1e-6 * abs(wanted).max()
        np.testing.assert_allclose(sums, wanted, atol=atol, equal_nan=False, err_msg=str(instruction))
    name = instructions[0].unit.name
    corrections = sum(x.dtypes.count(dtypes.U8) for x in instructions) if name == "mfma" else 0
    assert assembly.count(f"\tv_{name}_") == len(instructions) + corrections
    assert assembly.count(f"\tv_{name}_scale") == sum(bool(instruction.scaling) for instruction in instructions)


@pytest.mark.parametrize("arch", AMD)
def test_every_decoder_is_exact_for_every_code_and_scale(arch):
    decoders, inputs = [x for x in TARGETS[arch].decoders if x.element.is_float], random_words(256 * 64, 2)
    inputs.view(np.uint8)[:, :4] = np.tile(np.random.default_rng(0).permutation(256).reshape(64, 4), (256, 1))
    inputs.view(np.uint8)[:, 4] = np.arange(256).repeat(64)

    def body(given, made):
        for i, decoder in enumerate(decoders):
            spread, declaration = registers(1)
            form, words = {"scale": decoder.scale, "dtype": decoder.dtype}, made.span(4 * i, 16 // decoder.element.bits)
            yield from (declaration, op("spread_scale", given[1], out=spread[0], **form))
            yield op("decode", given[0], spread[0], out=words, element=decoder.element, **form)

    got, _ = each_thread(arch, inputs, 4 * len(decoders), body)
    for i, decoder in enumerate(decoders):
        count = 32 // decoder.element.bits
        codes = unpacked(inputs[:, :1].copy(), decoder.element)[:, places(decoder.order, 1, count, K)[0][0]]
        wanted = values(codes, decoder.element) * values(inputs[:, 1:] & 255, decoder.scale) * decoder.gain
        if decoder.scale == dtypes.E8M0:  # only such a product can leave the type's range
            wanted = wanted.astype(np.float32).astype(KINDS[decoder.dtype.name]).astype(np.float64)
        codes = unpacked(got[:, 4 * i : 4 * i + count // 2].copy(), decoder.dtype)
        assert_same(values(codes, decoder.dtype), wanted)


@pytest.mark.parametrize("arch", AMD)
def test_narrow_floats_widen_and_round_exactly(arch):
    kinds = *FP8, dtypes.UE4M3, dtypes.E2M1
    steps = [np.unique(values(np.arange(2**dtype.bits), dtype)) for dtype in kinds]
    points = np.concatenate([*steps, *((x[1:] + x[:-1]) / 2 for x in steps), [-0.0, 464, 248, 61440, -1e38, 1e38]])
    near = np.concatenate([points.astype(np.float32).view(np.int32) + step for step in (-1, 0, 1)])
    inputs = random_words(8192, 3)
    inputs[: len(near), 0], inputs[-len(near) :, 1], inputs.view(np.uint8)[:, 8] = near, near, np.arange(8192)

    def body(given, made):
        pair = [call("from_bits", F32, given[i]) for i in range(2)]
        for i, dtype in enumerate(kinds):
            yield Assign(made[2 * i], call(f"pack_{dtype}", I32, *pair * (4 if dtype.bits == 4 else 1)))
            yield Assign(made[2 * i + 1], call("bits", I32, call(f"widen_{dtype}", F32, given[2])))

    got, _ = each_thread(arch, inputs, 2 * len(kinds), body)
    for i, dtype in enumerate(kinds):
        kind, x = KINDS[dtype.name], inputs[:, :2].view(np.float32)
        largest = float(ml_dtypes.finfo(kind).max)
        wanted = np.clip(np.where(np.isnan(x) & (dtype.bits == 4), 6, x), -largest, largest).astype(kind)
        codes = unpacked(got[:, 2 * i, None].copy(), dtype)
        assert_same(codes[:, :2].astype(np.uint8).view(kind).astype(np.float32), wanted.astype(np.float32))
        assert (codes[:, 2:] == (np.tile(codes[:, :2], 3) if dtype.bits == 4 else 0)).all()
        assert_same(got[:, 2 * i + 1].view(np.float32), values(inputs[:, 2] & 2**dtype.bits - 1, dtype))


@pytest.mark.parametrize("arch", AMD)
def test_codes_are_dotted_lanes_are_shuffled_and_buffers_end(arch):
    (dot,), lanes = TARGETS[arch].code_dots, TARGETS[arch].lanes
    masks, sizes, inputs, memory = range(1, lanes), (4, 8, 16), random_words(256, 3), random_words(80)

    def body(given, made):
        spread, declaration = registers(4)
        form = {"element": dot.element, "total": dot.total}
        yield from (declaration, op("spread_codes", given[0], out=spread.span(), **form), Assign(made[0], given[2]))
        yield op("dot_codes", made[0], given[1], spread.span(), out=made[0], **form)
        yield from (op("shuffle_xor", given[0], mask, out=made[mask], type=I32) for mask in masks)
        for i, n in enumerate(sizes):
            yield op("load_buffer", Z, 320, 16 * THREAD, out=made.span(lanes + 4 * i, n // 4), nbytes=n)

    got, assembly = each_thread(arch, inputs, lanes + 12, body, z=memory)
    left, right = (values(unpacked(inputs[:, i, None].copy(), dot.element), dot.element) for i in range(2))
    np.testing.assert_array_equal(got[:, 0], inputs[:, 2] + dot.gain * (left * right).sum(1))
    np.testing.assert_array_equal(got[:, 1:lanes], inputs[np.arange(256)[:, None] ^ masks, 0])
    loaded = np.pad(memory, (0, 4 * lanes - 80)).reshape(lanes, 4)
    np.testing.assert_array_equal(got[:lanes, lanes:], np.hstack([loaded * (np.arange(4) < n // 4) for n in sizes]))
    assert assembly.count("v_dot4") == 2 and assembly.count("\tbuffer_load") == 3


@pytest.mark.parametrize(
    ("arch", "load"),
    [(arch, load) for arch in AMD for load in TARGETS[arch].transposing_loads],
    ids=lambda x: str(x)[:23],
)
def test_transposing_loads_deal_as_their_layouts_say(arch, load):
    lanes, words = TARGETS[arch].lanes, load.width * load.bits // 32
    inputs = random_words(lanes, words)

    def body(given, made):
        yield op("store_shared", 48 * THREAD, given.span(), nbytes=4 * words, type=I32)
        yield op("sync_block")
        yield op("load_transposed", 48 * THREAD, out=made.span(), bits=load.bits, nbytes=4 * words)

    got, _ = each_thread(arch, inputs, words, body)
    first, register = places(load.addressed, lanes, 1, "lane", "reg")
    kind = f"u{load.bits // 8}"
    np.testing.assert_array_equal(got.view(kind)[first + np.arange(load.width), register], inputs.view(kind))


TDM_FORMS = {"clang 22": lambda source: source.replace("#if __has_builtin", "#if 1 //"), "clang 23": None}


@pytest.mark.parametrize(("form", "interval"), [("clang 22", 0), ("clang 23", 32), ("clang 23", 128)])
def test_the_tdm_clips_and_pads(form, interval):
    x, y, z = random_words(9, 11).view(np.int16), np.full((8, 40), -1, np.int16), np.full((32, 4), -1, np.int32)
    words, declaration = registers(4)
    address = 16 * THREAD + (16 * THREAD // interval * 16 if interval else 0)
    box = {"element_bytes": 2, "columns": 32, "rows": 8}
    body = [
        op("tdm_load", 1024, X + 2, 21, 7, Const(22, I64), interval=interval, **box),
        op("tdm_load", 3072, X, 0, 70000, Const(22, I64), interval=interval, **box),
        op("tdm_wait", pending=1),
        declaration,
        op("load_shared", 1024 + address, out=words.span(), nbytes=16, type=I32),
        op("store_global", Z + call("to_i64", I64, 16 * THREAD), words.span(), TRUE, nbytes=16, type=I32),
        op("store_shared", 16 * THREAD, words.span(), nbytes=16, type=I32),
        op("sync_block"),
        op("tdm_store", 0, Y, 70000, 5, Const(40, I64), **box),
        op("tdm_wait", pending=0),
    ]
    run("gfx1250", body, alter=TDM_FORMS[form], x=x, y=y, z=z)
    wanted = np.pad(x[:7, 1:], ((0, 1), (0, 11)))
    np.testing.assert_array_equal(z.view(np.int16).reshape(8, 32), wanted)
    np.testing.assert_array_equal(y, np.pad(wanted[:5], ((0, 3), (0, 8)), constant_values=-1))

    if not interval:
        run("gfx1250", body, alter=lambda source: source.replace("tensorcnt(1)", "tensorcnt(2)"), x=x, y=y, z=z)
        assert (z == -1).all()
        overwrite = op("store_shared", 16 * THREAD, words.span(), nbytes=16, type=I32)
        with pytest.raises(Fault, match="LDS changes"):
            run("gfx1250", [*body[:-1], Assign(words[0], THREAD), overwrite, body[-1]], x=x, y=y, z=z)
