"""Kinds of Python state that a kernel may read, as source text.

Each is a definition, an expression that gives 2, and a statement after which it gives 3. `G` starts as 2.0.
"""

PRELUDE = """
import argparse, array, builtins, collections, configparser, contextlib, contextvars, copy, ctypes, dataclasses, decimal
import enum, fractions, functools, io, heapq, itertools, json, logging, math, operator, os, pathlib, queue, random, re
import statistics, sys, threading, time, types, typing, unittest.mock, warnings, weakref
import numpy as np, torch
import tilewright as tw
G, FILE = 2.0, pathlib.Path(__file__).with_suffix(".txt")
class Plain:
    def __init__(self, s): self.s = s
"""

NEW_G = "G = 3.0"


def _attribute(definition):
    return definition, "o.s", "o.s = 3.0"


def _item(definition, key="'s'", value="3.0"):
    return f"o = {definition}", f"o[{key}]", f"o[{key}] = {value}"


def _method(member, expression, base=""):
    return f"class C({base}):\n {member}\no = C()", expression, NEW_G


def _list(expression):
    return "o = [2.0]", expression, "o[0] = 3.0"


def _layers(expression):
    return "o = torch.nn.Sequential(torch.nn.LayerNorm(4, eps=2.0))", expression, "o[0].eps = 3.0"


def _told_apart(first, second, test):
    return f"o = {first}", f"3 if {test} else 2", f"o = {second}"


