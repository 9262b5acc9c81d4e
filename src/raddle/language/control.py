"""Loops and branches. Rewritten source calls these, and each decides whether Python or the kernel runs it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from raddle.ir.core import Block, Role, Value
from raddle.ir.types import boolean, int32
from raddle.language.context import current, refuse
from raddle.language.tiles import Tile, apply, as_index, as_value, common_type, natural_type
from raddle.language.variables import Snapshot, Unavailable, can_carry, captured, leaves, mapped, refilled

Variables = Mapping[str, Any]


@dataclass
class Parallel:
    extents: Sequence[Any]

    def __iter__(self) -> NoReturn:
        refuse("rd.parallel works only directly in a `for` statement")


@dataclass
class Range:
    start: Any
    stop: Any
    step: int

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.start, self.stop, self.step))

    def __reversed__(self) -> "Range":
        steps = -((self.start - self.stop) // self.step)
        return Range(self.start + (steps - 1) * self.step, self.start - self.step, -self.step)


@dataclass
class Pin:
    name: str

    def __enter__(self) -> None:
        self.outer, current().role = current().role, Role(self.name)

    def __exit__(self, *_: object) -> None:
        current().role = self.outer


def pinned(manager: Any) -> Pin:
    if not isinstance(manager, Pin):
        refuse("`with` takes only rd.role(...) in a kernel")
    return Pin(manager.name)


def make_range(*args: Any) -> range | Range:
    if not any(isinstance(arg, Tile) for arg in args) or len(args) > 3:
        return range(*args)
    start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    return Range(start, stop, range(0, 0, step).step)


def _read(variables: Variables, names: Sequence[str]) -> list[Any]:
    return [variables.get(name, Unavailable(f"`{name}` is used before it is assigned")) for name in names]


def _named(value: Value, name: str) -> Value:
    value.name = name
    return value


class Loop:
    """`for` over a range or over work items traces its body once; over anything else it unrolls."""

    def __init__(self, iterable: Any, targets: Sequence[str], names: Sequence[str], variables: Variables) -> None:
        self.iterable, self.targets, self.names = iterable, targets, names
        self.dynamic = isinstance(iterable, range | Range | Parallel)
        if not self.dynamic:
            return
        self.build, self.snapshot = current().build, Snapshot(variables, [*targets, *names])
        self.before = dict(zip(names, _read(variables, names)))
        if isinstance(iterable, Parallel):
            if len(current().open) > 1:
                refuse("rd.parallel must be the outermost loop, outside any run-time branch; give it several extents")
            self.bounds = [as_index(extent, "an extent") for extent in iterable.extents]
            self.initial = {}
        else:
            self.bounds = [as_index(bound, "a loop bound") for bound in (iterable.start, iterable.stop)]
            self.initial = {n: mapped(x, as_value) for n, x in self.before.items() if n not in targets and can_carry(x)}
        self.params = {
            name: refilled(x, [_named(v.like(), name) for v in leaves(x)]) for name, x in self.initial.items()
        }
        self.indices = [Value(int32) for _ in range(len(self.bounds) if isinstance(iterable, Parallel) else 1)]

    def __iter__(self) -> Iterator[Any]:
        if not self.dynamic:
            return current().unroll(iter(self.iterable))
        current().enter(Block([*self.indices, *leaves(list(self.params.values()))]))
        sign = -1 if getattr(self.iterable, "step", 1) < 0 else 1
        current().loops += [(index, current().steps, sign) for index in self.indices]
        for index, name in zip(self.indices, self.targets):
            index.name = name
        return iter([tuple(map(Tile, self.indices)) if len(self.indices) > 1 else Tile(self.indices[0])])

    def enter(self, variables: Variables) -> list[Any]:
        def inside(name: str) -> Any:
            if name in self.targets or not self.dynamic:
                return _read(variables, [name])[0]
            if name in self.params:
                return mapped(self.params[name], Tile)
            if isinstance(self.iterable, Parallel):
                return Unavailable(f"work items are independent, so `{name}` cannot pass from one to the next")
            return Unavailable(f"to be carried by this loop, `{name}` must be a tile or a number before it starts")

        return [inside(name) for name in self.names]

    def leave(self, variables: Variables) -> list[Any]:
        if not self.dynamic:
            return _read(variables, self.names)
        self.snapshot.check(variables)
        body, after = current().open[-1], dict(zip(self.names, _read(variables, self.names)))
        passed = {name: self._passed(name, after[name]) for name in self.params}
        body.yields = leaves([x for x in passed.values() if x is not None])
        used = {*body.yields, *(value for op in body.ops for value in op.reads())}
        for name in [name for name, x in passed.items() if x is None]:
            if used.intersection(leaves(self.params.pop(name))):
                refuse(
                    f"`{name}` enters this loop as {mapped(self.initial[name], Tile)!r} but ends a step as "
                    f"{after[name]!r}; a carried variable keeps its shape and type"
                )
            del self.initial[name]
        body.params[len(self.indices) :] = leaves(list(self.params.values()))
        current().close()
        results = {name: mapped(x, Value.like) for name, x in self.params.items()}
        if isinstance(self.iterable, Parallel):
            self.build.op("parallel", self.bounds, [], [body])
        else:
            args = [*self.bounds, *leaves(list(self.initial.values()))]
            self.build.op("for", args, leaves(list(results.values())), [body], step=self.iterable.step)
        reason = f"has no value after the loop at {self.build.position}; to keep it, give it its shape and type before"
        return [mapped(results[n], Tile) if n in results else Unavailable(f"`{n}` {reason}") for n in self.names]

    def _passed(self, name: str, tree: Any) -> list[Value] | None:
        params = leaves(self.params[name])
        if not can_carry(self.before[name], tree):
            return None
        for param, x in zip(params, leaves(tree)):
            if getattr(x, "shape", ()) != param.shape or param.dtype != (
                x.dtype if isinstance(x, Tile) else common_type(Tile(param), x)
            ):
                return None
        return [as_value(x, param.dtype) for param, x in zip(params, leaves(tree))]


def _truth(condition: Any) -> Value | bool:
    if not isinstance(condition, Tile):
        return bool(condition)
    if condition.shape:
        refuse(f"a condition must be a scalar, not {condition!r}; use rd.where, or & | ~, on tiles")
    return bool(condition) if condition.value.literal is not None else as_value(condition, boolean)


class Branch:
    """`if` on a run-time scalar traces both sides and merges what they assign."""

    def __init__(self, condition: Any, names: Sequence[str], variables: Variables) -> None:
        self.condition, self.names = _truth(condition), names
        self.dynamic = isinstance(self.condition, Value)
        if self.dynamic:
            self.build, self.snapshot = current().build, Snapshot(variables, names)
            self.before, self.blocks = _read(variables, names), [Block(), Block()]
            current().enter(self.blocks[0])

    def runs(self, side: bool) -> bool:
        return self.dynamic or self.condition == side

    def switch(self, variables: Variables) -> list[Any]:
        self.first = _read(variables, self.names)
        if not self.dynamic:
            return self.first
        self.snapshot.check(variables)
        current().open[-1] = self.blocks[1]
        return self.before

    def merge(self, variables: Variables) -> list[Any]:
        second = _read(variables, self.names)
        if not isinstance(self.condition, Value):
            return second
        self.snapshot.check(variables)
        current().open.pop()
        results: list[Value] = []
        merged = [self._merge(name, a, b, results) for name, a, b in zip(self.names, self.first, second)]
        for block in self.blocks:
            current().open.append(block)
            current().close()
        self.build.op("if", [self.condition], results, self.blocks)
        return merged

    def _merge(self, name: str, first: Any, second: Any, results: list[Value]) -> Any:
        if first is second:
            return first
        pairs = list(zip(leaves(first), leaves(second)))
        if not can_carry(first, second) or not all(_alike(a, b) for a, b in pairs):
            return Unavailable(
                f"`{name}` must have one shape and type on both sides of the run-time branch at {self.build.position}"
            )
        for pair in pairs:
            for block, x in zip(self.blocks, pair):
                current().open.append(block)
                block.yields.append(as_value(x, common_type(*pair)))
                current().open.pop()
            results.append(_named(self.blocks[0].yields[-1].like(), name))
        return refilled(first, map(Tile, results[len(results) - len(pairs) :]))


def _alike(a: Any, b: Any) -> bool:
    shape = getattr(a, "shape", ())
    return shape == getattr(b, "shape", ()) and (not shape or a.dtype == b.dtype)


def choose(condition: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """A conditional expression."""
    name = "the result"
    branch = Branch(condition, [name], captured(first) | captured(second))
    if not branch.dynamic:
        return first() if branch.runs(True) else second()
    branch.switch({name: first(), **captured(first), **captured(second)})
    (result,) = branch.merge({name: second(), **captured(first), **captured(second)})
    return result.explain() if isinstance(result, Unavailable) else result


def both(left: Any, right: Callable[[], Any]) -> Any:
    return choose(left, right, lambda: left)


def either(left: Any, right: Callable[[], Any]) -> Any:
    return choose(left, lambda: left, right)


def negate(x: Any) -> Any:
    truth = _truth(x)
    return apply("not", Tile(truth)) if isinstance(truth, Value) else not truth


def extreme(builtin: Callable[..., Any], kind: str) -> Callable[..., Any]:
    """`min` or `max`, for run-time scalars too."""

    def function(*args: Any, **options: Any) -> Any:
        items = list(args[0]) if len(args) == 1 else list(args)
        if options or not any(isinstance(item, Tile) for item in items):
            return builtin(items, **options)
        if any(getattr(item, "shape", ()) for item in items):
            refuse(f"{builtin.__name__} takes scalars; use rd.{kind} on tiles")
        result, *rest = items
        for item in rest:
            result = apply(kind, result, item)
        return result

    return function


def cast(builtin: type) -> Callable[..., Any]:
    """`int`, `float` or `bool`, for run-time scalars too."""

    def function(*args: Any, **options: Any) -> Any:
        if args and isinstance(args[0], Tile):
            return args[0].astype(natural_type(builtin()))
        return builtin(*args, **options)

    return function


def leaving(enclosing: Sequence[Loop | Branch], statement: str) -> None:
    if any(region.dynamic for region in enclosing):
        advice = "assign to a variable and return it after" if statement == "return" else "check before the call"
        refuse(f"`{statement}` inside a run-time loop or branch is not supported; {advice}")
