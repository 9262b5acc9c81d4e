"""Checks that each argument of a drop-in is of its kind, which a call in another function's order breaks."""

import numbers
from typing import Any

import numpy as np
import torch

FLASH_ORDERS = (
    "FlashAttention 2's order of arguments is in raddle.compat.flash_attn, "
    "and version 3's in raddle.compat.flash_attn_3"
)


def is_used(option: Any) -> bool:
    """Whether an option is given, and is more than None, False or 0."""
    return torch.is_tensor(option) or bool(option)


def check_scale(name: str, scale: Any, advice: str = FLASH_ORDERS) -> None:
    """Refuses what is no number, and a bool, which Python would take for 0 or 1."""
    if isinstance(scale, bool) or not (scale is None or isinstance(scale, numbers.Real)):
        raise TypeError(f"{name} must be a number or None, not {type(scale).__name__}. {advice}".rstrip())


def check_flag(name: str, flag: Any, advice: str = FLASH_ORDERS) -> None:
    """Refuses all but True, False, 1 and 0."""
    if not isinstance(flag, (numbers.Integral, np.bool_)) or flag not in (0, 1):
        raise TypeError(f"{name} must be True or False, not this {type(flag).__name__}. {advice}".rstrip())


def check_tensor(name: str, tensor: Any, advice: str = FLASH_ORDERS) -> None:
    """Refuses a number, a bool or a sequence where a tensor or None belongs."""
    if isinstance(tensor, (numbers.Real, np.bool_, tuple, list)):
        raise TypeError(f"{name} must be a tensor or None, not {type(tensor).__name__}. {advice}")
