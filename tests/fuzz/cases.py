"""One seed's kernel, arguments and schedules, and the ways to run it.

Each way gives "passed", or "refused" for a call that may be refused and was, and raises if anything else happens.
"""

import functools
import linecache
import zlib

import torch
from torch.utils import _pytree as pytree

import tilewright as tw
from tests.fuzz.arguments import make_arguments, move
from tests.fuzz.draw import draw
from tests.fuzz.draw.dtypes import NAMED_FORMATS
from tests.fuzz.oracle import Expectation
from tests.fuzz.schedules import draw_constraints, grant
from tests.hip_cpu import run_on_cpu
from tilewright.targets import TARGETS

REPEATS = 4  # of a launch on the GPU


def _bytes(arguments):
    tensors = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    return [torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage()) for x in tensors]


class Case:
    def __init__(self, seed):
        self.seed, self.draft = seed, draw(seed)
        self.kernel = tw.kernel(self.define(self.draft.text))
        self.constraints = {arch: draw_constraints(self.draft, target) for arch, target in TARGETS.items()}
        self.granted, self._scheduled = {}, {}  # for the targets that it has been lowered for

    def __str__(self):
        records = self.draft.arguments | self.draft.captures | self.constraints
        return "\n".join([self.draft.text, *(f"{name}: {record}" for name, record in records.items())])

    def define(self, text, language=tw, label="seed"):
        """The function `fuzzed` of `text`, whose source the tracer can find."""
        filename = f"{label}_{self.seed}.py"
        linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
        names = {"tw": language, "torch": torch, "__name__": "fuzzed", **NAMED_FORMATS}
        exec(compile(text, filename, "exec"), names)
        self._capture(names, call=-1)
        return names["fuzzed"]

    def _capture(self, names, call):
        for name, capture in self.draft.captures.items():
            capture.put(names, name, call)

    def _with_old_captures(self, run):
        """Calls `run` with what the kernel captures set to other numbers, if it captures any, and then changes them."""
        if self.draft.captures:
            self._capture(names := self.kernel.__wrapped__.__globals__, call=0)
            try:
                run()
            finally:
                self._capture(names, call=-1)

    def arguments(self):
        return make_arguments(self.draft.arguments)

    def expect(self, text, tile=None):
        rows = self.draft.grid.index(self.draft.rows) - len(self.draft.grid) if self.draft.rows else None
        return Expectation(functools.partial(self.define, text, label="oracle"), self.arguments(), tile, rows)

    @functools.cached_property
    def expected(self):
        return self.expect(self.draft.text)

    def scheduled(self, arch):
        if arch not in self._scheduled:
            arguments = list(self.arguments().values())
            self._scheduled[arch], self.granted[arch] = grant(self.kernel, arch, self.constraints[arch], arguments)
        return self._scheduled[arch]

    def for_each_build(self, arch, method):
        """What the kernel's `method` gives for each program that `run_on_gpu` needs."""
        kernel, arguments, results = self.scheduled(arch), self.arguments().values(), []
        self._with_old_captures(lambda: results.append(method(kernel, arch, *arguments)))
        return [*results, method(kernel, arch, *arguments)]

    def _check_refusal(self, error, arguments):
        assert error.location and error.fact and error.remedy, f"an incomplete error: {error}"
        assert all(map(torch.equal, _bytes(arguments), _bytes(self.arguments()))), "a refused call wrote something"

    def _judge(self, run):
        """`run` takes the arguments on the CPU, and leaves its results in them."""
        arguments = self.arguments()
        try:
            run(*arguments.values())
        except self.draft.refusals as error:
            self._check_refusal(error, arguments)
            return "refused"
        assert not self.draft.must_be_refused, "a work item reads what another writes, but the call was not refused"
        self.expected.check(arguments)
        return "passed"

    def interpret(self):
        def run(*arguments):
            self._with_old_captures(lambda: self.kernel(*self.arguments().values()))
            self.kernel(*arguments)

        return self._judge(run)

    def simulate(self, arch):
        return self._judge(lambda *arguments: self.scheduled(arch).simulate(arch, *arguments))

    def run_hip_text(self, arch):
        return self._judge(lambda *arguments: run_on_cpu(self.scheduled(arch), arch, *arguments))

    def run_on_gpu(self, arch):
        results = []

        def run(*arguments):
            kernel, copies = self.scheduled(arch), move(arguments, "cuda")
            self._with_old_captures(lambda: kernel(*move(arguments, "cuda")))
            try:
                kernel(*copies)
            finally:
                for own, copy in zip(_bytes(arguments), _bytes(copies), strict=True):
                    own.copy_(copy)
            results.append(_bytes(arguments))

        outcomes = [self._judge(run) for _ in range(REPEATS)]
        assert len(set(outcomes)) == 1, "only some of the launches were refused"
        for later in () if self.draft.merges_floats else results[1:]:
            assert all(map(torch.equal, results[0], later)), "two launches gave different bits"
        return outcomes[0]

    def refuse_mutant(self, text):
        """Its result may depend on a tile's size. So it is refused, or else the interpreter keeps those tiles small."""
        arguments, kernel = (
            self.arguments(),
            tw.kernel(self.define(text, label=f"mutant_{zlib.crc32(text.encode()):x}")),
        )
        try:
            kernel(*arguments.values())
        except tw.LanguageError as error:
            self._check_refusal(error, arguments)
            assert error.location.file.startswith("mutant"), f"the error names no line of the kernel: {error}"
            return "refused"
        assert kernel._traces[0].program.doubtful_axes, "its result depends on a tile's size, but nothing doubts it"
        return "passed"

    @property
    def mutants(self):
        """There are none if the call may be refused for another reason."""
        return [] if self.draft.refusals else self.draft.mutants
