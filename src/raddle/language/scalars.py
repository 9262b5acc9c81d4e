"""`rd.Scalar`: a name for annotations. The run-time scalar itself is a `Tile` with no axes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, overload

from raddle.language.operands import is_operand, shape_of

if TYPE_CHECKING:
    from raddle.language.tiles import Number, Tile

    class _ScalarOperator(Protocol):
        """A scalar's binary operator. It gives a scalar, unless the other operand is a tile."""

        @overload
        def __call__(self, other: Number, /) -> Scalar: ...
        @overload
        def __call__(self, other: Tile, /) -> Tile: ...

    class RunTimeScalar(Tile, bool, float):  # type: ignore[misc]
        """A single number in a kernel. It may go wherever a bool, an int, a float or a tile may."""

        __add__: _ScalarOperator
        __radd__: _ScalarOperator
        __sub__: _ScalarOperator
        __rsub__: _ScalarOperator
        __mul__: _ScalarOperator
        __rmul__: _ScalarOperator
        __truediv__: _ScalarOperator
        __rtruediv__: _ScalarOperator
        __floordiv__: _ScalarOperator
        __rfloordiv__: _ScalarOperator
        __mod__: _ScalarOperator
        __rmod__: _ScalarOperator
        __pow__: _ScalarOperator  # type: ignore[assignment]
        __rpow__: _ScalarOperator  # type: ignore[assignment]
        __and__: _ScalarOperator
        __rand__: _ScalarOperator
        __or__: _ScalarOperator
        __ror__: _ScalarOperator
        __xor__: _ScalarOperator
        __rxor__: _ScalarOperator
        __lshift__: _ScalarOperator
        __rlshift__: _ScalarOperator
        __rshift__: _ScalarOperator
        __rrshift__: _ScalarOperator
        __lt__: _ScalarOperator
        __le__: _ScalarOperator
        __gt__: _ScalarOperator
        __ge__: _ScalarOperator
        __eq__: _ScalarOperator  # type: ignore[assignment]
        __ne__: _ScalarOperator  # type: ignore[assignment]

        def __neg__(self) -> Scalar: ...
        def __pos__(self) -> Scalar: ...
        def __abs__(self) -> Scalar: ...
        def __invert__(self) -> Scalar: ...

        def astype(self, dtype: Any) -> Scalar:
            """The same number in another element type."""

    # What is done with a scalar is checked against `RunTimeScalar`. The `Any` lets a Python number be given for one.
    # Naming `float` in its place would forbid `range(n)`.
    Scalar: TypeAlias = RunTimeScalar | Any

else:

    class _MatchesScalars(type):
        """Makes `isinstance(x, rd.Scalar)` true of numbers and of run-time scalars."""

        def __instancecheck__(cls, x: object) -> bool:
            return is_operand(x) and not shape_of(x)

    class Scalar(metaclass=_MatchesScalars):
        """A single number in a kernel, which may be known only at run time. This is a name for annotations.

        Scalar arguments, an array's sizes, a loop's indices, one loaded element and the sum of a whole tile are all
        scalars. A Python number may be given wherever one is expected.

        A scalar works with Python's own `if`, `range`, `min`, `max`, `int`, `float` and `bool`. One that is known only
        at run time is a tile with no axes, so it also has a tile's operators, `.dtype` and `.astype`.
        """
