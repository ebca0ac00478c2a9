"""Every element lies where CuTe DSL's own helpers put it: in shared memory, in tensor memory, and after a load."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.blackwell.observed import BF16, CASES, E4M3, F16, observe

TYPES = {
    BF16: ("bf16", None),
    F16: ("f16", None),
    E4M3: ("e4m3", None),
    tw.MXFP8: ("e4m3", "e8m0"),
    tw.MXFP4: ("e2m1", "e8m0"),
    tw.NVFP4: ("e2m1", "ue4m3"),
}
SCALED = [name for name, case in CASES.items() if isinstance(case.kind, tw.Format)]


@pytest.fixture(scope="module")
def theirs():
    tiles = {
        name: {
            "tile": (case.m, case.n, case.k),
            **dict(zip(("element", "scale"), TYPES[case.kind])),
            "block": case.kind.block[1] if name in SCALED else None,
            "transposed": case.transposed,
        }
        for name, case in CASES.items()
    }
    command = [sys.executable, "-P", Path(__file__).with_name("cute_layouts.py")]
    return json.loads(subprocess.check_output(command, input=json.dumps(tiles), text=True))


def offsets(layout, *path):
    """A CuTe layout's value at each of its indices, or that of the mode at `path`. The first mode counts fastest."""
    shape, stride = layout
    for mode in path:
        shape, stride = shape[mode], stride[mode]
    if isinstance(shape, int):
        return np.arange(shape) * stride
    values = np.zeros(1, int)
    for mode in zip(shape, stride, strict=True):
        values = np.add.outer(offsets(mode), values).ravel()
    return values


def by_row_and_depth(layout):
    """Of a tile whose modes are one instruction's rows and K, one repeat of the rows, and the instructions."""
    return np.add.outer(offsets(layout, 0, 0), np.add.outer(offsets(layout, 2), offsets(layout, 0, 1)).ravel())


def start(descriptor):
    return (descriptor & 0x3FFF) * 16


@pytest.mark.parametrize("name", CASES)
def test_operands_in_shared_memory(name, theirs):
    seen, case = observe(name), CASES[name]
    first, bits = seen.multiplies[0], 8 * 32 * len(seen.multiplies) // case.k
    for side, codes in seen.codes.items():
        layouts = theirs["tiles"][name][side]
        count, base, shift = layouts["swizzle"]
        byte, bit = np.divmod(8 * start(first.descriptors[side]) + bits * by_row_and_depth(layouts["shared"]), 8)
        byte ^= (byte >> shift) & (2**count - 1 << base)
        for shared, rows in zip(first.shared, np.split(codes, case.blocks), strict=True):
            found = shared.view("u2")[byte // 2] if bits == 16 else shared[byte] >> bit & 2**bits - 1
            np.testing.assert_array_equal(found, rows)
        steps = [start(multiply.descriptors[side]) - start(first.descriptors[side]) for multiply in seen.multiplies]
        assert steps == (offsets(layouts["shared"], 2) * bits // 8).tolist()


def held_scales(seen, case, side):
    """For each block, the scale of each element. Both blocks of a pair have all of b's."""
    each = seen.scales[side].repeat(case.kind.block[1], 1)
    return np.split(each, case.blocks) if side == "a" else [each] * case.blocks


@pytest.mark.parametrize("name", SCALED)
def test_scales_in_shared_memory(name, theirs):
    """Each chunk of 512 bytes has a copy of its own, to four columns, so the order of the chunks is free."""
    seen, case = observe(name), CASES[name]
    first, sources = seen.multiplies[0], {copy.address: start(copy.descriptor) for copy in seen.copies}
    for side, address in first.scales.items():
        layouts = theirs["tiles"][name][side]
        within = by_row_and_depth(layouts["shared_scales"]) % 512
        columns = address + by_row_and_depth(layouts["tensor_scales"])[: len(within)] % (4 << 16) // 16 * 4
        places = np.vectorize(sources.__getitem__)(columns) + within
        for shared, scales in zip(first.shared, held_scales(seen, case, side), strict=True):
            np.testing.assert_array_equal(shared[places[: len(scales)]], scales)


@pytest.mark.parametrize("name", SCALED)
def test_scales_in_tensor_memory(name, theirs):
    """CuTe's rows run on through four replicas. An instruction descriptor gives the byte within a column."""
    seen, case = observe(name), CASES[name]
    for side, id_bit in ("a", 29), ("b", 4):
        layout = theirs["tiles"][name][side]["tensor_scales"]
        one = np.add.outer(offsets(layout, 0, 0), offsets(layout, 0, 1))
        starts = [4 * multiply.scales[side] + (multiply.instruction >> id_bit & 3) for multiply in seen.multiplies]
        assert [x - starts[0] for x in starts] == offsets(layout, 2).tolist()
        for step, multiply in enumerate(seen.multiplies):
            lane, byte = np.divmod(starts[step] + one.reshape(4, -1, one.shape[1]), 4 << 16)
            for tensor, scales in zip(multiply.tensor, held_scales(seen, case, side), strict=True):
                found = tensor.reshape(128, -1)[lane, byte][:, : len(scales)]
                np.testing.assert_array_equal(found, [np.split(scales, len(starts), 1)[step]] * 4)


def assert_sums(found, seen, rows, columns):
    assert (abs(found - seen.product[rows, columns]) <= 2**-19 * seen.magnitude[rows, columns]).all()


@pytest.mark.parametrize("name", CASES)
def test_sums_in_tensor_memory(name, theirs):
    seen, layout = observe(name), theirs["tiles"][name]["acc"]
    last = seen.multiplies[-1]
    lane, column = np.divmod(last.acc + np.add.outer(offsets(layout, 0), offsets(layout, 1)), 1 << 16)
    found = np.concatenate([tensor.view(np.float32)[lane, column, 0] for tensor in last.tensor])
    assert_sums(found, seen, slice(None), slice(None))


@pytest.mark.parametrize("name", CASES)
def test_sums_in_registers(name, theirs):
    seen = observe(name)
    loaded = np.zeros(seen.product.shape, bool)
    for load in seen.loads:
        count = len(load.words) // 4
        layout = theirs["loads"][str(count)]
        down, across = np.divmod(np.add.outer(offsets(layout, 1), offsets(layout, 0)), 8 * count)
        lane, column = divmod(load.address - seen.multiplies[0].acc, 1 << 16)
        place = 128 * load.block + lane + down, column + across
        assert_sums(load.words, seen, *place)
        loaded[place] = True
    assert loaded.all()
