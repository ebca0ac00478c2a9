"""Draws loops that carry a reduction from tile to tile, each with the slips that would tie its result to their size.

Each entry of `FOLDS` writes a loop over k, in a grid over m, and gives the text of a result near 1 for each row.
"""

import contextlib

from tests.fuzz.draw.dtypes import BF16, BYTES, F16, F32, FP8, I32, I64
from tests.fuzz.draw.expressions import around, condition, operand, operand_kinds, unit, wide_integers, zeros
from tests.fuzz.draw.loops import each, loop
from tests.fuzz.draw.stores import branch, draw_kind, get, merge, note_reload, perhaps, put, scatter, store
from tests.fuzz.draw.tensors import load, output


def sum_mutations(total, term):
    """Of `total += term`, where `term` sums over one tile."""
    return {
        "forgotten +=": f"{total} = {term}",
        "term added on each trip": f"{total} += {term} + 1.0",
        "factor applied on each trip": f"{total} = {total} * 0.5 + {term}",
        "nonlinear function before a fold": f"{total} += abs({term})",
        "nonlinear function of a running sum": f"{total} = tw.maximum({total} + {term}, 0.0)",
        "sums folded by maximum": f"{total} = tw.maximum({total}, {term})",
    }


def _tile(draft):
    draft.write(f"tile = {operand(draft, 'mk', operand_kinds(draft)[0], is_unit=True)[0]}")


def _sum_and_extreme(draft):
    draft.write("total, top = tw.zeros(m), tw.full(m, value=-8.0)")
    with loop(draft, "k"):
        _tile(draft)
        term, extreme = f"{around(draft, 'tile', 'mk')}.sum(1)", f"-{around(draft, 'tile', 'mk')}.T.min(0)"
        draft.write(f"total += {term}", sum_mutations("total", term))
        mutations = {"forgotten maximum": f"top = {extreme}", "maxima folded by +": f"top += {extreme}"}
        draft.write(f"top = tw.maximum(top, {extreme})", mutations)
    return "(total * 0.125 + top * 0.125)"


def _matrix_by_vector(draft):
    draft.write("total = tw.zeros(m)")
    with loop(draft, "k"):
        _tile(draft)
        with draft.without(*["non-finite"] * bool(draft.rows)):
            vector, _ = load(draft, "k")
        term = draft.pick(f"tile @ {vector}", f"{vector} @ tile.T")
        draft.write(f"total += {term}", sum_mutations("total", term))
    return "(total * 0.125)"


def _norm(draft):
    draft.write("total = 0")
    with loop(draft, "k"):
        _tile(draft)
        mutations = {
            "mean of each tile": "total += (tile * tile).sum(1) / (k.index >= 0).sum()",
            "root of each tile": "total += tw.sqrt((tile * tile).sum(1))",
        }
        draft.write("total += (tile * tile).sum(1) / (K + 1)", mutations)
    return "tw.sqrt(total + tw.zeros(m) + 0.5)"


def _online_softmax(draft):
    draft.write("total, top = tw.zeros(m), tw.full(m, value=-8.0)")
    with loop(draft, "k"):
        _tile(draft)
        draft.write("higher = tw.maximum(top, tile.max(1))")
        terms = "tw.exp(tile - higher[:, None]).sum(1)"
        draft.write(f"total = total * tw.exp(top - higher) + {terms}", {"softmax not rescaled": f"total += {terms}"})
        draft.write("top = higher")
    return "(total * 0.125 + top * 0.125)"


def _welford(draft):
    draft.write("count, mean, squares = 0.0, tw.zeros(m), tw.zeros(m)")
    with draft.without("non-finite"), loop(draft, "k"):
        _tile(draft)
        draft.write("size = (tw.zeros(k) + 1).sum()")
        draft.write("own = tile.sum(1) / size")
        draft.write("step, share = own - mean, size / (count + size)")
        own = "squares += ((tile - own[:, None]) ** 2).sum(1)"
        draft.write(f"{own} + step * step * count * share", {"Welford with no correction": own})
        draft.write("mean += step * share")
        draft.write("count += size", {"trips counted": "count += 1"})
    return "(mean + squares / (count + 1))"


