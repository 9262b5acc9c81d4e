"""The C names of values, and scalar or vector arithmetic on them."""

import functools

from raddle.ir.core import Op, Program, Value
from raddle.ir.ops import KINDS
from raddle.ir.types import FLOATS, DType, boolean, int8, uint8
from raddle.machines import Machine
from raddle.targets.emit.text import Text, c_literal

_FUNCTIONS = {
    "div": "divide",
    "abs": "magnitude",
    "shl": "shift_left",
    "shr": "shift_right",
    "exp": "exponential",
    "exp2": "power",
    "log": "natural_log",
    "log2": "logarithm",
    "log1p": "log_of_1_plus",
    "tanh": "hyperbolic_tangent",
    "rough_tanh": "hyperbolic_tangent",
    "rsqrt": "inverse_root",
}
_SIGNS = {"and": "&", "or": "|", "xor": "^"}
_FLOAT_SIGNS = {"add": "+", "sub": "-", "mul": "*"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_NARROW = {"bfloat16": "8, 7", "float16": "5, 10", "float8_e4m3fn": "4, 3", "float8_e5m2": "5, 2"}


def c_type(dtype: DType, vector: bool = False) -> str:
    return ("float" if dtype in FLOATS else "int") + "s" * vector


def decoded(bits: str, dtype: DType) -> str:
    if dtype.name in _NARROW:
        return f"widened({bits}, {_NARROW[dtype.name]})"
    return f"from_bits({bits})" if dtype in FLOATS else _narrowed(bits, dtype) if dtype == int8 else bits


def encoded(text: str, dtype: DType) -> str:
    if dtype.name in _NARROW:
        return f"narrowed({text}, {_NARROW[dtype.name]})"
    return f"to_bits({text})" if dtype in FLOATS else text


def _narrowed(text: str, dtype: DType) -> str:
    if dtype.name in _NARROW:
        return f"rounded({text}, {_NARROW[dtype.name]})"
    return f"((({text}) & 255) ^ 128) - 128" if dtype == int8 else f"({text}) & 255" if dtype == uint8 else text


class Writer(Text):
    def __init__(self, program: Program, machine: Machine) -> None:
        super().__init__()
        self.program, self.machine, self.depth = program, machine, 0
        barriers = [op.attrs["roles"] for op in program.find("barrier")]
        self.meetings = list(dict.fromkeys([*((role,) for role in program.math_roles), *barriers]))
        self.on_host = False
        self.divisors: dict[str, int] = {}  # each as an expression for the host, with its number
        self.names = {scalar: f"launch->{self.fresh(scalar.name)}" for scalar in program.scalars.values()}
        for array in program.arrays:
            self.names |= {
                x: f"arrays[{array.index}].size[{i}]" for i, x in enumerate(array.sizes) if x.literal is None
            }
        self.inputs = dict(self.names)
        self.fixed = functools.cache(self._fixed)

    def name(self, value: Value) -> str:
        if value.literal is not None:
            return c_literal(value.literal, value.dtype).replace("true", "1").replace("false", "0")
        if value not in self.names:
            self.names[value] = self.fresh(value.name)
        return self.names[value]

    def _fixed(self, value: Value) -> str | None:
        """If the scalar is the same throughout a launch, an expression for it."""
        if value.literal is not None or value in self.inputs:
            return self.name(value)
        if value.shape or not (KINDS[value.kind].elementwise or value.kind == "convert"):
            return None
        args = list(filter(None, map(self.fixed, value.source.args)))
        return f"({self.spelled(value.source, args, plainly=True)})" if len(args) == len(value.source.args) else None

    def spelled(self, op: Op, args: list[str], plainly: bool = False) -> str:
        """An elementwise op or a conversion, of operands that are all scalars or all vectors."""
        if op.kind == "convert":
            return _converted(args[0], op.args[0].dtype, op.result.dtype)
        if op.kind in ("floordiv", "mod"):
            return _narrowed(self._divided(op, args[0], args[1], plainly or self.on_host), op.result.dtype)
        text = combined(op.kind, op.args[-1].dtype, args)
        return text if op.kind in ("where", "maximum", "minimum") else _narrowed(text, op.result.dtype)

    def _divided(self, op: Op, a: str, b: str, plainly: bool) -> str:
        divisor, inverse = op.args[1], ""
        if divisor.literal is not None and (size := abs(int(divisor.literal))):
            shift = (size - 1).bit_length()
            if divisor.literal == 1 << shift:
                return f"{a} >> {shift}" if op.kind == "floordiv" else f"{a} & {size - 1}"
            inverse = f", {2**32 * (2**shift - size) // size + 1}u, {shift}"
        elif not plainly and (fixed := self.fixed(divisor)):
            number = self.divisors.setdefault(fixed, len(self.divisors))
            inverse = f", launch->multipliers[{number}], launch->shifts[{number}]"
        quotient = f"floor_div({a}, {b}{inverse})"
        return quotient if op.kind == "floordiv" else f"rest_of({a}, {b}, {quotient})"


def combined(kind: str, dtype: DType, args: list[str]) -> str:
    if kind in _COMPARISONS:
        return f"truth({args[0]} {_COMPARISONS[kind]} {f'hidden({args[1]})' if dtype in FLOATS else args[1]})"
    if sign := (_FLOAT_SIGNS if dtype in FLOATS else _SIGNS).get(kind):
        return f"{args[0]} {sign} {args[1]}"
    if kind == "not":
        return f"{args[0]} ^ 1" if dtype == boolean else f"~{args[0]}"
    if kind == "neg":
        return f"-{args[0]}" if dtype in FLOATS else f"sub({args[0]} & 0, {args[0]})"
    return f"{_FUNCTIONS.get(kind, kind)}({', '.join(args)})"


def _converted(text: str, source: DType, target: DType) -> str:
    if target == boolean:
        return f"truth({text} != 0)"
    if (source in FLOATS) != (target in FLOATS):
        text = f"truncated({text})" if source in FLOATS else f"as_float({text})"
    return _narrowed(text, target)
