"""Raddle compiles plain loops over tiles into warp-specialised, software-pipelined kernels.

Use it as `import raddle as rd`. Write a kernel under `@rd.kernel`, or call a ready-made op from `rd.ops`.
"""

import typing as _typing

from raddle.api.arguments import spec
from raddle.api.kernel import kernel
from raddle.api.plan import Plan
from raddle.errors import CheckError, CompileError, DeviceError, PerformanceWarning, SimulationError
from raddle.ir.types import (
    bfloat16,
    float4_e2m1,
    float8_e4m3,
    float8_e5m2,
    float8_e8m0,
    float16,
    float32,
    int4,
    int8,
    int16,
    int32,
    int64,
    uint4,
    uint8,
    uint16,
    uint32,
)
from raddle.language.array_gradients import add_gradient
from raddle.language.arrays import Array
from raddle.language.atomics import atomic_add, atomic_max
from raddle.language.choices import choose
from raddle.language.derivative import derivative
from raddle.language.functions import (
    arange,
    cdiv,
    ceil,
    check,
    clip,
    cos,
    erf,
    exp,
    exp2,
    floor,
    full,
    inverse_lower,
    log,
    log1p,
    log2,
    maximum,
    minimum,
    mulhi,
    parallel,
    role,
    rsqrt,
    sigmoid,
    sin,
    span,
    sqrt,
    tanh,
    where,
    zeros,
)
from raddle.language.functions import print as print  # not in __all__, where it would hide Python's
from raddle.language.functions import round as round  # nor is this
from raddle.language.joining import concatenate, stack
from raddle.language.ordering import scan, sort, topk
from raddle.language.products import tfloat32
from raddle.language.randomness import random
from raddle.language.scalars import Scalar
from raddle.language.suggestions import missing_attribute as _missing_attribute
from raddle.language.tiles import Tile
from raddle.machines import machine
from raddle.targets.nvidia.runtime.device import is_available
from raddle.tuning.search import tune

# isort: split
from raddle import ops  # its kernels use the names above
from raddle.ops.custom import custom_op

__all__ = [
    "Array",
    "CheckError",
    "CompileError",
    "DeviceError",
    "PerformanceWarning",
    "Plan",
    "Scalar",
    "SimulationError",
    "Tile",
    "add_gradient",
    "arange",
    "atomic_add",
    "atomic_max",
    "bfloat16",
    "cdiv",
    "ceil",
    "check",
    "choose",
    "clip",
    "concatenate",
    "cos",
    "custom_op",
    "derivative",
    "erf",
    "exp",
    "exp2",
    "float4_e2m1",
    "float8_e4m3",
    "float8_e5m2",
    "float8_e8m0",
    "float16",
    "float32",
    "floor",
    "full",
    "int4",
    "int8",
    "int16",
    "int32",
    "int64",
    "inverse_lower",
    "is_available",
    "kernel",
    "log",
    "log1p",
    "log2",
    "machine",
    "maximum",
    "minimum",
    "mulhi",
    "ops",
    "parallel",
    "random",
    "role",
    "rsqrt",
    "scan",
    "sigmoid",
    "sin",
    "sort",
    "span",
    "spec",
    "sqrt",
    "stack",
    "tanh",
    "tfloat32",
    "topk",
    "tune",
    "uint4",
    "uint8",
    "uint16",
    "uint32",
    "where",
    "zeros",
]

if not _typing.TYPE_CHECKING:  # so that a type checker refuses a missing name too

    def __getattr__(name: str) -> _typing.NoReturn:
        """Says what to write in place of a name that Raddle lacks."""
        raise _missing_attribute("rd", name, [*__all__, "print", "round"])