def _running_argmax(draft):
    draft.write("best, chosen = tw.full(m, value=-1e30), tw.full(m, value=0)")
    with draft.without("non-finite"), loop(draft, "k"):
        draft.write(f"tile = {load(draft, 'mk', draft.pick(BF16, F16, F32))[0]}")
        draft.write("top = tile.max(1)")
        first = "first = tw.where(tile == top[:, None], k.index[None, :], 2**30).min(1)"
        draft.write(first, {"position within a tile": f"{first} - k.index.min()"})
        draft.write("chosen = tw.where(top > best, first, chosen)", {"last tile's argmax": "chosen = first"})
        draft.write("best = tw.maximum(best, top)")
    return "(chosen * 0.015625)"


def _running_position(draft):
    function, better, worst = draft.pick(("max", ">", -1e30), ("min", "<", 1e30))
    draft.note(f"arg{function} along a loop")
    draft.write(f"best, chosen = tw.full(m, value={worst}), tw.full(m, value=-1)")
    with loop(draft, "k"):
        draft.write(f"tile = {load(draft, 'mk', draft.pick(BF16, F32, *FP8, *BYTES))[0]}")
        draft.write(f"chosen = tw.where(tile.{function}(1) {better} best, tile.arg{function}(1), chosen)")
        draft.write(f"best = tw.{function}imum(best, tile.{function}(1))")
    return "(chosen * 0.015625)"


def _shared_vector(draft):
    """What is reduced lacks the rows' axis. It gains it if they have bounds."""
    draft.write("total, top, count = tw.zeros(m), tw.full(m, value=-8.0), 0")
    with loop(draft, "k"):
        draft.write(f"vector = {unit(draft, 'k')}")
        draft.write(f"total += {draft.pick('vector.sum()', 'vector[None, :].sum(1)', 'abs(vector).sum(0)')}")
        draft.write("top = tw.maximum(top, vector.max())")
        draft.write("count += (k.index % 3 > 0).sum()")
    return "(total * 0.125 + top * 0.125 + count * 0.015625)"


def _running_sums(draft):
    draft.write("total = tw.zeros(m)")
    with loop(draft, "k"):
        _tile(draft)
        draft.note(f"cumsum along {'chunks' if 'k' in draft.chunks else 'a loop'}")
        draft.note(*["cumsum along a loop with bounds for each row"] * bool(draft.rows))
        is_guarded = draft.chance(0.3)
        with draft.block(f"if {condition(draft)}:") if is_guarded else contextlib.nullcontext():
            draft.note(*["cumsum under a branch"] * is_guarded)
            draft.write(f"tile = {draft.pick('tile.cumsum(1)', 'tile.T.cumsum(0).T')} * 0.125")
        store(draft, around(draft, "tile", "mk"), "mk", may_alias=False)
        if draft.chance(0.4):
            draft.note("cumsum of integers")
            draft.write(output(draft, "mk", draft.pick(I32, I64)).assignment(f"{wide_integers(draft, 'mk')}.cumsum(1)"))
        draft.write(draft.pick("total += tile.sum(1) * 0.125", "total = tw.maximum(total, tile.max(1))"))
    return "total"


def _effects(draft):
    """Stores and merges on each trip."""
    draft.write("total = tw.zeros(m)")
    with loop(draft, "k"):
        _tile(draft)
        if draft.chance(0.2):
            branch(draft, "tile", "mk")
        for effect in draft.rng.choices((merge, merge, scatter, store), k=draft.pick(1, 2)):
            draft.note(*[f"{effect.__name__} under bounds for each row"] * bool(draft.rows))
            effect(draft, "tile", "mk")
        draft.write("total += tile.sum(1) * 0.125")
    return "total"


def _recurrence(draft):
    for extents in draft.extents:
        extents["k"] = extents["k"] % 13 + 8
    draft.write("state, steps = tw.zeros(m), tw.full(m, value=0)")
    with each(draft, "k", "K", draft.extents[0]["k"]):
        draft.write(f"state = state * 0.5 + {unit(draft, 'mk')}")
        draft.write(draft.pick("steps += 1", "steps = steps * 3 % 7 + k", "steps = tw.full(m, value=k)"))
        with perhaps(draft, 0.1):
            put(draft, output(draft, "mk", draft.pick(F32, BF16, I32)), "state")
    return "(state + steps * 0.125)"


