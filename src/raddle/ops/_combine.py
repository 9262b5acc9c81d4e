"""The op `combine`, with which the drop-ins join attention's results over separate parts of the keys."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from raddle.api.arguments import View
from raddle.ir.types import HALVES, as_dtype, float32
from raddle.kernels import combine as kernels
from raddle.ops.checks import expect
from raddle.ops.operation import operation
from raddle.ops.recipe import Recipe


@dataclass(frozen=True, eq=False)
class CombineArguments:
    """The op's parameters."""

    parts: View  # [count, batch, queries, heads, dim]
    lses: View  # [count, batch, queries, heads]
    _: KW_ONLY
    out_dtype: Any = None  # by default that of the parts
    out: View | None = None


@operation(CombineArguments, arrays=2)
def combine(recipe: Recipe, given: CombineArguments) -> tuple[View, View]:
    """Launches the kernel that joins the parts. Returns the output and the log-sum-exp."""
    parts = given.parts
    if len(parts.shape) != 5 or parts.shape[-1] == 0:
        raise ValueError(f"the partial outputs must be [parts, batch, queries, heads, dim], not {parts.shape}")
    expect("the partial outputs", parts, parts.shape)
    expect("the partial log-sum-exps", given.lses, parts.shape[:-1], dtypes=(float32,))
    dtype = parts.dtype if given.out_dtype is None else as_dtype(given.out_dtype)
    if dtype not in (float32, *HALVES):
        raise TypeError(f"out_dtype must be float32, bfloat16 or float16, not {dtype}")
    out = recipe.result(given.out, parts.shape[1:], dtype)
    lse = recipe.empty(parts.shape[1:-1], float32)
    recipe.launch(kernels.combine, parts, given.lses, out, lse)
    return out, lse