WATCHED = {
    "global": ("", "G", NEW_G),
    "namespace": _attribute("o = argparse.Namespace(s=2.0)"),
    "simple namespace": _attribute("o = types.SimpleNamespace(s=2.0)"),
    "instance": _attribute("o = Plain(2.0)"),
    "class attribute": _attribute("class o: s = 2.0"),
    "function attribute": _attribute("def o(): pass\no.s = 2.0"),
    "module attribute": _attribute("o = types.ModuleType('options'); o.s = 2.0"),
    "thread local": _attribute("o = threading.local(); o.s = 2.0"),
    "inherited slot": _attribute("class A: __slots__ = 's',\nclass B(A): __slots__ = 't',\no = B(); o.s = 2.0"),
    "exception": _attribute("o = ValueError(); o.s = 2.0"),
    "weak proxy": _attribute("held = Plain(2.0); o = weakref.proxy(held)"),
    "library module": ("colorsys = __import__('colorsys'); colorsys.s = 2.0", "colorsys.s", "colorsys.s = 3.0"),
    "inherited class attribute": ("class A: s = 2.0\nclass B(A): pass\no = B()", "o.s", "A.s = 3.0"),
    "class attribute of a new instance": ("class A: s = 2.0", "A().s", "A.s = 3.0"),
    "class attribute, then shadowed": ("class A: s = 2.0\no = A()", "o.s", "o.s = 3.0"),
    "missing attribute": ("o = Plain(0)", "getattr(o, 't', 2.0)", "o.t = 3.0"),
    "hasattr": ("o = Plain(0)", "2 + hasattr(o, 't')", "o.t = 0"),
    "caught error": ("o = {}\ndef f():\n try: return o['s']\n except KeyError: return 2.0", "f()", "o['s'] = 3.0"),
    "vars": ("o = Plain(2.0)", "vars(o)['s']", "o.s = 3.0"),
    "metaclass": ("class M(type):\n s = property(lambda c: G)\nclass o(metaclass=M): pass", "o.s", NEW_G),
    "metaclass call": ("class M(type):\n def __call__(c): return G\nclass o(metaclass=M): pass", "o()", NEW_G),
    "descriptor": ("class D:\n def __get__(s, o, t): return G\nclass C: s = D()\no = C()", "o.s", NEW_G),
    "descriptor of a new instance": ("class D:\n def __get__(s, o, t): return G\nclass C: s = D()", "C().s", NEW_G),
    "property": _method("s = property(lambda self: G)", "o.s"),
    "property of a new instance": _method("s = property(lambda self: G)", "C().s"),
    "cached property": (*_method("s = functools.cached_property(lambda self: G)", "o.s")[:2], "G = 3.0; del o.s"),
    "cached property of a new instance": _method("s = functools.cached_property(lambda self: G)", "C().s"),
    "__getattr__": _method("def __getattr__(self, name): return G", "o.s"),
    "__getattr__ of a new instance": _method("def __getattr__(self, name): return G", "C().s"),
    "__getattribute__": _method("def __getattribute__(self, name): return G", "C().s"),
    "__getitem__": _method("def __getitem__(self, key): return G", "o[0]"),
    "__getitem__ of a new instance": _method("def __getitem__(self, key): return G", "C()[0]"),
    "__init__": _method("def __init__(self): self.s = G", "C().s"),
    "__new__": _method("def __new__(cls): return G", "C()"),
    "__call__": _method("def __call__(self): return G", "o()"),
    "__mul__": _method("def __mul__(self, x): return x * G", "o * 1"),
    "__rmul__ with a tile": _method("def __mul__(self, x): return x * G", "o * tw.full(value=1.0)"),
    "__neg__": _method("def __neg__(self): return G", "-C()"),
    "__float__": _method("def __float__(self): return G", "float(o)"),
    "__bool__": _method("def __bool__(self): return G > 2", "3 if o else 2"),
    "__len__": _method("def __len__(self): return int(G)", "len(o)"),
    "__iter__": _method("def __iter__(self): yield G", "sum(x for x in o)"),
    "__contains__": _method("def __contains__(self, x): return G > 2", "2 + (0 in o)"),
    "__eq__": _method("def __eq__(self, x): return G > 2", "2 + ([o] == [0])"),
    "__index__": _method("def __index__(self): return int(G)", "[0, 1, 2, 3][o]"),
    "__format__": _method("def __format__(self, spec): return str(G)", "float(f'{o}')"),
    "__missing__": _method("def __missing__(self, key): return G", "o[0]", "dict"),
    "static method": _method("f = staticmethod(lambda: G)", "C().f()"),
    "class method": _method("f = classmethod(lambda cls: G)", "C.f()"),
    "partialmethod": _method("f = functools.partialmethod(lambda self, x: x * G, 1)", "o.f()"),
    "forward": _method("def forward(self, x): return x * G", "o(tw.full(value=1.0))", "torch.nn.Module"),
    "method of an operator": _method("f, __neg__ = lambda self: G, lambda self: self.f()", "-C()"),
    "method by its name": _method("ab, __neg__ = lambda self: G, lambda self: getattr(self, 'ba'[::-1])()", "-C()"),
    "beside an unused method": _method("f, __neg__ = lambda self: time.time(), lambda self: G", "-C()"),
    "replaced method": ("class C:\n def f(self): return 2.0", "C().f()", "C.f = lambda self: 3.0"),
    "super": (
        "class A:\n def f(s): return 2\nclass B(A):\n def f(s): return super().f()",
        "B().f()",
        "A.f = lambda s: 3",
    ),
    "__post_init__": ("@dataclasses.dataclass\nclass C:\n def __post_init__(self): self.s = G", "C().s", NEW_G),
    "default factory": (
        "@dataclasses.dataclass\nclass C:\n s: float = dataclasses.field(default_factory=lambda: G)",
        "C().s",
        NEW_G,
    ),
    "made dataclass": _attribute("o = dataclasses.make_dataclass('C', ['s'])(2.0)"),
    "replace": ("@dataclasses.dataclass\nclass C:\n s: float\no = C(2.0)", "dataclasses.replace(o).s", "o.s = 3.0"),
    "named tuple": ("P = collections.namedtuple('P', 'a'); o = Plain(2.0)", "P(o).a.s", "o.s = 3.0"),
    "enum value": ("class E(enum.Enum): A = [2.0]", "E.A.value[0]", "E.A.value[0] = 3.0"),
    "enum member": ("E = enum.Enum('E', 'A B'); o = E.A", "{E.A: 2, E.B: 3}[o]", "o = E.B"),
    "int enum": ("E = enum.IntEnum('E', 'A B C'); o = E.B", "o", "o = E.C"),
    "match": ("o = Plain(2)\ndef f():\n match o:\n  case Plain(s=2): return 2\n return 3", "f()", "o.s = 0"),
    "with": ("@contextlib.contextmanager\ndef c(): yield G\ndef f():\n with c() as s: return s", "f()", NEW_G),
    "layer": _layers("o[0].eps"),
    "loop over layers": _layers("sum([layer.eps for layer in o])"),
    "named layers": _layers("max(layer.eps for _, (name, layer) in enumerate(o.named_children()))"),
    "training flag": ("o = torch.nn.Dropout()", "3 - o.training", "o.eval()"),
    "buffer": ("o = torch.nn.BatchNorm1d(1)", "o.running_var.item() + 1", "o.running_var.data += 1"),
    "first parameter": ("o = torch.nn.Linear(1, 2)", "len(next(o.parameters()))", "o.weight.data = torch.ones(3)"),
    "parameter's data": ("o = torch.nn.Parameter(torch.tensor(2.0))", "o.item()", "o.data.fill_(3)"),
    "tensor through numpy": ("o = torch.tensor([2.0])", "float(o[0])", "o.numpy()[0] = 3"),
    "inference tensor": (
        "with torch.inference_mode(): o = torch.tensor(2.0)",
        "o.tolist()",
        "with torch.inference_mode(): o += 1",
    ),
    "tensors in a generator": ("o = [torch.tensor(2.0)]", "sum(x for x in o).item()", "o[0].data += 1"),
    "tensors from a lambda": ("o = [torch.tensor(2.0)]", "sum(map(lambda i: o[i], [0])).item()", "o[0].data += 1"),
    "tensor as a key": ("o = torch.tensor([0, 1])", "min([0, 1], key=lambda i: o[i]) + 2", "o.data[0] = 5"),
    "optimizer": (
        "o = torch.optim.SGD([torch.ones(1)], lr=2.0)",
        "o.param_groups[0]['lr']",
        "o.param_groups[0]['lr'] = 3",
    ),
    "dict": _item("{'s': 2.0}"),
    "UserDict": _item("collections.UserDict(s=2.0)"),
    "UserList": _item("collections.UserList([2.0])", "0"),
    "ChainMap": _item("collections.ChainMap({}, {'s': 2.0})"),
    "Counter": _item("collections.Counter(s=2)"),
    "defaultdict": _item("collections.defaultdict(float, s=2.0)"),
    "deque": _item("collections.deque([2.0])", "0"),
    "bytearray": _item("bytearray([2])", "0", "3"),
    "array": _item("array.array('f', [2])", "0"),
    "memoryview": _item("memoryview(bytearray([2]))", "0", "3"),
    "ndarray": _item("np.array([2.0])", "0"),
    "ctypes": ("o = ctypes.c_float(2)", "o.value", "o.value = 3"),
    "array of objects": ("o = np.array([Plain(2.0)])", "o[0].s", "o[0].s = 3.0"),
    "rows of an array": ("o = [np.array([2.0, 0])]", "[a + b for a, b in o][0]", "o[0][1] = 1"),
    "mapping proxy": ("d = {'s': 2.0}; o = types.MappingProxyType(d)", "o['s']", "d['s'] = 3.0"),
    "dict view": ("d = {'s': 2.0}; o = d.values()", "sum(o)", "d['s'] = 3.0"),
    "set": ("o = {1, 2}", "len(o)", "o.add(3)"),
    "starred": _list("max(0, *o)"),
    "concatenated": _list("([0] + o)[1]"),
    "copied and extended": ("o = [2.0]\ndef f():\n own = []\n own.extend(o)\n return own[0]", "f()", "o[0] = 3.0"),
    "added in place": ("o = [2.0]\ndef f():\n own = []\n own += o\n return own[0]", "f()", "o[0] = 3.0"),
    "unpacked": ("o = [[2.0]]\ndef f():\n ((s,),) = o\n return s", "f()", "o[0][0] = 3.0"),
    "deep copy": _list("copy.deepcopy(o)[0]"),
    "start of enumerate": ("o = np.array(2)", "next(enumerate([0], o))[0]", "o += 1"),
    "fields of a new class": ("o = ['a', 'b']", "len(collections.namedtuple('P', o)._fields)", "o.append('c')"),
    "union": ("o = Plain | None", "2 + isinstance(1, o)", "o = Plain | int"),
    "zipped": _list("[a for a, b in zip(o, o)][0]"),
    "chained comparison": _list("2 + ([2.5] < o < [4])"),
    "numpy of a list": _list("np.array(o).sum()"),
    "keywords": ("o = {'s': 2.0}", "Plain(**o).s", "o['s'] = 3.0"),
    "bound get": ("d = {'s': 2.0}; o = d.get", "o('s')", "d['s'] = 3.0"),
    "attrgetter": ("o = Plain(2.0); get = operator.attrgetter('s')", "get(o)", "o.s = 3.0"),
    "another attrgetter": ("o = operator.attrgetter('real')", "o(2 + 3j)", "o = operator.attrgetter('imag')"),
    "weak reference": ("held = Plain(2.0); o = weakref.ref(held)", "o().s", "held.s = 3.0"),
    "context variable": ("o = contextvars.ContextVar('o', default=2.0)", "o.get()", "o.set(3.0)"),
    "environment": (
        "os.environ['KIND_OF_STATE'] = '2'",
        "int(os.environ['KIND_OF_STATE'])",
        "os.environ['KIND_OF_STATE'] = '3'",
    ),
    "getenv": ("", "int(os.getenv('KIND_OF_STATE', 2))", "os.environ['KIND_OF_STATE'] = '3'"),
    "config parser": ("o = configparser.ConfigParser(); o['a'] = {'s': 2}", "o.getint('a', 's')", "o['a']['s'] = '3'"),
    "string buffer": ("o = io.StringIO('2')", "int(o.getvalue())", "o.write('3')"),
    "queue": ("o = queue.Queue()", "2 + o.qsize()", "o.put(0)"),
    "logger's level": ("o = logging.Logger('o', 2)", "o.level", "o.setLevel(3)"),
    "file": ("FILE.write_text('2')", "int(FILE.read_text())", "FILE.write_text('3')"),
    "default dtype": ("", "1 + torch.get_default_dtype().itemsize // 4", "torch.set_default_dtype(torch.float64)"),
    "new tensor's dtype": ("", "1 + torch.ones(1).itemsize // 4", "torch.set_default_dtype(torch.float64)"),
    "default finfo": ("", "1 + torch.finfo().bits // 32", "torch.set_default_dtype(torch.float64)"),
    "backend flag": ("", "2 + torch.backends.cudnn.benchmark", "torch.backends.cudnn.benchmark = True"),
    "grad mode": ("", "3 - torch.is_grad_enabled()", "torch.set_grad_enabled(False)"),
    "decimal context": (
        "decimal.getcontext().prec = 1",
        "int(decimal.Decimal(21) / 10 * 10) - 18",
        "decimal.getcontext().prec = 9",
    ),
    "lambda": ("o = lambda: G", "o()", NEW_G),
    "one of two lambdas": ("o, other = lambda: +G, lambda: -G", "o() + 0 * other()", NEW_G),
    "closure": ("def make(s): return lambda: s\no = make(2.0)", "o()", "o.__closure__[0].cell_contents = 3.0"),
    "default": ("def o(s=2.0): return s", "o()", "o.__defaults__ = 3.0,"),
    "mutable default": ("def o(*, s=[2.0]): return s[0]", "o()", "o.__kwdefaults__['s'][0] = 3.0"),
    "replaced code": ("o = lambda: 2.0\nother = lambda: 3.0", "o()", "o.__code__ = other.__code__"),
    "generator function": ("def o(): yield G", "next(o())", NEW_G),
    "partial": ("o = functools.partial(lambda s: s, s=2.0)", "o()", "o.keywords['s'] = 3.0"),
    "wraps": ("def f(): return G\n@functools.wraps(f)\ndef o(): return f()", "o()", NEW_G),
    "lru_cache": ("o = functools.cache(lambda: G)", "o()", "G = 3.0; o.cache_clear()"),
    "singledispatch": ("o = functools.singledispatch(lambda x: x * G)", "o(tw.full(value=1.0))", NEW_G),
    "later registration": ("o = functools.singledispatch(lambda x: 2)", "o(1)", "o.register(int, lambda x: 3)"),
    "decorated by torch": ("@torch.no_grad()\ndef o(x): return x * G", "o(tw.full(value=1.0))", NEW_G),
    "reduce": ("def o(a, b): return a * G", "functools.reduce(o, [tw.full(value=1.0), 0])", NEW_G),
    "no source": ("exec('def o(): return G')", "o()", NEW_G),
    "globals": ("", "globals()['G']", NEW_G),
    "module by name": ("sys.modules['kind_of_state'] = m = Plain(2.0)", "__import__('kind_of_state').s", "m.s = 3.0"),
    "import": (
        "sys.modules['kind_of_state'] = m = Plain(2.0)\ndef f():\n from kind_of_state import s\n return s",
        "f()",
        "m.s = 3.0",
    ),
    "shadowed builtin": ("", "abs(-2)", "abs = lambda x: 3"),
    "replaced function": ("m = types.ModuleType('m'); m.f = math.floor", "m.f(2.5)", "m.f = math.ceil"),
    "identity": ("a, b = Plain(0), Plain(0)", "2 + (a is b)", "b = a"),
    "identity in a list": ("a, b = Plain(0), Plain(0)", "2 + (a in [b])", "b = a"),
    "identity of functions": ("make = lambda: lambda: 0\na, b = make(), make()", "2 + (a in [b])", "b = a"),
    "int and float": _told_apart("1", "1.0", "type(o) is float"),
    "int and bool": _told_apart("(1,)", "(True,)", "o[0] is True"),
    "signed zero": _told_apart("0.0", "-0.0", "math.copysign(1, o) < 0"),
    "signed NaN": _told_apart("math.nan", "-math.nan", "math.copysign(1, o) < 0"),
    "numpy's zero": _told_apart("np.float32(0)", "-np.float32(0)", "np.signbit(o)"),
    "order of a dict": _told_apart("dict(a=0, b=0)", "dict(b=0, a=0)", "next(iter(o)) == 'b'"),
    "empty range": _told_apart("range(0)", "range(1, 1)", "o.start"),
    "decimal's digits": _told_apart("decimal.Decimal('1')", "decimal.Decimal('1.0')", "'.' in str(o)"),
    "fraction": ("o = fractions.Fraction(2)", "o", "o = fractions.Fraction(3)"),
    "float's subclass": ("class F(float): pass\no = F(2)", "o", "o = F(3)"),
}