def _nested_loops(draft):
    draft.limit("kj", 80)
    draft.write("total = tw.zeros(m)")
    with loop(draft, "j"):
        draft.write(f"weights, inner = {unit(draft, 'mj', BF16)}, {zeros('m')}")
        with loop(draft, "k"):
            _tile(draft)
            draft.write(draft.pick("inner += tile.sum(1) * 0.125", "inner = tw.maximum(inner, tile.max(1))"))
        draft.write("total += (weights * inner[:, None]).sum(1) * 0.125")
    return "total"


def _integer_fold(draft):
    draft.write("folded = tw.full(m, value=0)")
    with loop(draft, "k"):
        forms = ("folded += {}.sum(1)", "folded = tw.maximum(folded, {}.max(1))", "folded += ({} > 0).sum(1)")
        draft.write(draft.pick(*forms).format(f"({wide_integers(draft, 'mk')} + tw.full(m, k, value=0))"))
    return "(folded % 1021 * 0.001953125)"


def _sum_in_memory(draft):

    with loop(draft, "k"):
        _tile(draft)
        place = output(draft, "m", F32, is_read=True, is_direct=True)
        term = "tile.sum(1) * 0.125"
        line = draft.pick(f"{place} += {term}", f"{place.tensor}.at{place.index}.add({term})")
        draft.write(line, {"store that lacks the loop's axis": f"{place} = {term}"})
    return str(place)


def _two_passes(draft):
    """The second loop reads what the first stored, in tiles of another size."""
    for extents in draft.extents:
        extents["j"] = extents["k"]
    draft.write("total = tw.zeros(m)")
    with loop(draft, "k", "K"):
        _tile(draft)
        place = output(draft, "mk", draw_kind(draft, "mk"), is_direct=True)
        put(draft, place, "tile")
        line = "total += abs(tile).sum(1) * 0.015625"
        draft.write(line, {"running sum stored": f"{line}\n{place.assignment('tile + total[:, None]')}"})
    note_reload(draft, place, "reload in a later loop")
    draft.sizes["j"] = draft.sizes["k"]
    with loop(draft, "j", "J"):
        text = f"({get(place.with_entry('k', 'j'))} / (total[:, None] + 1))"
        store(draft, text, "mj", may_alias=False)
    return "total"


def _scale_rows(draft):
    """The second loop loads the input again, and may write over it."""
    draft.write("top = tw.zeros(m)")
    with loop(draft, "k", "K"):
        tile = unit(draft, "mk")
        draft.write(f"top = tw.maximum(top, abs({tile}).max(1))")
    with loop(draft, "k", "K"):
        store(draft, f"({tile} / (top[:, None] + 1))", "mk")
    return "top"


def _chunks(draft):
    """What would depend on a tile's size is right on a chunk."""
    draft.write("total = tw.zeros(m)")
    with loop(draft, "k", is_cut=True):
        _tile(draft)
        draft.write("total = total * 0.5 + tw.sqrt((tile * tile).sum(1) * 0.0625 + 0.5) + c * 0.125")
        put(
            draft,
            output(draft, "mk", draft.pick(F32, BF16)),
            around(draft, "(tile - tile.max(1, keepdims=True))", "mk"),
        )
    return "total"


FOLDS = {
    "sum and extreme": (_sum_and_extreme, 3),
    "matrix by vector": (_matrix_by_vector, 4),
    "norm": (_norm, 2),
    "online softmax": (_online_softmax, 2),
    "Welford": (_welford, 1),
    "running argmax": (_running_argmax, 1),
    "running position": (_running_position, 1),
    "shared vector": (_shared_vector, 1),
    "running sums": (_running_sums, 3),
    "effects in a loop": (_effects, 4),
    "recurrence": (_recurrence, 3),
    "nested loops": (_nested_loops, 1),
    "integer fold": (_integer_fold, 1),
    "sum in memory": (_sum_in_memory, 1),
    "chunks": (_chunks, 1),
    "two passes": (_two_passes, 2),
    "rows scaled by a second loop": (_scale_rows, 1),
}
