"""Rolls the steps of a `while` that Python has run back into a loop, if they differ only in integers that count.

Python decides a condition such as `k < 4096`, so the steps are traced one by one, and each may do what it likes with
`k`. If they turn out to be alike, one run-time loop does the same, and can be pipelined.

    s1 = add s0, load x[0]
    s2 = add s1, load x[64]         =>      s3 = for k in range(0, 192, 64), from s = s0
    s3 = add s2, load x[128]                    yield add s, load x[k]
"""

from collections.abc import Iterator, Sequence

from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Value, literal
from raddle.ir.edit import clone, substitute
from raddle.ir.types import INT32_MAX, int32

FEWEST_STEPS = 5  # that are worth a loop


class _Unlike(Exception):
    """The steps differ in a way that a loop cannot stand for."""


def roll_up(body: Block, loops: Sequence[list[list[Op]]]) -> None:
    """Rolls up what it can of these loops in the program's body. Each is the ops of its steps; inner ones are first."""
    replaced: dict[Op, list[Op]] = {}
    for loop in loops:
        every_step = [list(_current(step, replaced)) for step in loop]
        for steps in every_step, every_step[1:]:  # a first step often does more, or less, than the others
            try:
                rolled = _roll(body, steps)
            except _Unlike:
                continue
            replaced.update({op: [] for step in steps for op in step})
            replaced[steps[0][0]] = [rolled]
            break


def _current(ops: list[Op], replaced: dict[Op, list[Op]]) -> Iterator[Op]:
    """The ops that stand for these, now that some have been rolled up."""
    for op in ops:
        if op in replaced:
            yield from _current(replaced[op], replaced)
        else:
            yield op


def _roll(body: Block, steps: list[list[Op]]) -> Op:
    """Replaces the steps with a loop, and returns that."""
    first, last = Block(ops=steps[0]), Block(ops=steps[-1])
    has_accesses = any("window" in op.attrs or "array" in op.attrs for op in first.walk())
    if not has_accesses or any(op.kind == "parallel" for op in first.walk()):
        raise _Unlike
    _check_same_ops(steps)
    block = next((block for block in body.blocks() if steps[0][0] in block.ops), None)
    if block is None:  # it was traced only to be looked at
        raise _Unlike

    roller = _Roller(steps)
    loop = roller.loop()
    after = roller.results_for_last_step(loop)
    at = block.ops.index(steps[0][0])
    span = slice(at, block.ops.index(last.ops[-1]) + 1)
    unrolled = block.ops[span]
    block.ops[span] = [loop]
    used = {value for values in _operand_lists(body) for value in values}
    if any(value in used and value not in after for op in unrolled for value in op.results):
        block.ops[at : at + 1] = unrolled  # Python has kept a tile that the loop does not give
        raise _Unlike
    substitute(body, after)
    return loop


def _check_same_ops(steps: list[list[Op]]) -> None:
    """Raises `_Unlike` unless the steps have the same ops, but for which values those take."""
    first = _outline(Block(ops=steps[0]))
    if any(_outline(Block(ops=step)) != first for step in steps[1:]):
        raise _Unlike


def _outline(block: Block) -> list[object]:
    """All that there is to a block, but for which values it uses."""
    outline: list[object] = [_types(block.params), _types(block.yields)]
    for op in block.ops:
        inside = [_outline(inner) for inner in op.blocks]
        outline.append((op.kind, op.attrs, op.role and op.role.name, _types(op.args), _types(op.results), inside))
    return outline


def _types(values: list[Value]) -> list[object]:
    """The element type and the shape of each value."""
    return [(value.dtype, value.shape) for value in values]


def _operand_lists(block: Block) -> list[list[Value]]:
    """The lists in which the block's ops, at any depth, name the values that they use."""
    lists = []
    for op in block.walk():
        lists += [op.args, *(inner.yields for inner in op.blocks)]
    return lists


def _defined(step: list[Op]) -> list[Value]:
    """The values that a step defines, at any depth, in order."""
    return [value for op in Block(ops=step).walk() for value in op.defined()]


class _Roller:
    """Builds the loop for some steps that have the same ops."""

    def __init__(self, steps: list[list[Op]]) -> None:
        self._steps = steps
        self._defined = [_defined(step) for step in steps]
        self._origins = {
            value: (number, place) for number, values in enumerate(self._defined) for place, value in enumerate(values)
        }
        self._index = Value(int32, name="index")
        self._indices: range | None = None  # those of the first integer that is found to count
        self._counting = Builder([], steps[0][0].position)  # for the other integers that do
        self._params: dict[tuple[int, object], Value] = {}  # by the place of what is passed on, and what it starts as
        self._initial: list[Value] = []

    def loop(self) -> Op:
        """The loop's op. It reads each operand off all the steps together."""
        body = Block(ops=clone(self._steps[0], {}))
        own = _defined(body.ops)
        in_steps = [_operand_lists(Block(ops=step)) for step in self._steps]
        for operands, *theirs in zip(_operand_lists(body), *in_steps):
            operands[:] = [self._operand(values, own) for values in zip(*theirs)]
        body.ops[:0] = self._counting.ops
        body.params = [self._index, *self._params.values()]
        body.yields = [own[place] for place, _ in self._params]

        indices = self._indices or range(len(self._steps))
        args = [literal(indices.start), literal(indices.stop), *self._initial]
        results = [param.like() for param in self._params.values()]
        return Op("for", args, results, self._counting.position, {"step": indices.step}, [body])

    def results_for_last_step(self, loop: Op) -> dict[Value, Value]:
        """For each value of the last step that the loop carries, the result that stands for it."""
        return {self._defined[-1][place]: result for (place, _), result in zip(self._params, loop.results)}

    def _operand(self, values: Sequence[Value], own: list[Value]) -> Value:
        """The one value that stands for these, which the steps take at one place. `own` are those the body defines."""
        first, second = values[:2]
        origins = [self._origins.get(value) for value in values]
        if not any(origins):
            return first if all(value.identity == first.identity for value in values) else self._counter(values)
        _, place = self._origins.get(second, (0, -1))
        if origins == [(number, place) for number in range(len(values))]:
            return own[place]
        if origins != [None, *((number, place) for number in range(len(values) - 1))]:
            raise _Unlike
        if (place, first.identity) not in self._params:
            self._params[place, first.identity] = Value(second.dtype, second.shape, second.name)
            self._initial.append(first)
        return self._params[place, first.identity]

    def _counter(self, values: Sequence[Value]) -> Value:
        """A scalar that is each of these literals in turn, if they are integers that are evenly spaced."""
        if any(value.literal is None or value.dtype != int32 for value in values):
            raise _Unlike
        numbers = [int(value.literal) for value in values]
        start, step = numbers[0], numbers[1] - numbers[0]
        stop = start + step * len(numbers)
        if step == 0 or abs(start) + abs(stop) > INT32_MAX or numbers != list(range(start, stop, step)):
            raise _Unlike
        self._indices = indices = self._indices or range(start, stop, step)
        if (start, step) == (indices.start, indices.step):
            return self._index
        build = self._counting
        number = build("floordiv", build("sub", self._index, indices.start), indices.step)
        return build("add", start, build("mul", number, step))
