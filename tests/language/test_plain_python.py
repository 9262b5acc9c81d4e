"""A kernel gives what plain Python gives for the same text, or is refused at one of its lines."""

import random
import sys
import textwrap

import numpy as np
import plain
import pytest
from support import blank, kernel_from, refused

import raddle as rd
from raddle.language.snapshot import Snapshot

HEAD = """
import array, collections, contextvars, copy, dataclasses, enum, functools, io, itertools, logging, math
import numbers, operator, queue, random, re, threading, types, typing, warnings, weakref
import numpy as np
import torch

class Total:
    def __init__(self):
        self.value = 0.0
    def add(self, x):
        self.value = self.value + x
        return self.value

class Slotted:
    __slots__ = ("value",)

class Lazy:
    table = None
    @functools.cached_property
    def third(self):
        return 0.25
    def get(self):
        if self.table is None:
            self.table = [1.0, 2.0]
        return self.table[1]

class Point(typing.NamedTuple):
    x: object
    y: object

class Swapped(typing.NamedTuple):
    y: object
    x: object

class Mode(enum.IntEnum):
    A = 1
    B = 2

def steps(n):
    for i in range(n):
        yield i

def evens(n):
    for i in steps(n):
        if i % 2 == 0:
            yield i

MEMO, MISSES, LAZY = {}, [], Lazy()
OTHER = types.ModuleType("other")
OTHER.count, OTHER.memo = 0, {}

def memoised(k, memo=MEMO):
    if k not in memo:
        MISSES.append(k)
        memo[k] = k * 0.5
    return memo[k]

@functools.cache
def ramp(size):
    return rd.arange(size) * 2.0

@functools.lru_cache(maxsize=2)
def bounded(k):
    MISSES.append(k)
    return k + 1.0

@functools.cache
def settings():
    return Total()

class Counted:
    made = 0
    def __init__(self):
        self.known, self.hits, self.asked = {}, 0, collections.Counter()
    def get(self, k):
        self.asked[k] += 1
        Counted.made += 1
        if k in self.known:
            self.hits += 1
        return self.known.setdefault(k, k * 0.5)

def noting():
    notes, calls = [], 0
    def note(x):
        nonlocal calls
        calls += 1
        notes.append(x)
        return x
    return note, lambda: len(notes) + calls

COUNTED, NOTE, (NOTE_TOO, NOTED), ALIAS = Counted(), noting()[0], noting(), {'log': MISSES}

@functools.cache
def journal():
    return []

SERVER = types.SimpleNamespace(log=journal(), calls=0)
ONCE = types.SimpleNamespace(log=[], calls=1)
HITS, CALLS = operator.attrgetter("hits"), functools.partial(getattr, SERVER, "calls")

def tallied(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        wrapper.tally += 1
        return function(*arguments)
    wrapper.tally = 0
    return wrapper

@tallied
def twice(x):
    return x * 2

def serve():
    SERVER.calls += 1

class Ticking(torch.nn.Module):
    ticks = 0
    def forward(self):
        self.ticks += 1
        return self.ticks

TICKING = Ticking()

def counting(state=[0]):
    state[0] += 1
    return state[0]

class Careful:
    def __init__(self, x):
        try:
            self.number = math.floor(x)
        except Exception:
            self.number = 0

@dataclasses.dataclass
class Checked:
    x: object
    def __post_init__(self):
        self.is_int = isinstance(self.x, int)

def f(a, out, n):
"""

