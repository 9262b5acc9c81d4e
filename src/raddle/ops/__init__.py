"""Ready-made ops. They take numpy, torch or CuPy arrays and return the same kind.

Call an op to run it. `op.plan(...)` gives the plan of its main kernel, and `op.run(..., machine=...)` runs its C for
another chip. docs/ops.md has what all the ops share.

In the source, `interfaces` has each op's types and documentation, and `_matmul`, `_attention`, `_cache`, `_delta` and
`_convolution` define them. `_rotary` and `_combine` have two more, which only the drop-ins call. `operation` leads from
a call to its kernels, and `library` makes the ops known to torch.
"""

from raddle.ops import _combine, _rotary  # noqa: F401
from raddle.ops._attention import attention
from raddle.ops._cache import append_to_cache
from raddle.ops._convolution import causal_conv
from raddle.ops._delta import gated_delta_rule
from raddle.ops._matmul import matmul

__all__ = ["append_to_cache", "attention", "causal_conv", "gated_delta_rule", "matmul"]
