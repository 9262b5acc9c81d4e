"""Raddle compiles plain loops over tiles into warp-specialised, software-pipelined kernels.

Use it as `import raddle as rd`. Write a kernel under `@rd.kernel`, or call a ready-made op from `rd.ops`.
"""

from raddle.api.arguments import spec
from raddle.api.kernel import kernel
from raddle.api.plan import Plan
from raddle.errors import CheckError, CompileError, DeviceError, PerformanceWarning, SimulationError
from raddle.ir.types import (
    bfloat16,
    float8_e4m3,
    float8_e5m2,
    float16,
    float32,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
)
from raddle.language.arrays import Array
from raddle.language.atomics import atomic_add, atomic_max
from raddle.language.choices import choose
from raddle.language.derivative import derivative
from raddle.language.functions import (
    arange,
    cdiv,
    check,
    exp,
    exp2,
    full,
    inverse_lower,
    log,
    log1p,
    log2,
    maximum,
    minimum,
    parallel,
    role,
    rsqrt,
    sigmoid,
    span,
    tanh,
    where,
    zeros,
)
from raddle.language.functions import print as print  # not in __all__, where it would hide Python's
from raddle.language.joining import concatenate, stack
from raddle.language.ordering import scan, sort, topk
from raddle.language.products import tfloat32
from raddle.language.tiles import Scalar, Tile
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
    "arange",
    "atomic_add",
    "atomic_max",
    "bfloat16",
    "cdiv",
    "check",
    "choose",
    "concatenate",
    "custom_op",
    "derivative",
    "exp",
    "exp2",
    "float8_e4m3",
    "float8_e5m2",
    "float16",
    "float32",
    "full",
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
    "ops",
    "parallel",
    "role",
    "rsqrt",
    "scan",
    "sigmoid",
    "sort",
    "span",
    "spec",
    "stack",
    "tanh",
    "tfloat32",
    "topk",
    "tune",
    "uint8",
    "uint16",
    "uint32",
    "where",
    "zeros",
]
