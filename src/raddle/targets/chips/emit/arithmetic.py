"""Elementwise ops and conversions, as C expressions. lanes.h overloads its functions for scalars and for vectors.

Every float is held as fp32, and every other type as int32. So a result of a narrower type is rounded or wrapped to
what that type can hold, and an element is *decoded* from its bits as it is read, and *encoded* as it is written.
"""

from raddle.ir.core import Op, Value
from raddle.ir.ops import FROM_BITS, KINDS
from raddle.ir.types import FLOATS, DType, boolean, float8_e5m2, float16, int8, int16, uint8, uint16
from raddle.targets.chips.emit.writer import Writer

# The functions of lanes.h that are not named as their ops are.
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
    "sqrt": "square_root",
    "exact_sqrt": "square_root",
    "exact_div": "exact_quotient",
    "floor": "round_down",
    "ceil": "round_up",
    "round": "round_to_even",
    "mulhi": "high_product",
    "integer_pow": "integer_power",
}
# Integers are added, subtracted and multiplied by functions, which wrap where C's operators would be undefined.
_INTEGER_OPERATORS = {"and": "&", "or": "|", "xor": "^"}
_FLOAT_OPERATORS = {"add": "+", "sub": "-", "mul": "*"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_FLOAT_COMPARISONS = {"lt": "is_less", "le": "is_at_most", "eq": "is_equal", "ne": "differs"}
_CHOICES = ("where", "maximum", "minimum")  # they give one of their operands, which needs no rounding
# Of each narrow float, the bits of its exponent and of its mantissa, as arguments for lanes.h.
_NARROW_FLOATS = {"bfloat16": "8, 7", "float16": "5, 10", "float8_e4m3fn": "4, 3", "float8_e5m2": "5, 2"}


def decoded(bits: str, dtype: DType) -> str:
    """The number that these bits stand for, in an element of this type."""
    if dtype.name in _NARROW_FLOATS:
        return f"widened({bits}, {_NARROW_FLOATS[dtype.name]})"
    if dtype in FLOATS:
        return f"from_bits({bits})"
    if dtype in (int8, int16):
        return _fitted(bits, dtype)  # which extends the sign
    return bits


def encoded(number: str, dtype: DType) -> str:
    """The bits that stand for a number in an element of this type. A float is rounded to it."""
    if dtype.name in _NARROW_FLOATS:
        return f"narrowed({number}, {_NARROW_FLOATS[dtype.name]})"
    if dtype in FLOATS:
        return f"to_bits({number})"
    return number


def _bits_of(number: str, dtype: DType) -> str:
    """The bits of a float that has this type already. Encoding would saturate an infinity of 8 bits."""
    return f"{encoded(number, float16)} >> 8" if dtype == float8_e5m2 else encoded(number, dtype)


def _fitted(number: str, dtype: DType) -> str:
    """A number of 32 bits, rounded or wrapped to one that this type can hold."""
    if dtype.name in _NARROW_FLOATS:
        return f"rounded({number}, {_NARROW_FLOATS[dtype.name]})"
    if dtype == int8:
        return f"((({number}) & 255) ^ 128) - 128"
    if dtype == uint8:
        return f"({number}) & 255"
    if dtype == int16:
        return f"((({number}) & 65535) ^ 32768) - 32768"
    if dtype == uint16:
        return f"({number}) & 65535"
    return number


def is_arithmetic(kind: str) -> bool:
    """Whether `computed` can spell ops of this kind."""
    return KINDS[kind].elementwise or kind == "convert"


def computed(w: Writer, op: Op, args: list[str], on_host: bool = False) -> str:
    """The result of an elementwise op or a conversion, of operands that are all scalars or all vectors.

    An expression that runs `on_host` comes before the launch record is complete, so it uses no inverse from there.
    """
    dtype = op.result.dtype
    if op.kind == "convert":
        return _converted(args[0], op.args[0].dtype, dtype)
    if op.kind == "to_bits":
        return _bits_of(args[0], op.args[0].dtype)
    if op.kind in FROM_BITS.values():
        return decoded(args[0], dtype)
    if op.kind in ("floordiv", "mod"):
        return _fitted(_divided(w, op, args, on_host or w.on_host), dtype)
    result = applied(op.kind, op.args[-1].dtype, args)
    return result if op.kind in _CHOICES else _fitted(result, dtype)


def applied(kind: str, dtype: DType, args: list[str]) -> str:
    """An elementwise op on operands of this type, with a result of 32 bits."""
    is_float = dtype in FLOATS
    if kind in _COMPARISONS and is_float:
        return f"truth({_FLOAT_COMPARISONS[kind]}({args[0]}, {args[1]}))"
    if kind in _COMPARISONS:
        return f"truth({args[0]} {_COMPARISONS[kind]} {args[1]})"

    operators = _FLOAT_OPERATORS if is_float else _INTEGER_OPERATORS
    if kind in operators:
        return f"{args[0]} {operators[kind]} {args[1]}"
    if kind == "to_tfloat32":
        return f"from_bits(to_bits({args[0]}) & -8192)"
    if kind == "not":
        return f"{args[0]} ^ 1" if dtype == boolean else f"~{args[0]}"
    if kind == "neg":
        zero = f"{args[0]} & 0"  # a scalar or a vector, as the operand is
        return f"-{args[0]}" if is_float else f"sub({zero}, {args[0]})"
    return f"{_FUNCTIONS.get(kind, kind)}({', '.join(args)})"


def _converted(number: str, source: DType, target: DType) -> str:
    """A number of one type, as another."""
    if target == boolean:
        return f"truth(is_nonzero({number}))" if source in FLOATS else f"truth({number} != 0)"
    if source in FLOATS and target not in FLOATS:
        number = f"truncated({number})"
    elif target in FLOATS and source not in FLOATS:
        number = f"as_float({number})"
    return _fitted(number, target)


def _divided(w: Writer, op: Op, args: list[str], on_host: bool) -> str:
    """A quotient that is rounded down, or its remainder.

    Neither chip divides quickly. So this shifts or masks if it can, and otherwise multiplies by an inverse if it can.
    """
    dividend, divisor = args
    literal = op.args[1].literal
    if literal is not None and literal > 0 and int(literal).bit_count() == 1:
        if op.kind == "floordiv":
            return f"{dividend} >> {int(literal).bit_length() - 1}"
        return f"{dividend} & {int(literal) - 1}"

    inverse = _inverse(w, op.args[1], on_host)
    quotient = f"floor_div({', '.join([dividend, divisor, *inverse])})"
    return quotient if op.kind == "floordiv" else f"rest_of({dividend}, {divisor}, {quotient})"


def _inverse(w: Writer, divisor: Value, on_host: bool) -> list[str]:
    """The multiplier and the shift that divide by this value, or nothing if it takes a long division.

    Those of a literal are worked out here, as `invert` in lanes.h does. The host does that for any other divisor that
    is the same throughout a launch.
    """
    if divisor.literal is not None and divisor.literal != 0:
        size = abs(int(divisor.literal))
        shift = (size - 1).bit_length()
        multiplier = 2**32 * (2**shift - size) // size + 1
        return [f"{multiplier}u", str(shift)]

    expression = None if on_host else _host_expression(w, divisor)
    if expression is None:
        return []
    number = w.divisors.setdefault(expression, len(w.divisors))
    return [f"launch->multipliers[{number}]", f"launch->shifts[{number}]"]


def _host_expression(w: Writer, value: Value) -> str | None:
    """An expression for a scalar that is the same throughout a launch, from the inputs alone. Otherwise None."""
    if value.literal is not None or value in w.inputs:
        return w.name(value)
    if value.shape or not is_arithmetic(value.kind):
        return None
    if value not in w.host_expressions:
        args = []
        for arg in value.source.args:
            if expression := _host_expression(w, arg):
                args.append(expression)
        is_fixed = len(args) == len(value.source.args)
        w.host_expressions[value] = f"({computed(w, value.source, args, on_host=True)})" if is_fixed else None
    return w.host_expressions[value]
