"""Says which tensors Raddle can serve, which it can read, and which are trained."""

import importlib
import warnings
from typing import Any

import torch

from raddle.errors import PerformanceWarning
from raddle.targets.nvidia.runtime.device import is_available

_available: dict[int, bool] = {}  # by GPU, since every layer asks at every step


def _is_available(gpu: int) -> bool:
    """Whether a GPU can run kernels. The driver is asked only once."""
    if gpu not in _available:
        _available[gpu] = is_available(gpu)
    return _available[gpu]


_is_available = torch.compiler.assume_constant_result(_is_available)  # torch.compile cannot follow it into the driver


def is_served(device: Any, simulate: bool) -> bool:
    """Whether Raddle runs on a torch device: on a GPU that can run kernels, and with `simulate` on the CPU too."""
    if device.type == "cpu":
        return simulate
    return bool(device.type == "cuda" and _is_available(device.index))


def warn_of_torch(layer: str, reason: str, x: Any) -> None:
    """Tells the user that a layer does not run on Raddle. A warning would break a graph that torch is compiling."""
    if not torch.compiler.is_compiling() and not x.is_meta:
        warnings.warn(f"{layer} runs in plain torch, because {reason}", PerformanceWarning, stacklevel=1)


def is_trained(*tensors: Any) -> bool:
    """Whether autograd records what is done with these tensors. Some may be None."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def is_readable(x: Any) -> bool:
    """Whether a tensor has contents that can be read now: not while a graph is traced or captured, nor under vmap."""
    if torch.compiler.is_compiling() or x.is_meta:
        return False
    functorch = torch._C._functorch
    if functorch.is_functorch_wrapped_tensor(x):
        return not functorch.is_batchedtensor(x) and is_readable(functorch.get_unwrapped(x))
    return not importlib.import_module("transformers.utils.import_utils").is_tracing(x)


def _of_all_samples(x: Any) -> Any:
    """Returns the plain tensor behind one that `torch.vmap` or another transform has wrapped."""
    while not torch.compiler.is_compiling() and torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    return x


def may_hold(condition: Any) -> bool:
    """Whether any element is true, or may turn out so when a graph runs."""
    condition = _of_all_samples(condition)
    return not is_readable(condition) or bool(condition.any())


def refuse_if(condition: Any, message: str) -> None:
    """Raises an error if any element is true. In a graph, where that is not yet known, the graph will."""
    condition = _of_all_samples(condition)
    if not is_readable(condition):
        torch._assert_async(~condition.any(), message)
    elif condition.any():
        raise NotImplementedError(message)
