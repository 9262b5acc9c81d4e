"""What a kernel is called with: arrays of numpy, torch or CuPy, scalars, and None."""

import functools
import numbers
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from raddle.ir.arrays import Storage
from raddle.ir.layouts import dense_strides
from raddle.ir.types import (
    CODES,
    INT32_MAX,
    INT32_MIN,
    MAX_SIZE,
    Data,
    DType,
    Shape,
    as_dtype,
    boolean,
    float32,
    int32,
    int64,
    uint8,
)
from raddle.varying import Size

ALIGNMENT = 16  # bytes. The fastest copies need addresses that are multiples of this, so plans depend on which are
_MOST_NEAR_PIECES = 2**32 - 1  # of that many bytes each, in an array that `is_near`
_INTEGERS = (int, np.integer)  # a test for these is quicker than one for `numbers.Integral`
_INT64_END = 1 << 63
_OVERLAP_EFFORT = 100_000  # of numpy's search for an element that two arrays share


@dataclass(frozen=True, eq=False)
class View:
    """An array without its contents. Strides count elements. One with no library is an `rd.spec`."""

    shape: Shape
    dtype: DType
    strides: Shape
    pointer: int = 0
    library: Literal["numpy", "torch", "cupy"] | None = None
    gpu: int | None = None

    @property
    def storage(self) -> Storage:
        """How the array lies in memory, as far as a plan may depend on it."""
        inner = self._contiguous_axis()
        if inner is None:
            return Storage(None, False)
        size, steps = self.dtype.itemsize, self.steps()
        starts_aligned = 0 in self.shape or self.pointer % ALIGNMENT == 0
        outer_strides = [step * size for axis, step in steps.items() if axis != inner]
        rows_aligned = all(stride >= 0 and stride % ALIGNMENT == 0 for stride in outer_strides)
        reach = sum(abs(step) * size * self.shape[axis] for axis, step in steps.items())  # in bytes
        return Storage(
            inner,
            aligned=starts_aligned and rows_aligned,
            ends_aligned=self.shape[inner] * size % ALIGNMENT == 0,
            has_elements=0 not in self.shape,
            is_near=reach // ALIGNMENT < _MOST_NEAR_PIECES,
        )

    def _contiguous_axis(self) -> int | None:
        """The last axis of stride 1; or else the very last, if its stride means nothing; or else None."""
        steps = self.steps()
        if contiguous := [axis for axis, step in steps.items() if step == 1]:
            return contiguous[-1]
        last = len(self.shape) - 1
        return last if self.shape and last not in steps else None

    def steps(self) -> dict[int, int]:
        """The strides that mean something, by axis. That of an axis of size 1 does not, nor any of an empty array."""
        if 0 in self.shape:
            return {}
        return {axis: step for axis, step in enumerate(self.strides) if self.shape[axis] > 1}

    @property
    def reach(self) -> tuple[int, int]:
        """The start and the end of the bytes that it spans, counted from its pointer."""
        if 0 in self.shape:
            return 0, 0
        spans = [step * (self.shape[axis] - 1) * self.dtype.itemsize for axis, step in self.steps().items()]
        backwards = sum(span for span in spans if span < 0)
        forwards = sum(span for span in spans if span > 0)
        return backwards, forwards + self.dtype.itemsize

    @property
    def overlaps_itself(self) -> bool:
        """Whether two of its elements may share memory: an axis steps by less than the finer ones cover."""
        covered = 1
        for step, size in sorted((abs(step), self.shape[axis]) for axis, step in self.steps().items()):
            if step < covered:
                return True
            covered += step * (size - 1)
        return False

    @property
    def where(self) -> str:
        """Its device, for messages."""
        return "the CPU" if self.gpu is None else f"GPU {self.gpu} ({self.library})"

    def is_same(self, other: "View") -> bool:
        """Whether both are one real array. Two `rd.spec`s never are."""
        return self.library is not None and self.pointer == other.pointer and vars(self) == vars(other)

    def overlaps(self, other: "View") -> bool:
        """Whether they share an element. If that is too hard to tell, they count as sharing one."""
        mine, theirs = self._footprint(), other._footprint()
        try:
            return bool(np.shares_memory(mine, theirs, max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def _footprint(self) -> Data:
        """A numpy array at the same addresses, which must never be read."""
        size = self.dtype.itemsize
        strides = tuple(step * size for step in self.strides)
        layout = {"shape": self.shape, "strides": strides, "typestr": f"|V{size}", "data": (self.pointer or 1, True)}
        return np.asarray(SimpleNamespace(__array_interface__={"version": 3, **layout}))


def spec(shape: Sequence[int], dtype: Any) -> View:
    """Stands for a contiguous array of this shape and type, so that a kernel can be compiled with no such array."""
    sizes = tuple(map(operator.index, np.ravel(shape)))
    if any(size < 0 for size in sizes):
        raise ValueError(f"a shape has no negative sizes: {sizes}")
    return View(sizes, as_dtype(dtype), dense_strides(sizes))


Described = View | DType | None  # an array's view, a scalar's type, or None


def is_wrapper(kind: type) -> bool:
    """Whether this is a class of tensors that hold other tensors and have no memory of their own, as DTensor is."""
    return hasattr(kind, "__tensor_flatten__")


def _find_library(kind: type) -> str | None:
    """The library whose arrays have this class, or None. It imports no library: one that is in use is loaded."""
    if is_wrapper(kind):
        return None
    for library, name in ("torch", "Tensor"), ("cupy", "ndarray"), ("numpy", "ndarray"):
        if library in sys.modules and issubclass(kind, getattr(sys.modules[library], name)):
            return library
    return None


_library_of: Callable[[type], str | None] = functools.cache(_find_library)


def describe(name: str, x: Any) -> Described:
    """Describes the argument with this name, or refuses it if no kernel can take it."""
    if x is None:
        return None
    if isinstance(x, bool | np.bool_):
        return boolean
    if isinstance(x, numbers.Integral):
        number: Any = x if isinstance(x, Size) else int(x)
        if INT32_MIN <= number <= INT32_MAX:
            return int32
        if not -_INT64_END <= number < _INT64_END:
            raise ValueError(f"{name} = {x} does not fit in int64")
        return int64
    if isinstance(x, numbers.Real):
        return float32
    try:
        view = x if isinstance(x, View) else _view(x)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None
    if max(view.shape, default=0) > MAX_SIZE:
        raise ValueError(f"{name} has shape {view.shape}; an axis is limited to {MAX_SIZE:,} elements")
    if view.gpu is not None and view.pointer % view.dtype.itemsize:
        raise ValueError(f"{name} does not start on a multiple of its element size")
    return view


def _view(x: Any) -> View:
    """The view of an array of any of the libraries."""
    library = _library_of(type(x))
    if library == "torch":
        return _view_of_tensor(x)
    if is_wrapper(type(x)):
        raise TypeError(f"this {type(x).__name__} has no memory of its own; pass the plain tensor that it holds")
    if library is None:
        raise TypeError(f"expected a numpy, torch or CuPy array, or a number, not {type(x).__name__}")
    dtype = as_dtype(x.dtype)
    if any(stride % dtype.itemsize for stride in x.strides):
        raise ValueError("its strides are not multiples of its element size")
    strides = tuple(stride // dtype.itemsize for stride in x.strides)
    if library == "cupy":
        return View(x.shape, dtype, strides, x.data.ptr, "cupy", x.device.id)
    return View(x.shape, dtype, strides, x.ctypes.data, "numpy")


def _view_of_tensor(x: Any) -> View:
    """The view of a torch tensor, if it is nothing more than its memory."""
    if x.device.type not in ("cpu", "cuda"):
        raise ValueError(f"Raddle runs on CUDA and CPU tensors, not on {x.device}")
    if x.layout != sys.modules["torch"].strided or x.is_nested or x.is_neg():
        raise TypeError("only plain dense tensors are supported")
    _check_untransformed(x)
    gpu = x.device.index if x.is_cuda else None
    return View(tuple(x.shape), as_dtype(x.dtype), x.stride(), x.data_ptr(), "torch", gpu)


def has_tangent(x: Any) -> bool:
    """Whether forward-mode differentiation is following this tensor."""
    torch = sys.modules["torch"]
    level = torch.autograd.forward_ad._current_level
    if level < 0 or torch._C._functorch.is_batchedtensor(x):  # torch cannot tell for a mapped one
        return False
    # Unpacking makes a view. Inside a custom op that works in place, torch 2.11 has switched those off.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return torch.autograd.forward_ad.unpack_dual(x).tangent is not None


def _check_untransformed(x: Any) -> None:
    """Refuses a tensor that one of torch's transforms keeps something beside, which a kernel would lose."""
    if has_tangent(x):
        raise TypeError("it has a forward-mode tangent, which a kernel would drop; detach it")
    if sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(x):
        raise TypeError(
            "it belongs to torch.vmap or a transform of torch.func, and so has no memory of its own; call the kernel "
            "through rd.custom_op, or inside a torch.autograd.Function"
        )


def device_of(names: Sequence[str], described: Sequence[Described]) -> int | None:
    """The GPU that all the arrays are on, or None for the CPU."""
    views = {name: view for name, view in zip(names, described) if isinstance(view, View)}
    for name, view in views.items():
        if view.library is None:
            raise TypeError(f"{name} is an rd.spec, which can be compiled for but not run")
    if len({view.where for view in views.values()}) > 1:
        places = ", ".join(f"{name} is on {view.where}" for name, view in views.items())
        raise ValueError(f"the arrays must be together, but {places}")
    return next((view.gpu for view in views.values()), None)


def holder_of(described: Iterable[Described]) -> int | None:
    """The GPU of the first array that is on one, or None if there is none. Unlike `device_of`, it refuses nothing."""
    return next((view.gpu for view in described if isinstance(view, View) and view.gpu is not None), None)


def fingerprint(arguments: Sequence[Any]) -> tuple[list[Any], list[int]]:
    """What tells apart calls that need different preparation, and each argument's address. It is on the hot path.

    A tensor that `describe` refuses for a tangent, a transform or a lazy negation gets a key of its own.
    """
    forward_mode = sys.modules.get("torch.autograd.forward_ad")
    tangents = forward_mode and forward_mode._current_level >= 0
    key: list[Any] = []
    pointers = []
    for x in arguments:
        library = _library_of(kind := type(x))
        if library == "torch" and x.is_cuda:
            try:
                pointer = x.data_ptr()
            except RuntimeError:  # it has no memory
                pointer = 0
            misalignment = pointer % ALIGNMENT if pointer else None
            key += x.shape, x.stride(), x.dtype, x.get_device(), misalignment, x.requires_grad
            if x.is_neg() or (tangents and has_tangent(x)):
                key.append("refused")
        elif library == "cupy":
            pointer = x.data.ptr
            key += x.shape, x.strides, x.dtype, x.device.id, pointer % ALIGNMENT
        else:
            pointer = 0
            is_wide = isinstance(x, _INTEGERS) and not INT32_MIN <= x <= INT32_MAX
            key.append("int64" if is_wide else kind)
        pointers.append(pointer)
    return key, pointers


def is_capturing(x: Any) -> bool:
    """Whether work on this array goes into a CUDA graph now, so that its contents cannot be read."""
    library = _library_of(type(x))
    if library == "torch" and x.is_cuda:
        cuda = sys.modules["torch"].cuda
        with cuda.device(x.device):
            return bool(cuda.is_current_stream_capturing())
    return library == "cupy" and bool(sys.modules["cupy"].cuda.get_current_stream(x.device.id).is_capturing())


def on_host(x: Any) -> Any:
    """The array's contents as a numpy array. For one on a GPU, this waits and copies."""
    library = _library_of(type(x))
    if library == "torch":
        return as_numpy(x.cpu())
    return x.get() if library == "cupy" else x


def as_stored(x: Any) -> Any:
    """A numpy array as a program sees it, which for one of codes is as bytes. Anything else stays as it is."""
    return x.view(uint8) if isinstance(x, np.ndarray) and x.dtype in CODES else x


def as_numpy(x: Any) -> Any:
    """A tensor on the CPU as a numpy array over the same memory. Anything else stays as it is."""
    if _library_of(type(x)) != "torch":
        return x
    torch = sys.modules["torch"]
    with torch._C._DisableFuncTorch():  # a transform would wrap these views
        bits = x.detach().view(getattr(torch, f"int{8 * x.itemsize}"))  # torch gives numpy no narrow floats
        return bits.numpy().view(as_dtype(x.dtype))