RIGHT = {
    # Generators
    "a sum carried round a generator's loop": "s = 0.0\nfor i in steps(n):\n    s = s + a[i]\n    out[i] = s",
    "a count kept after it": "k = 0\nfor i in steps(n): k += 2\nout[0] = k",
    "a generator with a branch, over another": "s = 0.0\nfor i in evens(n): s += a[i]\nout[0] = s",
    "yield from": "def g():\n    yield 7\n    yield from steps(n)\ns = 0\nfor i in g(): s = s * 2 + i\nout[0] = s",
    "nested generators": "s = 0\nfor i in steps(n):\n    for j in steps(i): s += j + 1\nout[0] = s",
    "work items from a generator": "def g():\n    for i in rd.parallel(n): yield i\nfor i in g(): out[i] = a[i]",
    "a generator with a loop of its own": """
def sums():
    for scale in (1, 2):
        s = 0.0
        for i in range(n): s += a[i] * scale
        yield s
for k, s in enumerate(sums()): out[k] = s""",
    "yield in a conditional expression": "def g(c):\n    (yield 1) if c else (yield 2)\nout[0] = sum(g(False))",
    # Caches
    "a dict as a memo": "for i in range(n): out[i] = memoised(3) + memoised(4)\nout[7] = memoised(3)",
    "a memo in a branch": "out[0] = memoised(3) if n > 2 else memoised(5)\nout[1] = memoised(5)",
    "a memo in another module": "for i in range(n): out[i] = memoised(3, OTHER.memo)",
    "a cached tile": "if n > 1: out[0:4] = ramp(4)\nfor i in range(n): out[4:8] += ramp(4)",
    "a bounded cache": "for i in rd.parallel(n): out[i] = bounded(1) + bounded(2)",
    "lazy attributes": "for i in range(n): out[i] = LAZY.third + LAZY.get()",
    "a sentinel": """
missing = object()
box = [missing]
def get():
    if box[0] is missing: box[0] = 2.0
    return box[0]
for i in range(n): out[i] = get()""",
    "a cached load": "first = functools.cache(lambda: a[0:4] * n)\nfor i in range(n): out[0:4] += first()",
    "a defaultdict": "d = collections.defaultdict(float)\nfor i in range(n): out[i] = d['x'] + 1",
    "a library's caches": """
double = functools.singledispatch(lambda x: x * 2)
for i in range(n): out[i] = double(2.0) + len(re.sub('a+', '', 'baa')) + np.sqrt(4.0)""",
    "logs": """
log = logging.getLogger('kernel')
for i in range(n):
    log.warning(f'step {i}')
    warnings.warn(f'step {i}', DeprecationWarning)
    print('step', i, str(a[i]) + '.')
    rd.print(i, 'step %s' % i)
    out[i] = 1""",
    "state that is made in the body": """
for i in range(n):
    total, r = Total(), random.Random(0)
    for x in (1, 2): total.add(x * r.randrange(9))
    out[i] = total.value""",
    "a cache that counts its hits": "get = COUNTED.get\nfor i in range(n): out[i] = get(3) + get(4)",
    "a decorator that counts its calls": "for i in range(n): out[i] = twice(a[i])",
    "a log that nothing reads": "for i in range(n):\n    MISSES.append(0)\n    out[i] = NOTE(2.0)",
    "a size that is fixed halfway": "for i in range(n):\n    half = a.shape[0] // 2\n    out[:] += a[:] * half",
    # Variables
    "nonlocal in a helper's loop": """
s = 0.0
def add_all():
    nonlocal s
    for i in range(n): s += a[i]
add_all()
out[0] = s""",
    "a list that nothing else holds": """
xs = [0.0, 1.0]
for i in range(n):
    xs[0] = xs[0] + a[i]
    xs = xs
xs[1] = 5.0
out[0], out[1] = xs""",
    "a class in a kernel": "x = 1\nclass C:\n    x = 2\n    y = x if x else 0\nout[0] = C.y",
    "the order of a chained comparison": "c = itertools.count()\nout[0] = next(c) < next(c) < next(c)",
    # Types
    "isinstance of an argument": "out[0] = isinstance(n, int)\nout[1] = isinstance(n, (float, str))",
    "isinstance of what is computed": """
xs = n / 2, n > 1, a.shape[0], a[0], float(a[0]), a[0] * n, max(n, 2), 1 if n else 2
for k, x in enumerate(xs): out[k] = isinstance(x, int) + 2 * isinstance(x, float) + 4 * isinstance(x, np.generic)""",
    "abstract types": "out[0] = isinstance(n, numbers.Integral)\nout[1] = isinstance(n, collections.abc.Iterable)",
    "isinstance in code that is not rewritten": "out[0] = Checked(n).is_int\nout[1] = np.isscalar(n)",
    "type": "out[0] = type(n) is int\nout[1] = type(a[0]) is np.float32\nout[2] = type(range(n)) is range",
    "hasattr": "for k, x in enumerate([n, a[0], a[0:2]]): out[k] = hasattr(x, 'shape') + 2 * hasattr(x, '__len__')",
    "is, of a bool": "out[0] = (n > 2) is True\nout[1] = (n > 2) is not False\nout[2] = n is True",
    "is, of tiles and arrays": "t = a[0:2]\nout[0] = t is t\nout[1] = t is -t\nout[2] = a is out\nout[3] = n is None",
    "arrays among None": "out[0] = None in (a, out)\nout[1] = a != 'auto'\nout[2] = type(a) in (tuple, list)",
    "operator.is_": "out[0] = operator.is_(n > 2, True)",
    "copies": "out[0] = copy.deepcopy([n])[0]\nout[1] = dataclasses.astuple(Checked(a[1]))[0]",
    "a float exponent": "out[0] = (n * 100000) ** 2.0 / 1e10",
    "~ of a bool under &": "out[:] = rd.where(~(n > 2) & (a[:] > 2), 1, 0)",
    "numpy on sizes": "out[0] = np.prod([n, a.shape[0]])",
    # Ranges
    "the truth of a range": "out[0] = 1 if range(n) else 2\nout[1] = not range(3, n, -1)\nout[2] = bool(range(2, n))",
    "a range of sizes": """
r = range(a.shape[0])
for k, x in enumerate([len(r), r[-1], r == range(8), 3 in r, isinstance(r, range)]): out[k] = x""",
}