REFUSED = {
    "random": "random.random()",
    "a coin": "random.randint(0, 1)",
    "numpy's coin": "np.random.randint(2)",
    "torch's coin": "torch.randint(2, ()).item()",
    "an unseeded generator": "np.random.default_rng().random()",
    "the clock": "time.perf_counter_ns() % 1000003",
    "a counter": "next(COUNT)",
    "a bound counter": "COUNT.__next__()",
    "a sliced cycle": "list(itertools.islice(CYCLE, 1))[0]",
    "an open file": "int(LINES.readline())",
    "eval": "eval('G')",
}
REFUSED_PRELUDE = """
COUNT, CYCLE, LINES = itertools.count(), itertools.cycle([2, 2, 3]), io.StringIO("2\\n2\\n3\\n")
"""

# Each gives 2, and reads nothing that changes.
CONSTANT = [
    "math.sqrt(4) * math.cos(0)",
    "np.sqrt(np.float32(4))",
    "float(np.linalg.inv(np.eye(2) / 2)[0, 0])",
    "np.polynomial.legendre.leggauss(1)[1][0]",
    "np.finfo(np.float16).bits // 8",
    "torch.finfo(torch.bfloat16).bits // 8",
    "torch.tensor([4.0]).sqrt().item()",
    "torch.nn.functional.relu(torch.tensor(2.0)).item()",
    "statistics.mean([1, 3])",
    "float(fractions.Fraction(1, 2) * 4)",
    "int(re.match(r'a(.)', 'a2')[1])",
    "json.loads(json.dumps({'s': [2]}))['s'][0]",
    "len(list(itertools.chain.from_iterable(range(n) for n in (1, 1))))",
    "sum(a * b for a, b in itertools.product((1, 1), [1]))",
    "sorted({'b': 2, 'a': 3}.items(), key=lambda pair: pair[1])[0][1]",
    "typing.cast(float, 2)",
    "collections.namedtuple('P', 's')(2).s",
    "argparse.Namespace(s=2).s",
    "np.random.default_rng(0).integers(2, 3)",
    "random.Random(0).randint(2, 2)",
    "tw.Format(torch.float8_e4m3fn, torch.float32, (1, 128)).block[1] // 64",
    "len('{} '.format(1).split(' '))",
]

