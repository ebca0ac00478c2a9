"""Run as a script: prints, as JSON, the layouts that CuTe DSL's own helpers give to the tiles described on stdin.

A layout is printed as its shape and its strides. Tensor memory addresses are `lane << 16 | column`, times four where
they count bytes.
"""

import json
import sys

import cutlass
from cutlass import cute
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05
from cutlass.utils import blackwell_helpers, blockscaled_layout

TYPES = {
    "f16": cutlass.Float16,
    "bf16": cutlass.BFloat16,
    "e4m3": cutlass.Float8E4M3FN,
    "e5m2": cutlass.Float8E5M2,
    "e2m1": cutlass.Float4E2M1FN,
    "ue4m3": cutlass.Float8E4M3FN,
    "e8m0": cutlass.Float8E8M0FNU,
}


def plain(layout):
    return layout.shape, layout.stride


def layouts(tile, element, scale, block, transposed):
    element, found = TYPES[element], {}
    majors = [OperandMajorMode.MN if side in transposed else OperandMajorMode.K for side in "ab"]
    form = tcgen05.CtaGroup.TWO if tile[0] == 256 else tcgen05.CtaGroup.ONE, tuple(tile[:2])
    if scale:
        mma = blackwell_helpers.make_blockscaled_trivial_tiled_mma(
            element, element, *majors, TYPES[scale], block, *form
        )
    else:
        mma = blackwell_helpers.make_trivial_tiled_mma(element, element, *majors, cutlass.Float32, *form)
    for side in "ab":
        shared = getattr(blackwell_helpers, f"make_smem_layout_{side}")(mma, tuple(tile), element, 1)
        swizzle = shared.inner.num_bits, shared.inner.num_base, shared.inner.num_shift
        found[side] = {"shared": plain(shared.outer), "swizzle": swizzle}
        if scale:
            staged = getattr(blockscaled_layout, f"make_smem_layout_sf{side}")(mma, tuple(tile), block, 1)
            stage = cute.slice_(staged, (None, None, None, 0))
            tensor = getattr(blockscaled_layout, f"make_tmem_layout_sf{side}")(mma, tuple(tile), block, stage)
            found[side] |= {"shared_scales": plain(stage), "tensor_scales": plain(tensor)}
    acc = mma.make_fragment_C(mma.partition_shape_C(tuple(tile[:2])))[(None, None), 0, 0]
    return found | {"acc": plain(acc.layout)}


def load(count):
    """For a thread and a register of 16x256b: which of the 16 lanes, times `8 * count`, plus which column."""
    atom = cute.make_copy_atom(tcgen05.Ld16x256bOp(tcgen05.Repetition(count)), cutlass.Float32)
    return plain(atom.layout_dst_tv)


def report(tiles):
    loads = {count: load(count) for count in (1, 2, 4, 8, 16, 32)}
    print(json.dumps({"tiles": {name: layouts(**tile) for name, tile in tiles.items()}, "loads": loads}))


@cute.jit
def main():
    """Layouts exist only while a function is traced."""
    report(json.load(sys.stdin))


if __name__ == "__main__":
    cute.compile(main, options="--gpu-arch sm_100a")