IN_PLACE = "changed in place"
REFUSED = {
    # State that changes in a loop
    "a bound method": ("add = Total().add\nfor i in range(n): out[i] = add(a[i])", IN_PLACE),
    "a partial": ("add = functools.partial(Total.add, Total())\nfor i in range(n): out[i] = add(1)", IN_PLACE),
    "random.Random": ("r = random.Random(0)\nfor i in range(n): out[i] = r.randrange(100)", IN_PLACE),
    "the module random": ("random.seed(0)\nfor i in range(n): out[i] = random.random() < 2", IN_PLACE),
    "numpy's generator": ("r = np.random.default_rng(0)\nfor i in range(n): out[i] = r.random() < 2", IN_PLACE),
    "numpy's own generator": ("for i in range(n): out[i] = np.random.rand() < 2", IN_PLACE),
    "torch's own generator": ("for i in range(n): out[i] = torch.rand(1).item() < 2", IN_PLACE),
    "a tensor": ("t = torch.zeros(1)\nfor i in range(n): out[i] = t.add_(1).item() > 3", IN_PLACE),
    "a count that matters late": ("for i in range(n): out[i] = counting() > 4", IN_PLACE),
    "a list that matters late": ("for i in range(n):\n    MISSES.append(0)\n    out[i] = len(MISSES) > 4", IN_PLACE),
    "a module's variable": ("for i in range(n):\n    OTHER.count += 1\n    out[i] = OTHER.count > 4", IN_PLACE),
    "a function's attribute": ("steps.k = 0\nfor i in range(n): steps.k += 1\nout[0] = steps.k", IN_PLACE),
    "a slot": ("s = Slotted()\ns.value = 0\nfor i in range(n): s.value += 1\nout[0] = s.value", IN_PLACE),
    "a stream": ("s = io.StringIO('1112')\nfor i in range(n): out[i] = int(s.read(1) or 0)", IN_PLACE),
    "a queue": ("q = queue.Queue()\nfor i in range(n): q.put(1)\nout[0] = q.qsize() > 3", IN_PLACE),
    "an array.array": ("x = array.array('i', [0])\nfor i in range(n): x[0] += 1\nout[0] = x[0]", IN_PLACE),
    "a weak reference": ("t = Total()\nr = weakref.ref(t)\ndef g():\n    if n: r().add(1)\ng()", IN_PLACE),
    "a context variable": ("v = contextvars.ContextVar('v')\nif n > 2: v.set(1)\nout[0] = v.get(0)", IN_PLACE),
    "nonlocal": ("s = 0\ndef add():\n    nonlocal s\n    s += 1\nfor i in range(n): add()\nout[0] = s", IN_PLACE),
    "nonlocal under the name of a local": (
        "def make(s):\n    def bump():\n        nonlocal s\n        s += 1\n        return s\n    return bump\n"
        "bump = make(0)\nfor i in range(n):\n    s = bump()\n    out[i] = s",
        IN_PLACE,
    ),
    "state out of sight": (
        "import hashlib\nh = hashlib.md5()\nfor i in range(n):\n    h.update(b'1')\n    out[i] = h.digest()[0]",
        "second step",
    ),
    "a cached object": ("if n > 2: settings().value = 2.0\nout[0] = settings().value", IN_PLACE),
    "a function's defaults": ("def g(k=1): return k\nif n > 2: g.__defaults__ = (2,)\nout[0] = g()", IN_PLACE),
    "an object's class": ("t = Total()\nif n > 2: t.__class__ = Lazy\nout[0] = isinstance(t, Lazy)", IN_PLACE),
    "globals()": ("if n > 2: globals()['LAZY'] = None\nout[0] = LAZY is None", IN_PLACE),
    "a thread's own variable": ("t = threading.local()\nif n > 2: t.k = 1\nout[0] = hasattr(t, 'k')", IN_PLACE),
    "an attribute with a computed name": (
        "t = Total()\nfor i in range(n): setattr(t, 'VALUE'.lower(), 1)\nout[0] = t.value",
        IN_PLACE,
    ),
    "a module among torch's children": (
        "class M(torch.nn.Module): pass\nm = M()\nc = M()\nm.add_module('0', c)\nc.k = 0\n"
        "def bump():\n    for child in m.children(): child.k += 1\nfor i in range(n): bump()\nout[0] = c.k > 4",
        IN_PLACE,
    ),
    "a module that counts its calls": ("for i in range(n): out[i] = TICKING() > 4", IN_PLACE),
    # What looks as if nothing read it
    "hits that are read later": ("for i in range(n): COUNTED.get(1)\nout[0] = COUNTED.hits > 4", IN_PLACE),
    "hits that are read by a computed name": (
        "for i in range(n): COUNTED.get(1)\nout[0] = getattr(COUNTED, 'HITS'.lower()) > 4",
        IN_PLACE,
    ),
    "a function's count": ("for i in range(n): twice(1)\nout[0] = twice.tally > 4", IN_PLACE),
    "a function's count, in its dict": (
        "for i in range(n): twice(1)\nout[0] = [*vars(twice).values()][-1] > 4",
        IN_PLACE,
    ),
    "a class's count": ("for i in range(n): COUNTED.get(1)\nout[0] = COUNTED.made > 4", IN_PLACE),
    "a log with a second name": ("for i in range(n): MISSES.append(0)\nout[0] = len(ALIAS['log']) > 4", IN_PLACE),
    "a log that another closure reads": ("for i in range(n): NOTE_TOO(1)\nout[0] = NOTED() > 9", IN_PLACE),
    "a log that a local holds": (
        "t, log = Total(), []\nt.log = log\nfor i in range(n): t.log.append(1)\nout[0] = len(log) > 4",
        IN_PLACE,
    ),
    "a log that a cached function returns": (
        "log = journal()\nfor i in range(n): SERVER.log.append(1)\nout[0] = len(log) > 4",
        IN_PLACE,
    ),
    "a log that a cached function returns later": (
        "for i in range(n): SERVER.log.append(1)\nout[0] = len(journal()) > 4",
        IN_PLACE,
    ),
    "hits that an attrgetter reads": ("for i in range(n): COUNTED.get(1)\nout[0] = HITS(COUNTED) > 4", IN_PLACE),
    "calls that a partial reads": ("for i in range(n): serve()\nout[0] = CALLS() > 4", IN_PLACE),
    "calls that eval reads": ("for i in range(n): serve()\nout[0] = eval('SERVER.calls') > 4", IN_PLACE),
    "calls that format reads": ("for i in range(n): serve()\nout[0] = int('{0.calls}'.format(SERVER))", "`SERVER`"),
    "a namespace that is compared": (
        "def mark(): SERVER.calls = 1\nif n > 2: mark()\nout[0] = SERVER == ONCE",
        IN_PLACE,
    ),
    "hasattr with a computed name": (
        "def mark(): SERVER.seen = 1\nif n > 2: mark()\nout[0] = hasattr(SERVER, 'SEEN'.lower())",
        IN_PLACE,
    ),
    # Additions that are no cache
    "a cached function of a variable": (
        "x = 1.0\ng = functools.cache(lambda: x * 2)\nif n > 2: out[0] = g()\nx = 5.0\nout[1] = g()",
        IN_PLACE,
    ),
    "exactly one of four flags": (
        "seen = set()\nfor k in (0, 2, 4, 5):\n    if n > k: seen.add(k)\nout[0] = len(seen) == 1",
        IN_PLACE,
    ),
    "a flag for the first step": (
        "seen = set()\nfor i in range(n):\n    out[i] = 1 in seen\n    seen.add(1)",
        "second step",
    ),
    "a flag read after the loop": ("seen = set()\nfor i in range(n): seen.add(1)\nout[0] = len(seen)", IN_PLACE),
    "a flag read on the other side": ("d = {}\nif n > 2: d['x'] = 1\nelse: out[0] = d.get('x', 0)", IN_PLACE),
    "two flags that cancel": (
        "d = {}\nif n > 2: d['x'] = 1\nelse: d['y'] = 1\nout[0] = d.get('x', 0) - d.get('y', 0)",
        IN_PLACE,
    ),
    "a memo's size": ("if n > 2: memoised(3)\nout[0] = len(MEMO)", IN_PLACE),
    "a cached index": ("d = {}\nfor i in range(n): out[i] = d.setdefault('first', i)", "inside a run-time loop"),
    "a cached load of what is written": (
        "first = functools.cache(lambda: out[0:4])\nfor i in range(n): out[0:4] = first() + 1",
        "load it again",
    ),
    "state that the next call would see": ("out[0] = counting()", "its next call"),
    # Generators
    "a generator under enumerate": ("for k, i in enumerate(steps(n)): out[i] = k", "used directly by a `for`"),
    "a generator under sum": ("out[0] = sum(1 for _ in steps(n))", "used directly by a `for`"),
    "a generator that is also advanced by next": ("g = steps(n)\nfor i in g: out[i] = next(g, 0)", "used directly"),
    "a return from a generator's loop": (
        "def first():\n    for i in steps(n): return 5\n    return 6\nout[0] = first()",
        "left unfinished",
    ),
    "state in a generator's consumer": ("t = Total()\nfor i in steps(n): t.add(1)\nout[0] = t.value", IN_PLACE),
    # Variables
    "an import in a branch": (
        "if n > 2: from math import floor as g\nelse: from math import ceil as g\nout[0] = g(0.5)",
        "both sides",
    ),
    "a list that is chosen": ("p, q = [1], [2]\nxs = p if n else q\nxs[0] = 5\nout[0] = p[0]", "as a copy"),
    "a carried list with two names": (
        "xs = ys = [0]\nfor i in range(n):\n    xs[0] += 1\n    xs = xs\nout[0] = ys[0]",
        "as a copy",
    ),
    "two kinds of named tuple": ("out[0] = (Point(1, 2) if n else Swapped(1, 2)).x", "both sides"),
    "an enum's value": ("out[0] = (Mode.A if n else Mode.B).value == 1", "no attribute 'value'"),
    "a reversed range used twice": (
        "r = reversed(range(n))\nfor i in r: out[i] = 1\nfor i in r: out[i] = 2",
        "used up",
    ),
    "a refusal that is caught": ("out[0] = Careful(a[1]).number", "known at compile time"),
    # The data model
    "an array compared": ("out[:] = a[:] * (a != 3)", "a is an array"),
    "an array among others": ("out[0] = a in (3, out)", "a is an array"),
    "a copy of an array": ("b = copy.copy(out)\nb[0] = 1", "out is an array"),
    "an array's class": ("out[0] = isinstance(a, np.ndarray)", "every library"),
    "an array's type": ("out[0] = type(a) in (np.ndarray, tuple)", "every library"),
    "the type of a carried scalar": ("s = 0\nfor i in range(n): s += i\nout[0] = isinstance(s, int)", "at run time"),
    "is, of numbers": ("out[0] = (n + 0) is n", "write =="),
    "is, of carried tiles": ("t = u = a[0:2]\nfor i in range(n): t = -t\nout[0] = t is u", "at run time"),
    "~ of a bool": ("out[0] = ~(n > 2)", "write `not`"),
    "a range compared": ("out[0] = range(n) == range(0)", "known at compile time"),
    "a range in any": ("out[0] = any([range(n)])", "known at compile time"),
    "the truth of work items": ("out[0] = 1 if rd.parallel(n) else 2", "directly in a `for`"),
    "spans compared": ("out[0] = rd.span(0, 2) == rd.span(0, 2)", "compare their starts"),
    "a bool as an index": ("out[0] = a[0:2][True].sum()", "does not index"),
    "np.median": ("out[0:2] = np.median(a[0:2])", "numpy's functions"),
    "np.size": ("out[0] = np.size(a[0:2])", "numpy's functions"),
    "np.dot": ("out[0:2] = np.dot(a[0:2], a[0:2])", "numpy's functions"),
    "an attribute that only numpy has": ("out[0] = getattr(a[0:2], 'size', 1)", "no attribute 'size'"),
    "str": ("out[0] = len(str(n))", "can only be shown"),
    "an f-string as a key": ("out[0] = {'k3': 1}.get(f'k{n}', 0)", "can only be shown"),
    "%": ("out[0] = '3.' == '%s' % n + '.'", "can only be shown"),
    "format": ("out[0] = '{}'.format((n, 1)).startswith('(3')", "can only be shown"),
}


