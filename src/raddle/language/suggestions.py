"""What to tell a user who asks for a name that Raddle lacks: how it is spelled here, or the nearest that there is."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Literal

Owner = Literal["rd", "Tile", "Array"]

_LEAST_LIKENESS = 0.7  # of a name that is worth suggesting, as difflib measures it
_METHODS = ("sum", "max", "min", "mean", "any", "all", "argmax", "argmin", "cumsum", "reshape", "transpose")

# How to say what Triton, torch and numpy have these names for. Each key lists some names.
_OF_MODULE = {
    **{name: f"it is a tile's method: x.{name}(...)" for name in _METHODS},
    "load make_block_ptr make_tensor_descriptor": "index the array: x[rd.span(start, size)]; outside it, reads give 0",
    "store": "assign to the array: out[rd.span(start, size)] = tile; outside it, writes are dropped",
    "dot matmul mm bmm einsum": "write a @ b",
    "program_id num_programs": "loop over the work items: for i in rd.parallel(count)",
    "jit": "decorate the function with @rd.kernel",
    "constexpr": "a keyword-only parameter is a compile-time constant",
    "autotune": "use rd.tune or rd.choose",
    "range": "use Python's range",
    "static_range": "a loop over a tuple is unrolled: for i in tuple(range(n))",
    "device_print static_print": "use rd.print, or Python's print at compile time",
    "device_assert static_assert": "use rd.check, or Python's assert at compile time",
    "abs absolute fabs": "use Python's abs(x)",
    "amax": "write x.max(axis)",
    "amin": "write x.min(axis)",
    "trans permute": "write x.T or x.transpose(...)",
    "expand_dims unsqueeze": "write x[:, None]",
    "cast": "write x.astype(dtype), or x.view(dtype) to keep the bits",
    "cat concat": "use rd.concatenate",
    "join interleave": "use rd.stack, and then .reshape",
    "associative_scan": "use rd.scan",
    "ones": "write rd.full(shape, 1)",
    "zeros_like": "write rd.zeros(x.shape, x.dtype)",
    "ones_like full_like broadcast_to": "write rd.full(shape, value, dtype)",
    "pow power square": "write x ** y",
    "exp10": "write 10.0 ** x",
    "log10": "write rd.log2(x) * math.log10(2)",
    "tan": "write rd.sin(x) / rd.cos(x)",
    "fma": "write a * b + c, which is fused",
    "clamp": "use rd.clip",
    "rint": "use rd.round",
    "relu": "write rd.maximum(x, 0)",
    "silu": "write x * rd.sigmoid(x)",
    "gelu": "write 0.5 * x * (1 + rd.erf(x * 0.5**0.5))",
    "softmax": "write p = rd.exp(x - x.max(axis, keepdims=True)), and divide p by its sum",
    "isnan": "write x != x",
    "inf pi nan": "use Python's math module",
    "umulhi": "use rd.mulhi, on rd.uint32",
    "rand randint randn philox": "rd.random(seed, counters) gives uniform numbers",
    "bool int1": "use Python's bool",
    "float64 double": "the widest float is rd.float32",
    "uint64": "the widest integer is rd.int64",
    "long": "use rd.int64",
    "half": "use rd.float16",
    "float8e4nv": "use rd.float8_e4m3",
}
_OF_TILE = {
    "to type cast float half bfloat16 int long": "write x.astype(dtype)",
    "t trans permute mT": "write x.T or x.transpose(...)",
    "unsqueeze expand_dims": "write x[:, None]",
    "squeeze flatten ravel": "use x.reshape(...)",
    "expand broadcast_to": "write rd.full(shape, x, x.dtype)",
    "dot matmul mm": "write a @ b",
    "abs": "use Python's abs(x)",
    "pow square": "write x ** y",
    "amax": "use x.max(axis)",
    "amin": "use x.min(axis)",
    "clamp": "use rd.clip(x, low, high)",
    "masked_fill": "write rd.where(mask, value, x)",
    "size numel dim": "use x.shape",
    "item": "a tile with no axes is a scalar already",
    **{
        name: f"it is a function: rd.{name}(x, ...)"
        for name in ("exp", "exp2", "log", "log2", "log1p", "tanh", "sigmoid", "sqrt", "rsqrt", "sin", "cos", "erf")
    },
    **{name: f"it is a function: rd.{name}(x, ...)" for name in ("floor", "ceil", "round", "clip", "sort", "topk")},
}
_OF_ARRAY = {
    "size numel dim": "use x.shape",
    "stride strides data_ptr": "a kernel needs no addresses; index the array",
    "load store": "index the array: x[rd.span(start, size)]",
    " ".join((*_METHODS, "T", "astype", "to", "view")): "that is for tiles; index the array first, as in x[:, :]",
}


def _by_name(advice: Mapping[str, str]) -> dict[str, str]:
    """The same advice, with a key for each name."""
    return {name: text for names, text in advice.items() for name in names.split()}


_ADVICE = {"rd": _by_name(_OF_MODULE), "Tile": _by_name(_OF_TILE), "Array": _by_name(_OF_ARRAY)}
_SUBJECTS = {"rd": "module 'raddle'", "Tile": "a tile", "Array": "an array"}


def missing_attribute(owner: Owner, name: str, known: Iterable[str]) -> AttributeError:
    """The error for a `__getattr__` to raise. `known` has the names that the owner does have, such as its `dir`."""
    message = f"{_SUBJECTS[owner]} has no attribute {name!r}"
    advice = _ADVICE[owner].get(name) or _nearest(owner, name, known)
    return AttributeError(f"{message}; {advice}" if advice else message, name=name, obj=None)


def _nearest(owner: Owner, name: str, known: Iterable[str]) -> str | None:
    """A question that offers the public name that is most like this one, if any is like it."""
    if name.startswith("_"):
        return None
    public = {each.lower(): each for each in known if not each.startswith("_")}
    matches = difflib.get_close_matches(name.lower(), public, n=1, cutoff=_LEAST_LIKENESS)
    if not matches:
        return None
    return f"did you mean {'rd' if owner == 'rd' else ''}.{public[matches[0]]}?"
