"""AMD's decoders of integer codes, as text on the CPU."""

import numpy as np
import pytest

from tests.hip_cpu.test_instructions import AMD, each_thread, places, unpacked, values
from tests.simulator.programs import op, registers
from tilewright.core import dtypes
from tilewright.ir.hardware import K
from tilewright.targets import TARGETS


@pytest.mark.parametrize("arch", AMD)
def test_every_code_less_every_zero_point_is_exact(arch):
    decoders = [x for x in TARGETS[arch].decoders if not x.element.is_float]
    codes = np.random.default_rng(0).permutation(256).astype(np.uint8).view(np.int32)
    inputs = np.stack(np.broadcast_arrays(codes, np.arange(-128, 256, dtype=np.int32)[:, None]), -1).reshape(-1, 2)

    def body(given, made):
        for i, decoder in enumerate(decoders):
            (spread, declaration), form = registers(1), {"element": decoder.element, "dtype": decoder.dtype}
            yield from (declaration, op("spread_zero", given[1], out=spread[0], **form))
            yield op("center", given[0], spread[0], out=made.span(4 * i, 16 // decoder.element.bits), **form)

    got, _ = each_thread(arch, inputs, 4 * len(decoders), body)
    for i, decoder in enumerate(decoders):
        count = 32 // decoder.element.bits
        own = unpacked(inputs[:, :1].copy(), decoder.element)[:, places(decoder.order, 1, count, K)[0][0]]
        wanted = values(own, decoder.element) - inputs[:, 1:]
        found = values(unpacked(got[:, 4 * i : 4 * i + count // 2].copy(), decoder.dtype), decoder.dtype)
        is_used = inputs[:, 1:] >= dtypes.integer_range(decoder.element)[0]
        is_held = (abs(wanted) <= 256) | (decoder.dtype == dtypes.F16)
        np.testing.assert_array_equal(found[is_used & is_held], wanted[is_used & is_held])