def source_of(body):
    return HEAD + textwrap.indent(body.strip(), "    ") + "\n"


def assert_as_plain_python(source, run, counts=range(7)):
    a = np.float32([3, 1, 4, 1, 5, 9, 2, 6])
    for n in counts:
        plain.run(source, a, want := blank(8), n)
        run(a, got := blank(8), n)
        np.testing.assert_allclose(got, want, rtol=1e-6, err_msg=f"n = {n}")


@pytest.mark.filterwarnings("ignore:step")
@pytest.mark.parametrize("name", RIGHT)
def test_it_gives_what_plain_python_gives(name):
    kernel = kernel_from(source := source_of(RIGHT[name]))
    assert_as_plain_python(source, kernel)
    assert_as_plain_python(source, kernel.reference, [3])  # which traces it again


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused(name):
    body, saying = REFUSED[name]
    plain.run(source := source_of(body), np.ones(8, np.float32), blank(8), 3)
    with pytest.raises(rd.CompileError, match=saying) as caught:
        kernel_from(source).compile(blank(8), blank(8), 3)
    assert caught.value.position.text in source


def test_the_checks_of_a_fill_leave_the_state_as_one_trace_does(capsys):
    kernel = kernel_from(
        source_of("print('traced')\nfor i in range(n):\n    print('body')\n    out[i] = memoised(3) + bounded(4)")
    )
    kernel.compile(blank(8), blank(8), 3)
    scope = kernel.__wrapped__.__globals__
    assert (scope["MEMO"], scope["MISSES"]) == ({3: 1.5}, [3, 4])
    assert capsys.readouterr().out == "traced\nbody\n"


