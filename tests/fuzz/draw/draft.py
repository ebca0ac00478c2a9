"""A kernel while it is drawn: its lines and arguments, what it must do when called, and what kinds of thing it has.

Axes are letters: m and n are the grid's, k and j are looped over, and d and e are whole. One that is cut into
chunks is whole too.
"""

import contextlib
import math
import random

WHOLE = "de"
# A draft has only some of these, so that one doesn't always hide another, or keep the compiler off its fast paths.
FEATURES = {
    "dtypes": 0.5,
    "formats": 0.3,
    "reloads": 0.4,
    "merges": 0.25,
    "aliases": 0.25,
    "unsafe aliases": 0.08,
    "extremes": 0.25,
    "non-finite": 0.15,
    "captures": 0.12,
}
FAST_FEATURES = {"bounds": 0.45, "chunks": 0.25, "rearrangements": 0.5}  # those that fast kernels have too


class Draft:
    """`text` defines `fuzzed`, whose parameters are the keys of `arguments`."""

    def __init__(self, seed):
        self.seed, self.rng = seed, random.Random(seed)
        style = self.weighted({"fast": 3, "aligned": 6, "any": 6, "odd": 5})  # "fast" is large, aligned and ordinary
        self.features = {name for name, share in FEATURES.items() if style != "fast" and self.chance(share)}
        self.features |= {name for name, share in FAST_FEATURES.items() if self.chance(share)}
        self.aligned, self.is_odd = style in ("fast", "aligned"), style == "odd"
        self.is_small = style != "fast" and self.chance(0.6)
        self.frame = self.weighted({"plain": 12, "batch": 4, "ragged": 2, "list": 1})
        self.groups = self.rng.randint(1, 3)
        self.extents = [self._draw_extents() for _ in range(self.groups if self.frame == "list" else 1)]
        for extents in self.extents:
            extents |= {axis: self.extents[0][axis] for axis in WHOLE}

        self.arguments, self.captures = {}, {}  # records, by name
        self.kinds = {f"{self.frame} grid"}  # what it has drawn, in the words of `kinds.py`
        self.refusals, self.must_be_refused = (), False  # the errors that a call may raise, and whether it must
        self.merges_floats = False

        self.grid, self.has_matrices = "", False
        self.tiles, self.runs = [], {}  # what a schedule may size, and what each size must be a multiple of
        self.rows = ""  # the grid's axis whose positions have loop bounds of their own
        self.chunks = {}  # the size of each axis's chunks, if it has them
        self.loops = []  # the variables of the open loops, each with whether rows have their own bounds in it
        self.unaligned = set()  # the axes whose tiles may start anywhere
        self.operands = []  # the arguments that feed a product

        self.outputs, self.inputs = [], []  # the `Place`s so far
        self.sizes = {}  # where the kernel finds each axis's extent
        self.values = {}  # the axes of each name that an expression may use
        self.lines, self.indent, self.mutations = [], 0, []

    def chance(self, probability, feature=None):
        return (feature is None or feature in self.features) and self.rng.random() < probability

    def pick(self, *choices):
        return self.rng.choice(choices)

    def weighted(self, weights):
        return self.rng.choices(list(weights), weights.values())[0]

    def note(self, *kinds):
        self.kinds.update(kinds)

    @contextlib.contextmanager
    def without(self, *features):
        kept, self.features = self.features, self.features - set(features)
        yield
        self.features = kept

    def _draw_extent(self, is_depth):
        if self.aligned:
            sizes = (64, 128, 192, 256, 256, 320, 512, 768) if is_depth else (8, 16, 64, 72, 128, 200, 256, 264)
            return self.pick(*sizes[: 4 if self.is_small else None])
        if self.chance(0.08):
            return self.pick(0, 1, 1, 1)
        if self.is_small:
            return self.rng.randint(2, 80)
        return self.pick(1, 2, 8, 16) * self.rng.randint(1, 19) if self.chance(0.6) else self.rng.randint(2, 300)

    def _draw_extents(self):
        wholes = (16, 32, 64, 64, 128) if self.aligned else (2, 5, 24, 40, 64, 100)
        extents = {axis: self._draw_extent(axis in "kj") for axis in "mnkj"} | {x: self.pick(*wholes) for x in WHOLE}
        return {axis: extent | self.is_odd for axis, extent in extents.items()}

    @property
    def volume(self):
        """The product of the extents that it uses."""
        return sum(math.prod(extents[axis] for axis in self.sizes) for extents in self.extents)

    def is_at_least(self, least, axes):
        return all(extents[axis] >= least for extents in self.extents for axis in axes)

    def limit(self, axes, most):
        """Shrinks these extents, and keeps what divides them. No tensor may have them yet."""
        for extents in self.extents:
            extents |= {axis: most - 64 + extents[axis] % 64 for axis in axes if extents[axis] > most}

    def length(self, axis):
        """That of a whole axis, or None."""
        return self.extents[0][axis] if axis in WHOLE else self.chunks.get(axis)

    def declare(self, prefix, record):
        self.arguments[name := f"{prefix}{len(self.arguments)}"] = record
        return name

    def record(self, name):
        """That of a list's first item stands for them all."""
        return self.arguments[name][0] if self.frame == "list" else self.arguments[name]

    def allow_refusal(self, *errors, is_required=False):
        self.refusals, self.must_be_refused = (*self.refusals, *errors), self.must_be_refused or is_required

    def write(self, line, mutations=None):
        """`mutations` names other text for this line, with which the result would depend on a tile's size."""
        self.mutations += [(name, len(self.lines), text) for name, text in (mutations or {}).items()]
        self.lines.append((self.indent, line))

    @contextlib.contextmanager
    def block(self, line):
        self.write(line)
        self.indent += 1
        yield
        self.indent -= 1

    def name(self, text, axes=None, mutations=None):
        """Later expressions may use it, unless `axes` is None. A mutation's `{0}` is the name."""
        name = f"v{len(self.lines)}"
        line = f"{name} = {text}"
        self.write(line, {kind: f"{line}\n{more.format(name)}" for kind, more in (mutations or {}).items()})
        if axes:
            self.values[name] = axes
        return name

    def enclose(self, *headers):
        """Puts all lines so far under these, each inside the one before."""
        self.lines = [*enumerate(headers), *((indent + len(headers), line) for indent, line in self.lines)]
        self.mutations = [(name, number + len(headers), text) for name, number, text in self.mutations]

    def _spell(self, lines):
        return "".join(f"{'    ' * indent}{part}\n" for indent, line in lines for part in line.split("\n"))

    @property
    def text(self):
        return self._spell(self.lines)

    @property
    def mutants(self):
        """Pairs of a mutation's name and the text of a kernel that has it, which takes the same arguments."""
        lines, mutations = self.lines, [] if self.chunks else self.mutations  # on a chunk they are legal
        return [(x, self._spell([*lines[:i], (lines[i][0], text), *lines[i + 1 :]])) for x, i, text in mutations]
