"""Refuses forward-mode differentiation of a custom op, which torch would let drop its arguments' tangents."""

from typing import Any, NoReturn

import torch
from torch.utils import _pytree as pytree

from raddle.api.arguments import has_tangent


def refuse(name: str, arguments: Any) -> None:
    """Raises an error if forward-mode differentiation is following any tensor among the arguments of this op."""
    if torch.autograd.forward_ad._current_level >= 0:
        is_dual = _has_traced_tangent if torch.compiler.is_dynamo_compiling() else has_tangent
        if any(is_dual(x) for x in pytree.tree_leaves(arguments) if torch.is_tensor(x)):
            fail(name)


def refuse_fake(name: str, arguments: Any) -> None:
    """Does the same inside an op's fake implementation, which is all that torch.compile traces of a custom op."""
    with torch._C._DisableTorchDispatch():  # a fake tensor cannot be unpacked through its mode
        refuse(name, arguments)


def fail(name: str) -> NoReturn:
    """Raises the error for an op that was given a tangent."""
    raise NotImplementedError(
        f"{name} has no forward-mode derivative, but an argument has a tangent; detach it, or use reverse mode"
    )


def _has_traced_tangent(x: Any) -> bool:
    """`has_tangent`, in a form that torch.compile can follow. Once a graph runs, its tangents cannot be seen."""
    return not torch._C._functorch.is_batchedtensor(x) and torch.autograd.forward_ad.unpack_dual(x).tangent is not None