def test_a_count_that_nothing_reads_is_of_one_trace():
    kernel = kernel_from(source_of("for i in range(n):\n    MISSES.append(0)\n    out[i] = COUNTED.get(1)"))
    kernel.compile(blank(8), blank(8), 3)
    scope = kernel.__wrapped__.__globals__
    assert (scope["MISSES"], scope["COUNTED"].asked, scope["COUNTED"].hits) == ([0], {1: 1}, 0)


def test_what_the_code_does_not_mention_is_left_alone(monkeypatch):
    """A score function may close over a whole model or server, which other threads are changing."""
    kernel = kernel_from(
        "import torch\nclass Model(torch.nn.Module): pass\n"
        "model, memo = Model(), {}\nmodel.scale, model.requests, model.layer = 2.0, [], torch.nn.Linear(2, 2)\n"
        "def f(out, n):\n    for i in range(n):\n        out[i] = memo.setdefault(0, model.scale)\n"
    )
    model, sent, visited, visit = kernel.__wrapped__.__globals__["model"], [], [], Snapshot._visit

    def meanwhile(snapshot, name, x):
        visited.append(x)
        for each in model.requests, sent:
            each.append(len(each))
        visit(snapshot, name, x)

    monkeypatch.setattr(Snapshot, "_visit", meanwhile)
    kernel(out := blank(3), 2)
    assert out.tolist() == [2, 2, 77]
    assert model.requests == sent
    assert not any(x is model.layer for x in visited)


