"""What the cases of the plain loops share: the kernels, a way to make inputs, and the form of a case."""

import runpy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

FOLDER = Path(__file__).parents[2] / "examples" / "plain_loops"
loops = SimpleNamespace(**{name: x for path in FOLDER.glob("*.py") for name, x in runpy.run_path(str(path)).items()})


class Case(NamedTuple):
    """Some launches, with a way to check them and a peer that does the same work."""

    launches: list[tuple[Any, tuple[Any, ...], dict[str, Any]]]  # each a kernel, its arguments and its constants
    pairs: Callable[[], Any]  # gives each of our results, or a part of it, with the right one
    peer: Callable[[], Callable[[], Any]]  # makes the function to time
    cleared: tuple[torch.Tensor, ...] = ()  # arrays that the launches add to

    def run(self, **keywords):
        """Makes the launches."""
        for array in self.cleared:
            array.zero_()
        for kernel, arguments, constants in self.launches:
            kernel(*arguments, **constants, **keywords)

    def error(self):
        """The largest relative RMS error of the results of the last run."""
        errors = [(ours.double() - right.double()).norm() / right.double().norm() for ours, right in self.pairs()]
        return float(torch.stack(errors).max())  # Python's `max` could lose a NaN


@dataclass
class Inputs:
    """Makes the arrays of a case."""

    device: str
    tiny: bool = False  # sizes for the simulator, in place of a model's
    filled: bool = True  # floats are left unset if a case is only to be compiled

    def sizes(self, real, tiny):
        return tiny if self.tiny else real

    def blank(self, *shape, dtype=torch.bfloat16):
        make = torch.zeros if self.filled else torch.empty
        return make(shape, dtype=dtype, device=self.device)

    def normal(self, *shape, dtype=torch.bfloat16, spread=1.0):
        if not self.filled:
            return self.blank(*shape, dtype=dtype)
        return (torch.randn(shape, device=self.device) * spread).to(dtype)

    def uniform(self, low, high, *shape, dtype=torch.float32):
        if not self.filled:
            return self.blank(*shape, dtype=dtype)
        return (torch.rand(shape, device=self.device) * (high - low) + low).to(dtype)

    def integers(self, low, high, *shape, dtype=torch.int32):
        return torch.randint(low, high, shape, device=self.device, dtype=dtype)

    def copying(self, total_bytes):
        """A function that moves as many bytes, half in and half out."""
        source = self.blank(total_bytes // 2, dtype=torch.uint8)
        return partial(torch.empty_like(source).copy_, source)
