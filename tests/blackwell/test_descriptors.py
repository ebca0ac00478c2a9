"""Our descriptors equal those of others. The numbers are what Triton 3.9, CUTLASS 4.7's headers and NVIDIA's
block-scaled CuTe DSL example give for the same tiles.
"""

import numpy as np
import pytest

from tests.blackwell.observed import observe

START = 0x3FFF
LEADING = 0x3FFF << 16  # unused by a swizzled K-major tile and by a chunk of scales, and others' values differ

# For each multiply of an iteration.
INSTRUCTIONS = {
    "bf16": [0x08200490] * 4,
    "bf16 wide": [0x08400490] * 4,
    "bf16 N-major": [0x08210490] * 4,
    "bf16 pair": [0x10400490] * 4,
    "fp16": [0x08200010] * 4,
    "e4m3": [0x08200010] * 4,
    "e4m3 by e5m2": [0x08200410] * 4,
    "mxfp8": [0x08A00000, 0x28A00010, 0x48A00020, 0x68A00030],
    "mxfp4": [0x08A00480, 0x48A004A0] * 2,
    "nvfp4 64": [0x08100480] * 4,
    "nvfp4 128": [0x08200480] * 4,
    "nvfp4 192": [0x08300480] * 4,
    "nvfp4 256": [0x08400480] * 4,
    "nvfp4 pair 128": [0x10200480] * 4,
    "nvfp4 pair 256": [0x10400480] * 4,
}


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_instruction_descriptors(name):
    multiplies = observe(name).multiplies
    assert [hex(multiply.instruction) for multiply in multiplies] == list(map(hex, INSTRUCTIONS[name]))
    assert [multiply.adds for multiply in multiplies] == [False, True, True, True]


@pytest.mark.parametrize(
    ("name", "sides", "at_zero", "step", "unused"),
    [
        ("bf16", "ab", 0x4000404000010000, 2, LEADING),
        ("mxfp8", "ab", 0x4000404000010000, 2, LEADING),
        ("nvfp4 256", "ab", 0x4000404000010000, 2, LEADING),
        ("nvfp4 pair 256", "ab", 0x4000404000010000, 2, LEADING),
        ("bf16 64 bytes of K", "ab", 0x8000402000000000, 2, LEADING),
        ("bf16 32 bytes of K", "ab", 0xC000401000000000, 2, LEADING),
        ("bf16 N-major", "b", 0x4000404002000000, 0x80, 0),
    ],
)
def test_operands_descriptors(name, sides, at_zero, step, unused):
    for side in sides:
        ours = [multiply.descriptors[side] for multiply in observe(name).multiplies]
        start = ours[0] & START
        assert start * 16 % 1024 == 0
        assert [hex(x & ~unused) for x in ours] == [
            hex((at_zero & ~unused) + start + step * i) for i in range(len(ours))
        ]


def test_a_trip_of_nvfp4_moves_its_scales_as_nvidias_example_does():
    """There, their columns start at 464."""
    seen = observe("nvfp4 256")
    assert {copy.descriptor & ~(START | LEADING) for copy in seen.copies} == {0x0000400800010000 & ~LEADING}
    origin = min(copy.address for copy in seen.copies) - 464
    by_column = sorted(seen.copies, key=lambda copy: copy.address)
    assert [copy.address - origin for copy in by_column] == list(range(464, 512, 4))
    for copies in by_column[:4], by_column[4:]:
        assert set(np.diff(sorted(copy.descriptor for copy in copies))) == {0x20}
    columns = np.array([list(multiply.scales.values()) for multiply in seen.multiplies]) - origin
    assert columns.tolist() == [[464, 480], [468, 488], [472, 496], [476, 504]]


@pytest.mark.parametrize(("name", "nbytes"), [("nvfp4 256", 55296), ("nvfp4 pair 256", 77824)])
def test_a_trips_barrier_expects_as_many_bytes_as_in_nvidias_example(name, nbytes):
    assert sum(observe(name).expected_bytes) == nbytes
