"""The ops as `torch.ops.raddle.*`. Importing this registers them, and so does calling one under `torch.compile`.

A schema has no unions, functions or optional results. So a scale is a tensor and a number, a window is two numbers, a
function or a type is the text that it is known by here, and a result that was not asked for is empty.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, get_args

import torch

from raddle import ops
from raddle.api.arguments import View
from raddle.api.kernel import MAX_REMEMBERED
from raddle.ir.types import as_dtype
from raddle.language.reads import Reads, reads_of
from raddle.ops import autograd, batching, transforms
from raddle.ops._attention import attention_backward
from raddle.ops._delta import gated_delta_rule_backward
from raddle.ops.checks import refuse_bool_scales
from raddle.ops.operation import Operation

__all__: list[str] = []

_known: dict[str, Any] = {}
_reads: dict[str, Reads] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_of(x: Any) -> str:
    _known[name := f"{getattr(x, '__name__', x)} at {id(x):x}"] = x
    if inspect.isfunction(x):
        vars(x)["raddle_name"] = name
    return name


def _named(x: Any) -> Any:
    """Compiled code checks only a function's code, which those from one factory share, and the attributes it reads."""
    name = None if x is None else _name_of(x)
    if inspect.isfunction(x) and hasattr(x, "__wrapped__") and inspect.isfunction(x.__wrapped__):
        _named(x.__wrapped__)  # functools.wraps copies the name, so that alone does not tell wrappers apart
    return x.raddle_name if inspect.isfunction(x) else name  # type: ignore[attr-defined]


def _reads_now(name: str) -> Reads:
    if (reads := _reads.get(name)) is None or not reads.unchanged():
        if len(_reads) >= MAX_REMEMBERED:
            _reads.clear()
        reads = _reads[name] = reads_of([_known[name]])
    return reads


class _Form(NamedTuple):
    """How a parameter of an op appears in its schema, where {} is its name."""

    declarations: list[str]
    encode: Callable[[Any], list[Any]] = lambda x: [x]
    decode: Callable[..., Any] = lambda x: x


def _form(parameter: inspect.Parameter, alias: str) -> _Form:
    kinds, default = get_args(parameter.annotation) or (parameter.annotation,), parameter.default
    optional, given = "?" * (default is None), f"={default!r}" * (default is not parameter.empty)
    if ... in kinds:
        return _Form(["Tensor[]? {}=None"], lambda x: [list(x)], lambda x: tuple(x or ()))
    if View in kinds and float in kinds:
        declarations = ["Tensor? {}=None", "float? {}_number=None"]
        return _Form(
            declarations, lambda x: [x, None] if torch.is_tensor(x) else [None, x], lambda x, y: y if x is None else x
        )
    if isinstance(default, tuple):
        return _Form(["SymInt? {}_left=None", "SymInt? {}_right=None"], list, lambda *pair: pair)
    if kind := {View: f"Tensor{alias}", float: "float", bool: "bool", int: "int", str: "str"}.get(kinds[0]):
        return _Form([f"{kind}{optional} {{}}{given}"])
    return _Form(["str? {}=None"], lambda x: [_named(x)], lambda x: _known.get(x, x))


def _matmul(x: Any) -> Iterator[Any]:
    shape = (*torch.broadcast_shapes(x.a.shape[:-2], x.b.shape[:-2]), x.a.shape[-2], x.b.shape[-1])
    yield x.a.new_empty(shape, dtype=_wide(x.a) if x.out_dtype is None else getattr(torch, as_dtype(x.out_dtype).name))


def _attention(x: Any) -> Iterator[Any]:
    *batch, length, heads, _ = x.q.shape
    yield x.q.new_empty((*batch, length, heads, x.v.shape[-1]), dtype=_wide(x.q))
    yield x.q.new_empty((*batch, heads, length) if x.return_lse else 0, dtype=torch.float32)


def _append_to_cache(x: Any) -> Iterator[Any]:
    yield x.lengths.new_empty(x.lengths.shape)


def _gated_delta_rule(x: Any) -> Iterator[Any]:
    sizes = (x.k.shape[3], x.v.shape[3])[:: -1 if x.state_v_first else 1]
    state = (x.v.shape[0] if x.offsets is None else x.offsets.shape[0] - 1, x.v.shape[2], *sizes)
    yield x.v.new_empty(x.v.shape)
    yield x.v.new_empty(state if x.slots is None else 0, dtype=torch.float32)
    yield x.v.new_empty((x.snapshots, *state) if x.snapshots else 0, dtype=torch.float32)


def _wide(x: Any) -> Any:
    return torch.bfloat16 if x.dtype.itemsize == 1 else x.dtype