def test_a_cache_cannot_hand_one_call_the_run_time_values_of_another():
    kernel = kernel_from(
        "import functools\n@functools.cache\ndef first(key):\n    return LATEST[0]\nLATEST = [None]\n"
        "def f(out, n):\n    LATEST[0] = n\n    out[0] = first(0)\n"
    )
    refused(kernel, blank(8), 3, saying="its next call", at="def f")
    refused(kernel, blank(8), 3, saying="kept from an earlier call", at="first(0)")


def test_an_array_passed_twice_is_itself():
    kernel = kernel_from("def f(a, b, out):\n    out[0] = a is b\n")
    a, b, out = blank(2), blank(2), blank(1)
    for second, want in (b, 0), (a, 1), (b, 0):
        kernel(a, second, out)
        assert out[0] == want


def test_torchs_types_compare_as_raddles():
    import torch

    kernel = kernel_from(
        "import torch\ndef f(a, out):\n"
        "    out[0] = a.dtype == torch.float16\n    out[1] = a.dtype is not torch.float16\n"
        "    out[2] = a.dtype in (torch.float16, torch.int64)\n    out[3] = torch.float32 == a.dtype\n"
    )
    kernel(torch.ones(1, dtype=torch.float16), out := torch.ones(4))
    assert out.tolist() == [1, 0, 1, 0]