# A definition, a statement that changes its state, and an expression that shows the change.
CHANGES = {
    "namespace": ("o = argparse.Namespace(s=1.0)", "o.s = 5.0", "o.s"),
    "setattr": ("o = Plain(1.0)", "setattr(o, 's', 5.0)", "o.s"),
    "instance's dict": ("o = Plain(1.0)", "vars(o).update(s=5.0)", "o.s"),
    "inherited slot": ("o = Child(); o.s = 1", "o.s += 1", "o.s"),
    "class": ("", "Plain.t = 5.0", "getattr(Plain, 't', 1)"),
    "library module": ("m = types.ModuleType('math')", "m.s = 5.0", "getattr(m, 's', 1)"),
    "function": ("o = lambda: 0", "o.s = 5.0", "getattr(o, 's', 1)"),
    "layer": ("o = torch.nn.LayerNorm(4)", "o.eps = 5.0", "o.eps"),
    "layer's mode": ("o = torch.nn.Dropout()", "o.eval()", "o.training"),
    "thread local": ("o = threading.local()", "o.s = 5.0", "getattr(o, 's', 1)"),
    "list": ("o = [1]", "o.append(1)", "len(o)"),
    "list under another name": ("o = [1]; alias = o", "alias += [1]", "len(o)"),
    "list from a call": ("o = {'s': [1]}", "o.get('s').append(1)", "len(o['s'])"),
    "list by a lambda": ("o = [1]; f = lambda: o.append(1)", "f()", "len(o)"),
    "list by a constructor": ("", "Registered()", "len(REGISTRY)"),
    "list with no source": ("", "unseen()", "len(REGISTRY)"),
    "toggle": ("o = [1, 2]", "o.reverse()", "o[0]"),
    "UserDict": ("o = collections.UserDict(s=1)", "o['s'] = 5", "o['s']"),
    "OrderedDict": ("o = collections.OrderedDict(a=1, b=2)", "o.move_to_end('a')", "list(o.values())[0]"),
    "defaultdict": ("o = collections.defaultdict(int)", "_ = o['s']", "len(o)"),
    "deque": ("o = collections.deque([1, 1, 2])", "_ = o.popleft()", "len(o)"),
    "bytearray": ("o = bytearray(1)", "o[0] += 1", "o[0]"),
    "ndarray": ("o = np.ones(2)", "np.add(o, 1, out=o)", "o[0]"),
    "view of an array": ("o = np.ones(2)", "o[:1][0] = 5", "o[0]"),
    "tensor": ("o = torch.ones(1)", "o.data.add_(1)", "o.item()"),
    "detached tensor": ("o = torch.ones(1)", "_ = o.detach().add_(1)", "o.item()"),
    "iterator": ("o = iter([1, 1, 1, 1, 5, 5])", "next(o)", "sum(o)"),
    "iterator in a loop": ("o = iter([1, 5])", "_ = [x for x in o]", "sum(o)"),
    "iterator in an object": ("o = Plain(iter([1, 5]))", "_ = max(o.s, default=0)", "sum(o.s)"),
    "generator": ("o = (x for x in range(9))", "_ = o.send(None)", "next(o)"),
    "counter": ("o = itertools.count()", "_ = o.__next__()", "next(o)"),
    "iterator's class": ("o = Counting()", "next(o)", "o.s"),
    "iterator behind a property": ("o = Touchy()", "_ = o.tap", "o.tap"),
    "flag behind a property": ("o = Touchy()", "_ = o.touch", "o.s"),
    "flag behind an operator": ("o = Touchy()", "_ = -o", "o.s"),
    "flag behind __getattr__": ("o = Touchy()", "_ = o.anything", "o.s"),
    "taken from a queue": ("o = filled_queue()", "_ = o.get()", "o.qsize()"),
    "a library's tally": ("o = unittest.mock.Mock(return_value=1)", "_ = o.__call__()", "o.call_count"),
    "a closure's namesake": ("o = counter()", "count_up = o()", "o()"),
    "heap": ("o = [1, 1, 1, 5]", "_ = heapq.heappop(o)", "len(o)"),
    "random": ("", "_ = random.random()", "1"),
    "seeded generator": ("o = random.Random(0)", "_ = o.random()", "o.random()"),
    "numpy's generator": ("o = np.random.default_rng(0)", "_ = o.integers(2)", "o.random()"),
    "torch's seed": ("", "_ = torch.manual_seed(0)", "1"),
    "string buffer": ("o = io.StringIO()", "_ = o.write('a')", "len(o.getvalue())"),
    "queue": ("o = queue.Queue()", "_ = o.put_nowait(1)", "o.qsize()"),
    "context variable": ("o = contextvars.ContextVar('o', default=1)", "_ = o.set(5)", "o.get()"),
    "environment": ("", "os.environ['KIND_OF_STATE'] = '5'", "int(os.getenv('KIND_OF_STATE', 1))"),
    "default dtype": ("", "(lambda: torch.set_default_dtype(torch.float64))()", "torch.get_default_dtype().itemsize"),
    "globals": ("", "globals()['G'] += 1", "G"),
    "a helper's global": ("", "bump()", "read()"),
}
CHANGES_PRELUDE = """
REGISTRY = []
class Base: __slots__ = "s",
class Child(Base): __slots__ = "t",
class Registered:
    def __init__(self): REGISTRY.append(0)
class Counting:
    s = 0
    def __next__(self):
        self.s += 1
class Touchy:
    def __init__(self): self.s, self.taps = 1, iter([1, 1, 1, 1, 1, 5])
    def __neg__(self):
        self.s = 5
        return 0
    def __getattr__(self, name): return self.__neg__()
    tap, touch = property(lambda self: next(self.taps)), property(__neg__)
def filled_queue():
    (made := queue.Queue()).put(1)
    return made
def counter():
    count_up = 0
    def step():
        nonlocal count_up
        count_up += 1
        return 1
    return step
def bump():
    global H
    H += 1
H, read = 1, lambda: H
exec("def unseen(): REGISTRY.append(0)")
"""
