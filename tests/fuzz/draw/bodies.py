"""Draws the work of one work item. Each entry of `BODIES` has the axes of its grid, those of them whose positions
may have loop bounds of their own, and its weight.
"""

import contextlib
import math

from tests.fuzz.draw.dtypes import BF16, BOOL, BYTES, F16, F32, I32, INTEGERS, name_of
from tests.fuzz.draw.expressions import BINARY, around, leaf, mask, operand, operand_kinds, scaled, unit, zeros
from tests.fuzz.draw.folds import FOLDS, sum_mutations
from tests.fuzz.draw.loops import each, loop
from tests.fuzz.draw.stores import (
    draw_kind,
    finish,
    get,
    merge_mutations,
    note_reload,
    perhaps,
    put,
    store,
    store_converted,
    store_integers,
)
from tests.fuzz.draw.tensors import load, output


def _normalised(draft, text, exponent, depth):
    return scaled(text, -(exponent + int(math.log2(draft.extents[0][depth] + 1)) // 2))


def _accumulate(draft, acc, product, axes):
    forms = (
        lambda: f"{acc} -= {product}",
        lambda: f"{acc} = ({acc} * 2 + {product} * 2) * 0.5",
        lambda: f"{acc} += ({product}) * {leaf(draft, axes)}",
        lambda: f"{acc} = tw.where({mask(draft, axes)}, {acc} + {product}, {acc})",
        lambda: f"{acc} = {product} + {acc}",
    )
    # An infinite factor would give NaN or not, as the signs of the tiles' sums fall.
    with perhaps(draft, 0.04), draft.without("extremes", "non-finite"):
        if draft.chance(0.15):
            draft.write(draft.pick(*forms)())
        else:
            draft.write(f"{acc} += {product}", sum_mutations(acc, product))


@contextlib.contextmanager
def _repeated(draft, acc):
    draft.write(f"weight = {zeros('mn')} + 1" if draft.rows else "weight = 1.0")
    trips = draft.rng.randint("unsafe aliases" in draft.features, 3)  # an overlap is unsafe only if it is read
    if not trips:
        draft.note("empty range")
    with draft.without(*["bounds"] * ("unsafe aliases" in draft.features)), each(draft, "r", trips, trips):
        draft.write("weight = weight * 0.75 + r")
        draft.write(f"{acc} = {acc} * weight")
        yield


def _products(draft):
    draft.has_matrices = True
    form = draft.weighted({"one product": 10, "products in two loops": 2, "shared operand": 3, "repeated product": 1})
    draft.note(form)
    left, right = operand_kinds(draft)
    if draft.aligned and left == right and draft.is_at_least(72, "mn") and draft.is_at_least(256, "k"):
        draft.note(f"large aligned {name_of(left)} product")
    is_unit = form == "products in two loops" or draft.chance(0.1)
    first = zeros("mn") + (f" + {unit(draft, 'mn')}" if is_unit and draft.chance(0.5) else "")
    accs = [draft.name(first), *([draft.name(zeros("mn"))] if form == "shared operand" else [])]
    sums, results = draft.name(zeros("m")) if draft.rows != "n" and draft.chance(0.06) else None, []
    outer = _repeated(draft, accs[0]) if form == "repeated product" else contextlib.nullcontext()
    with outer, perhaps(draft, 0.05), loop(draft, "k"):
        shared, own = draft.rng.sample("mn", 2) if form == "shared operand" else "mn"
        a, i = operand(draft, shared + "k", left, is_unit=is_unit)
        draft.write(f"tile = {a}")
        for acc in accs:
            b, j = operand(draft, own + "k", right, is_unit=is_unit)
            x, y = ("tile", b) if shared == "m" else (b, "tile")
            _accumulate(draft, acc, f"({y} @ {x}.T).T" if draft.chance(0.08) else f"{x} @ {y}.T", "mn")
            results.append(_normalised(draft, acc, i + j, "k"))
        if sums and shared == "m":
            draft.write(f"{sums} += tile.sum(1) * {2.0 ** -(i + 4)}")
        if draft.chance(0.02):
            draft.note("running sum stored on each trip")
            store(draft, results[0], "mn", may_alias=False)
    if form == "products in two loops":
        with loop(draft, "j"):
            a, b = (operand(draft, x, kind, is_unit=True)[0] for x, kind in zip(("mj", "nj"), operand_kinds(draft)))
            _accumulate(draft, accs[0], f"{a} @ {b}.T", "mn")
    text = draft.pick(*BINARY[:3]).format(*results) if results[1:] else results[0]
    finish(draft, f"({text} + {sums}[:, None])" if sums else text, "mn")


def _one_product(draft, depth):
    draft.has_matrices = True
    (a, i), (b, j) = (operand(draft, axis + depth, kind) for axis, kind in zip("mn", operand_kinds(draft)))
    return _normalised(draft, f"({a} @ {b}.T)", i + j, depth)


def _whole_product(draft):
    finish(draft, _one_product(draft, "d"), "mn")


def _split_product(draft):
    """The depth is one of the grid's axes."""
    text, place = _one_product(draft, "k"), output(draft, "mn", F32, is_read=True, may_turn=False)
    target, draft.merges_floats = f"{place.tensor}.at{place.index}", True
    mutations = merge_mutations(target, "add", text) | {"store for a merge": place.assignment(text)}
    draft.write(f"{target}.add({text})", mutations)


def _bytes(draft, axes):
    place, _ = load(draft, axes, draft.pick(*BYTES), role="operand", is_wild=draft.chance(0.3))
    draft.operands.append(place.name)
    if draft.chance(0.2):
        return f"tw.where({mask(draft, axes)}, {place} - 3, 1).to({draft.pick(*BYTES)})"
    return str(place)


def _integer_products(draft):
    draft.has_matrices, depth = True, draft.pick(*"kkkd")
    draft.write("acc = tw.full(m, n, value=0)")
    with loop(draft, "k") if depth == "k" else contextlib.nullcontext():
        draft.write(
            f"acc {draft.pick('+=', '+=', '+=', '-=')} {_bytes(draft, 'm' + depth)} @ {_bytes(draft, 'n' + depth)}.T"
        )
    if draft.chance(0.5):
        draft.write(output(draft, "mn", I32).assignment("acc"))
    finish(draft, _normalised(draft, "acc", 14, depth), "mn")


def _products_of_several_axes(draft):
    """The rows are m's and those of a short axis: a whole one, as packed heads are, or one of the grid's."""
    draft.has_matrices, short, length = True, "j" if "j" in draft.grid else "d", draft.pick(2, 3, 4, 4, 8, 8, 9, 16)
    draft.limit("mn", 128)
    for extents in draft.extents:
        extents[short] = length
    rows, kinds = draft.pick(f"m{short}", f"{short}m"), operand_kinds(draft)
    kinds = [kind if kind not in (*INTEGERS, BOOL) else BF16 for kind in kinds]
    draft.write(f"acc = {zeros(rows + 'n')}")
    with draft.without("non-finite"), loop(draft, "k"):
        a, i = load(draft, rows + "k", kinds[0], role="operand")
        b, j = operand(draft, "nk", kinds[1])
        draft.write(f"acc += {a} @ {b}.T")
    text = _normalised(draft, "acc", i + j, "k")
    if draft.chance(0.4):
        text = f"tw.maximum({text}, {unit(draft, 'n')})"
    put(draft, output(draft, rows + "n", draft.pick(F32, BF16, F16)), text)
    if short == "d" and draft.chance(0.4):
        finish(draft, f"{text}.{draft.pick('sum', 'max')}({rows.index('d')})", "mn")


def _elementwise(draft):
    finish(draft, unit(draft, "mn", operand_kinds(draft)[0]), "mn")


def _conversions(draft):
    for _ in range(draft.rng.randint(2, 4)):
        draft.pick(store_converted, store_converted, store_integers)(draft, None, "mn")


def _fold(draft):
    name = draft.weighted({name: weight for name, (_, weight) in FOLDS.items()})
    draft.note(name)
    finish(draft, FOLDS[name][0](draft), "m")


def _whole_rows(draft):
    if not draft.is_small and not draft.chunks and draft.chance(0.7):
        width = draft.pick(256, 1024, 4096) if draft.aligned else draft.pick(130, 250, 1000, 3001)
        for extents in draft.extents:
            extents["d"], extents["m"] = width, extents["m"] % 23
        draft.features -= {"formats", "reloads"}  # a block of many such rows fits no chip
    row = draft.name(unit(draft, "md", operand_kinds(draft)[0]), "md")
    summary = draft.name(f"{around(draft, row, 'md')}.{draft.pick('sum(1) / D', 'max(1)', 'min(1)')}", "m")
    finish(draft, draft.pick(*BINARY).format(row, f"{summary}[:, None]"), "md")
    if draft.chance(0.3):
        store(draft, summary, "m")


def _merge_a_product_over_rows(draft, half):
    """As in attention's backward pass."""
    draft.note("merged product over rows")
    with draft.without("non-finite"):
        rows, _ = operand(draft, "me", half)
    place, draft.merges_floats = output(draft, "je", F32, is_read=True, may_turn=False), True
    draft.write(f"{place.tensor}.at{place.index}.add(score.to({half}).T @ {rows})")


def _chained_products(draft):
    """One product feeds another, as in attention."""
    draft.has_matrices, (left, right), half = True, operand_kinds(draft), draft.pick(BF16, F16)
    draft.write(f"query = {operand(draft, 'md', left, is_unit=True)[0]}")
    draft.write(f"acc, total = {zeros('me')}, {zeros('m')}")
    is_spilled = draft.chance(0.5, "reloads")
    with loop(draft, "j", "J" if is_spilled else None):
        score = _normalised(draft, f"(query @ {operand(draft, 'jd', right, is_unit=True)[0]}.T)", 0, "d")
        draft.write(f"score = {around(draft, score, 'mj')}")
        if is_spilled:
            put(draft, place := output(draft, "mj", draw_kind(draft, "mj")), "score")
            note_reload(draft, place, "reload as an operand")
            draft.write(f"score = {get(place)}")
        draft.write("total += score.sum(1)")
        value, _ = operand(draft, "je", half)
        _accumulate(draft, "acc", f"score{f'.to({half})' * draft.chance(0.85)} @ {value}", "me")
        if draft.chance(0.25):
            _merge_a_product_over_rows(draft, half)
    finish(draft, _normalised(draft, "(acc + total[:, None])" if draft.chance(0.5) else "acc", 0, "j"), "me")


BODIES = {
    "products": (_products, "mn", "mmn", 11),
    "product over a whole axis": (_whole_product, "mn", "", 1),
    "split product": (_split_product, "mnk", "", 1),
    "integer products": (_integer_products, "mn", "mmn", 2),
    "rows with a whole axis": (_products_of_several_axes, "mn", "m", 1),
    "rows of two tiles": (_products_of_several_axes, "mjn", "m", 1),
    "elementwise": (_elementwise, "mn", "", 4),
    "conversions": (_conversions, "mn", "", 2),
    "fold": (_fold, "m", "m", 10),
    "whole rows": (_whole_rows, "m", "", 4),
    "chained products": (_chained_products, "m", "m", 3),
}
