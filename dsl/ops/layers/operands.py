"""Quantizes a layer's operands and multiplies them.

A scale that spans a cut between processes comes from their common amax, so a shard gets the codes that the whole would.
"""

import torch

import tilewright as tw
from tilewright.core.formats import FP8, WHOLE
from tilewright.core.shuffles import ROW_MAJOR
from tilewright.ops import cast_kernels as kernels
from tilewright.ops.activations import Fusion, if_finite
from tilewright.ops.casts import FP8_PER_ROW, FP8_PER_TENSOR, quantize
from tilewright.ops.custom import custom_op, without_e8m0
from tilewright.ops.layers.sharding import Split
from tilewright.ops.products import gemm
from tilewright.ops.scaled_products import scaled_mm
from tilewright.scaled import _assemble

ROWS, COLUMNS = -1, -2
_PROMOTED = 128  # from this length on, Hopper's FP8 instruction can sum a block by itself


@tw.kernel
def measure_lines(x: tw.Tensor, by_row: tw.Tensor, by_column: tw.Tensor, sums: tw.Tensor | None) -> None:
    for m, n in tw.grid(*x.shape):
        v = x[m, n].to(torch.float32)
        by_row.at[m].max(abs(v).max(1))
        by_column.at[n].max(abs(v).max(0))
        if sums is not None:
            sums.at[n].add(v.sum(0))


@tw.kernel
def line_scales(amaxes: tw.Tensor, multipliers: tw.Tensor, scales: tw.Tensor, *, element: torch.dtype) -> None:
    for i in tw.grid(amaxes.shape[0]):
        multipliers[i] = factor = kernels.multiplier(amaxes[i], element)
        scales[i] = 1 / factor


@tw.kernel
def cast_lines(
    x: tw.Tensor, of_rows: tw.Tensor, of_columns: tw.Tensor, by_row: tw.Tensor | None, by_column: tw.Tensor | None
) -> None:
    for m, n in tw.grid(*x.shape):
        v = x[m, n].to(torch.float32)
        if by_row is not None:
            by_row[m, n] = if_finite(v * of_rows[m][:, None], v)
        if by_column is not None:
            by_column[m, n] = if_finite(v * of_columns[n][None, :], v)


@tw.kernel
def widen(exponents: tw.Tensor, scales: tw.Tensor) -> None:
    """From the bytes of e8m0, whose 0 is a subnormal of fp32 and whose 255 is NaN."""
    for m, n in tw.grid(*scales.shape):
        e = exponents[m, n].to(torch.int32)
        scales[m, n] = ((e << 23) | tw.where((e == 0) | (e == 255), 1 << 22, 0)).view(torch.float32)


@custom_op("tilewright::line_amaxes", mutates=["dbias"])
def _line_amaxes(x: torch.Tensor, dbias: torch.Tensor | None) -> torch.Tensor:
    """Of each column, and then of each row."""
    rows, columns = x.shape
    amaxes = x.new_zeros(columns + rows, dtype=torch.float32)
    sums = None if dbias is None else x.new_zeros(columns, dtype=torch.float32)
    measure_lines(x, amaxes[columns:], amaxes[:columns], sums)
    if dbias is not None and sums is not None:
        kernels.convert(sums[None], dbias[None])
    return amaxes