class _Registered:
    def __init__(
        self,
        name: str,
        op: Operation,
        fakes: Callable[[Any], Iterator[Any]],
        results: int,
        written: tuple[str, ...] = (),
    ) -> None:
        self.op, self.results, self.name = op, results, f"raddle::{name}"
        parameters = list(inspect.signature(self.op._function).parameters.values())[1:]
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.forms = {p.name: _form(p, f"({p.name[0]}!)" * (p.name in written)) for p in parameters}
        self._places: list[tuple[str, Callable[..., Any], int, int]] = []  # of each option's parts in the schema
        start = 0
        for option, form in self.forms.items():
            self._places.append((option, form.decode, start, start + len(form.declarations)))
            start += len(form.declarations)
        declared = ", ".join(text.format(name) for name, form in self.forms.items() for text in form.declarations)
        self._texts = [place for place, text in enumerate(declared.split(", ")) if text.startswith("str? ")]
        schema = f"({declared}) -> ({', '.join(['Tensor'] * results)})"
        custom = torch.library.custom_op(self.name, self.run, mutates_args=written, schema=schema)
        custom.register_fake(functools.partial(self._fake, fakes))
        self.definition, self.custom = custom, getattr(torch.ops.raddle, name).default

    def __call__(self, options: dict[str, Any]) -> Any:
        given = self.defaults | options
        return self.custom(*[x for name, form in self.forms.items() for x in form.encode(given[name])])

    def decoded(self, given: Sequence[Any]) -> dict[str, Any]:
        """The op's options, from the custom op's arguments. Torch leaves out the last if they have their defaults."""
        options, padded = dict(self.defaults), [*given, None]
        for name, decode, start, stop in self._places:
            if start >= len(given):
                break
            options[name] = decode(*padded[start:stop])
        return options

    def reads(self, given: tuple[Any, ...]) -> list[Reads]:
        """Those of each function among all of a call's arguments."""
        return [_reads_now(given[place]) for place in self._texts if given[place] in _known]

    def packed(self, results: list[Any]) -> Any:
        return tuple(results) if self.results > 1 else results[0]

    def _fake(self, fakes: Callable[[Any], Iterator[Any]], *given: Any) -> Any:
        transforms.refuse_fake_tangents(self.name, given)
        return self.packed([*fakes(SimpleNamespace(**self.decoded(given)))])

    def run(self, *given: Any) -> Any:
        transforms.refuse_tangents(self.name, given)
        options = self.decoded(given)
        with torch.no_grad():
            made = self.op._eagerly((), options)
        made = [*made] if isinstance(made, tuple) else [made]
        made = [x if x is not options.get("state") else None for x in made] + [None] * (self.results - len(made))
        return self.packed([given[0].new_empty(0, dtype=torch.float32) if x is None else x for x in made])


def _backward(op: Operation, *names: str) -> _Registered:
    """The op gives the gradients of these arguments."""

    def fakes(x: Any) -> Iterator[Any]:
        for each in (getattr(x, name) for name in names):
            yield x.q.new_empty(0, dtype=torch.float32) if each is None else each.new_empty(each.shape)

    return _Registered(op._name, op, fakes, len(names))


DIFFERENTIABLE = {
    "matmul": ("a", "b"),
    "attention": ("q", "k", "v", "sinks"),
    "gated_delta_rule": ("q", "k", "v", "g", "beta", "state", "a_log", "dt_bias"),
}
_OPERANDS = {"matmul": ("a", "b"), "attention": ("q", "k", "v"), "gated_delta_rule": ("q", "k", "v")}  # autocast's
_AUTOCAST = (torch.float32, torch.bfloat16, torch.float16)
OPS = {
    "matmul": _Registered("matmul", ops.matmul, _matmul, 1),
    "attention": _Registered("attention", ops.attention, _attention, 2),
    "append_to_cache": _Registered("append_to_cache", ops.append_to_cache, _append_to_cache, 1, ("k_cache", "v_cache")),
    "gated_delta_rule": _Registered("gated_delta_rule", ops.gated_delta_rule, _gated_delta_rule, 3),
    "gated_delta_rule_": _Registered("gated_delta_rule_", ops.gated_delta_rule, _gated_delta_rule, 3, ("state",)),
    "attention_backward": _backward(attention_backward, *DIFFERENTIABLE["attention"]),
    "gated_delta_rule_backward": _backward(gated_delta_rule_backward, *DIFFERENTIABLE["gated_delta_rule"]),
}


def _register_rules(name: str) -> None:
    """Teaches autograd and the function transforms about an op."""
    op, gradients = OPS[name], None
    if name in DIFFERENTIABLE:
        gradients = autograd.Gradients(OPS, name, DIFFERENTIABLE[name])
        gradients.register()
    at_once = batching.matmuls if name == "matmul" else batching.sequences
    transforms.register(op.definition, gradients, functools.partial(at_once, op.custom))


for _name in OPS:
    _register_rules(_name)


def call(name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """What the op of this name returns, by way of its custom op."""
    given = {**OPS[name].defaults, **dict(zip(OPS[name].forms, arguments)), **options}
    if given.keys() != OPS[name].forms.keys():
        raise TypeError(f"{name} takes {', '.join(OPS[name].forms)}, not {', '.join(given)}")
    if not isinstance(first := given[next(iter(OPS[name].forms))], torch.Tensor):  # torch has no say in the call
        return OPS[name].op._eagerly(arguments, options)
    refuse_bool_scales(given)  # the schema would make numbers of them
    transforms.refuse_tangents(f"raddle::{name}", given)
    pooled = given.get("slots") is not None
    trained = torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in given.values())
    if trained and (pooled or name not in DIFFERENTIABLE):
        raise NotImplementedError(f"{name} works in place here, and so has no gradients; call it under torch.no_grad()")
    if torch.is_autocast_enabled(first.device.type):
        operands = [x for x in _OPERANDS.get(name, ()) if getattr(given[x], "dtype", None) in _AUTOCAST]
        given |= {x: given[x].to(torch.get_autocast_dtype(first.device.type)) for x in operands}
    if name == "attention":
        results = OPS[name](given | {"return_lse": given["return_lse"] or trained})
        return results if given["return_lse"] else results[0]
    results = OPS[name + "_" * pooled](given)
    if name == "gated_delta_rule":
        return (results[0], given["state"] if pooled else results[1], results[2])[: 2 + (given["snapshots"] > 0)]
    return results
