"""What the test suite must draw, and the few seeds that between them do."""

import collections
import functools
import math

from tests.fuzz.draw import draw
from tests.fuzz.draw.bodies import BODIES
from tests.fuzz.draw.dtypes import FORMATS, name_of
from tests.fuzz.draw.expressions import FUNCTIONS
from tests.fuzz.draw.folds import FOLDS
from tests.fuzz.draw.rearrangements import FORMS
from tests.support.operands import VIEWS
from tilewright.core.formats import PLAIN

SEARCHED = range(5000)

# With one of these a call may be refused, or its work skipped or swamped. So it shows nothing of what else it has.
HIDING = {
    *("offset near 2^31", "offset near -2^31", "offset that would wrap", "positions near 2^31"),
    *("shape arithmetic near 2^31", "negative offset", "offset past the end", "extreme float scalar"),
    *("guarded statement", "empty range"),
}
UNSAFE = {
    *("unsafe shifted overlap", "unsafe transposed overlap", "unsafe overlap with an operand"),
    "unsafe read of a neighbour",
}
KINDS = {
    *(f"{name_of(dtype)} {role}" for dtype in PLAIN for role in ("input", "output", "operand", "mask")),
    *(f"{name_of(dtype)} with odd rows in a product" for dtype in PLAIN),
    *(f"{name} {role}" for name in FORMATS for role in ("operand", "output")),
    *(f"{view} view" for view in VIEWS),
    *(f"{frame} grid" for frame in ("plain", "batch", "ragged", "list")),
    *("full-range conversion", "full-range integer arithmetic", "int64 stored to a byte", "conversion to a format"),
    *("large aligned bfloat16 product", "large aligned NVFP4 product"),
    *BODIES,
    *FOLDS,
    *("shared operand", "products in two loops", "ragged loop", "loop to a loaded extent"),
    *(
        f"{tensor} {how}"
        for tensor in ("plain", "scaled")
        for how in ("store then load", "load then store", "reload in a loop")
    ),
    *("scaled reload along the last axis", "scaled reload along the other axis", "load after a merge"),
    *("transposed plain reload", "transposed scaled reload", "plain reload of other columns"),
    *("scalar add merge", "scalar max merge", "add merge of a reduction", "max merge of a reduction"),
    *("merge at repeated positions", "merge of a scalar argument"),
    *("same tensor in and out", "same scaled tensor in and out", "in place through a view"),
    *("halves side by side", "halves one after the other", "interleaved columns"),
    *("offset", "gather beyond 32 bits", "gather near 2^31", "extreme group ends"),
    *("extreme int scalar", "bool argument", "negated bool argument"),
    *("non-finite float", "non-finite FP8", "non-finite format", "non-finite operand", "quantizing what isn't finite"),
    "changed capture",
    *(f"{what} with scalar bounds" for what in ("loop", "each", "ragged loop", "chunks")),
    *(f"{what} with bounds for each row" for what in ("loop", "each", "ragged loop", "cumsum along a loop")),
    *("constant bound", "bound from an argument", "loaded bound", "bound from a group", "extreme bound"),
    *("affine bounds", "computed bounds", "loaded bounds", "nested bounds", "merged product over rows"),
    *(f"{effect} under bounds for each row" for effect in ("store", "merge")),
    *("run-time offset", "sliced input", "sliced output", "grid of chunks", "loop of chunks"),
    *("one zero point", "zero point for each block", "global scale for each group", "global scale for each row"),
    *FORMS,
    *("slice", "slice with a step", "unbind", "arange", "indices of a sort", "rearranged operand", "look-up in a tile"),
    *(f"cumsum along {what}" for what in ("a loop", "a whole axis", "chunks", "segments")),
    *("cumsum under a branch", "cumsum of integers", "sort along chunks", "cat along segments"),
    *("<<", ">>", "shift by a tile", "view as floats", "view as integers", "division by a constant", "random"),
    *FUNCTIONS,
    *(f"merge into {dtype}" for dtype in ("float32", "float16", "bfloat16", "int32", "int64")),
    *("min merge", "merge of rows", "merge into a small target", "merge into a large target"),
    *HIDING - {"guarded statement", "empty range"},
    *UNSAFE,
}


@functools.cache
def drafts():
    return [draw(seed) for seed in SEARCHED]


def shown_by(draft):
    """The kinds that a run of it puts to the test."""
    if not draft.is_at_least(8, [axis for axis in draft.sizes if axis not in "de"]):
        return set()
    return draft.kinds & (UNSAFE if draft.must_be_refused else HIDING if draft.kinds & HIDING else KINDS)


def _cost(draft):
    """About the seconds that its run takes."""
    to_lower, to_simulate = (150, 1_000_000) if draft.has_matrices else (500, 8000)
    return len(draft.text) / to_lower * len(draft.extents) + draft.volume / to_simulate


@functools.cache
def covering_seeds():
    """Each is the one that adds the most kinds for its cost, rare ones first. Whether a seed passes has no say."""
    seeds, missing, offers = [], set(KINDS), [(x.seed, shown_by(x), _cost(x)) for x in drafts()]
    worth = {
        kind: count**-0.7 for kind, count in collections.Counter(x for _, kinds, _ in offers for x in kinds).items()
    }
    while offers := [(seed, kinds & missing, cost) for seed, kinds, cost in offers if kinds & missing]:
        seed, kinds, _ = max(offers, key=lambda offer: math.fsum(map(worth.get, offer[1])) / (offer[2] + 3))
        seeds.append(seed)
        missing -= kinds
    return sorted(seeds)


@functools.cache
def mutation_examples(count=4):
    """For each mutation, the shortest kernels that have it and several tiles to show it on, each with its mutant."""
    examples = collections.defaultdict(list)
    for draft in sorted(drafts(), key=lambda draft: len(draft.text)):
        if not (draft.refusals or draft.runs or draft.rows) and draft.is_small and draft.is_at_least(33, draft.tiles):
            for name, text in draft.mutants:
                examples[name].append((draft.seed, text))
    return {name: found[:count] for name, found in sorted(examples.items())}