class RandomProgram:
    """Loops, branches and generators around statements that use plain variables, and now and then other state."""

    STATE = (
        "seen.add({k})",
        "s += len(seen)",
        "t += {k} in seen",
        "d.setdefault({k}, {k})",
        "s += d.get({k}, 7)",
        "t += memoised({k})",
        "s += ramp(4).sum()",
        "t += total.add({k})",
        "s += next(ticks) > 3",
        "xs[0] = s",
        "xs = [t, xs[0]]",
        "xs, ys = ys, xs",
        "t += xs[0] - ys[1]",
    )

    def __init__(self, chance):
        self.chance, self.indices = chance, ["n"]

    def statement(self):
        index, k = self.chance.choice(self.indices), self.chance.randint(1, 2)
        if self.chance.random() < 0.35:
            return self.chance.choice(self.STATE).format(k=k)
        return self.chance.choice([f"s += a[{index}]", f"s, t = t, s + {k}", f"out[{index}] += s", f"t = t and {k}.0"])

    def block(self, depth):
        lines = []
        for _ in range(self.chance.randint(1, 3)):
            kind, index = self.chance.random() if depth < 2 else 1, self.chance.choice(self.indices)
            if kind < 0.35:
                lines.append(f"for i{depth} in {self.chance.choice(['range', 'steps', 'evens'])}({index}):")
                self.indices.append(f"i{depth}")
                lines += [f"    {line}" for line in self.block(depth + 1)]
                self.indices.pop()
            elif kind < 0.55:
                for head in f"if {index} % 3 == 1:", "else:":
                    lines += [head, *(f"    {line}" for line in self.block(depth + 1))]
            else:
                lines.append(self.statement())
        return lines

    def source(self):
        start = [
            "s, t, xs, ys = 0.0, 1.0, [1.0, 2.0], [3.0, 4.0]",
            "seen, d, total, ticks = set(), {}, Total(), itertools.count()",
        ]
        return source_of("\n".join([*start, *self.block(0), self.statement(), "out[7] = s + 3 * t"]))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.sampled(5)
def test_a_random_program_gives_what_plain_python_gives_or_is_refused(seed):
    chance, right = random.Random(seed), 0
    for _ in range(40):
        source = RandomProgram(chance).source()
        print(source[len(HEAD) :], file=sys.stderr)
        try:
            assert_as_plain_python(source, kernel_from(source).reference, [0, 1, 5])
            right += 1
        except rd.CompileError as error:
            assert any(words in str(error) for words in (IN_PLACE, "as a copy"))
    assert right >= 15