@custom_op("tilewright::cast_lines")
def _cast_lines(
    x: torch.Tensor, amaxes: torch.Tensor, element: torch.dtype, by_row: bool, by_column: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Codes by row, transposed codes by column, and a scale for each amax. Codes that aren't wanted are empty."""
    (rows, columns), multipliers, scales = x.shape, torch.empty_like(amaxes), torch.empty_like(amaxes)
    codes = x.new_empty((rows, columns) if by_row else 0, dtype=element)
    transposed = x.new_empty((columns, rows) if by_column else 0, dtype=element)
    line_scales(amaxes, multipliers, scales, element=element)
    results = codes if by_row else None, transposed.T if by_column else None
    cast_lines(x, multipliers[columns:], multipliers[:columns], *results)
    return codes, transposed, scales


@custom_op("tilewright::amaxes")
def _amaxes(x: torch.Tensor, hadamard: bool) -> torch.Tensor:
    """Before the transform, and after it if there is one."""
    amaxes, h = x.new_zeros(1 + hadamard, dtype=torch.float32), x.new_empty(16, 16) if hadamard else None
    if hadamard:
        kernels.hadamard_matrix(h, None)
    kernels.measure(x, None, amaxes[:1], h, amaxes[1:] if hadamard else None, fusion=Fusion(), rounds=True)
    return amaxes


@custom_op("tilewright::widened")
def _widened(exponents: torch.Tensor) -> torch.Tensor:
    scales = torch.empty_like(exponents, dtype=torch.float32)
    widen(exponents, scales)
    return scales


def with_fp32_scales(q: tw.Scaled) -> tw.Scaled:
    """The same values. With long blocks, fp32 scales let a matmul take FP8 as it is, and e8m0 has it decoded first."""
    form = q.format
    if form.scale != torch.float8_e8m0fnu or form.element not in FP8 or form.block[1] < _PROMOTED:
        return q
    wide = tw.Format(form.element, torch.float32, form.block)
    return _assemble((q.data, _widened(without_e8m0(q.scales)), *q._parts[2:]), (wide, *q._description[1:]))


def cast(
    x: torch.Tensor,
    form: tw.Format,
    axes: tuple[int, ...],
    split: Split | None,
    *,
    hadamard: bool = False,
    seed: torch.Tensor | None = None,
    dbias: torch.Tensor | None = None,
) -> dict[int, tw.Scaled]:
    """The matrix x for each of `axes`, which are in the order ROWS, COLUMNS. That for COLUMNS is transposed."""
    if form.block == FP8_PER_ROW.block and (split is not None or COLUMNS in axes):
        return _by_lines(x, form, axes, split, dbias)
    hadamard, amax = hadamard and COLUMNS in axes, None
    if split is not None and (form.block == FP8_PER_TENSOR.block or form.scale in FP8):
        amax = split.largest(_amaxes(x, hadamard))[-len(axes) :]
    transpose = form.block[1] >= _PROMOTED  # that instruction reads only along K
    results = quantize(x, form, axis=axes, transpose=transpose, hadamard=hadamard, amax=amax, seed=seed, dbias=dbias)
    return {d: with_fp32_scales(q if d == ROWS else q.T) for d, q in zip(axes, results)}


def _by_lines(
    x: torch.Tensor, form: tw.Format, axes: tuple[int, ...], split: Split | None, dbias: torch.Tensor | None
) -> dict[int, tw.Scaled]:
    """Both ways in two reads of whole tiles, where `quantize` reads each row twice and then each column."""
    amaxes, columns = _line_amaxes(x, dbias), x.shape[1]
    if split is not None and (COLUMNS, ROWS)[split.dim] in axes:
        shared = amaxes[columns:] if split.dim else amaxes[:columns]
        shared.copy_(split.largest(shared))
    codes, transposed, scales = _cast_lines(x, amaxes, form.element, ROWS in axes, COLUMNS in axes)
    parts = {ROWS: (codes, scales[columns:, None]), COLUMNS: (transposed, scales[:columns, None])}
    return {d: matrix(*parts[d], None, form) for d in axes}


def matrix(data: torch.Tensor, scales: torch.Tensor, amax: torch.Tensor | None, form: tw.Format) -> tw.Scaled:
    """Of parts that are known to fit. Dynamo can't trace `tw.Scaled`'s checks in a backward pass."""
    return _assemble((data, scales, None, amax, None, None), (form, 1, ROW_MAJOR, ROW_MAJOR))


def multiply(a: torch.Tensor | tw.Scaled, b: tw.Scaled, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """a @ b.T + bias. Where both are FP8 with a scale for each whole row, those apply once, after the sum."""
    if isinstance(a, tw.Scaled) and _has_row_scales(a) and _has_row_scales(b):
        (left, of_left), (right, of_right) = [(q.data.view(q.format.element), q.scales[:, :1]) for q in (a, b)]
        return scaled_mm(left, right.T, of_left, of_right.T, bias, out_dtype=dtype)
    return _product(a, b, bias, dtype)


@custom_op("tilewright::product")
def _product(a: torch.Tensor | tw.Scaled, b: tw.Scaled, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """It writes to no argument, as `gemm` does, since torch can't load an exported program in which one is written."""
    c = b.data.new_empty((a.shape[0], b.shape[0]), dtype=dtype)
    gemm(a, b, c, bias=bias)
    return c


def _has_row_scales(q: tw.Scaled) -> bool:
    form, is_bare = q.format, q.global_scale is None and q.axis == 1 and q.data_layout == ROW_MAJOR
    return (
        is_bare and form.element in FP8 and form.scale == torch.float32 and form.block in ((1, WHOLE), (WHOLE, WHOLE))
    )
