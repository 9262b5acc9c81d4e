"""Ready-made ops. They take numpy, torch or CuPy arrays and return the same kind."""

from raddle.ops._attention import attention
from raddle.ops._cache import append_to_cache
from raddle.ops._delta import gated_delta_rule
from raddle.ops._matmul import matmul

__all__ = ["append_to_cache", "attention", "gated_delta_rule", "matmul"]
