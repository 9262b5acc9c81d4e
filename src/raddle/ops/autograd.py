"""The custom ops' gradients, for torch's autograd. Each is made of custom ops too, so that it can be compiled."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from raddle.api.kernel import MAX_REMEMBERED
from raddle.language.constants import strict_function
from raddle.language.derivative import derivative
from raddle.ops.registered import Registered

Ops = Mapping[str, Registered]
Options = dict[str, Any]  # the arguments of the forward pass, by name
Found = tuple[Any, ...]  # gradients, with None for each that is not needed
_LISTS = (list, tuple)


def _addressable(gradient: Any) -> Any:
    """Returns a gradient with contiguous rows. That of a sum, for one, comes as a single number, expanded."""
    if gradient.stride(-1) == 1 and 0 not in gradient.stride():
        return gradient
    return gradient.contiguous()


def _matmul(ops: Ops, given: Options, needed: set[str], d_c: Any) -> Found:
    """Returns the gradients of a and b."""
    a, b = given["a"], given["b"]
    if a.element_size() == 1:
        raise NotImplementedError("matmul has no gradients for 8-bit floats or integers")
    # Scales that are numbers multiply the last products' sums, since the type of d_c may be too narrow to hold them.
    scales = given["a_scale"], given["b_scale"]
    numbers = [scale for scale in scales if scale is not None and not torch.is_tensor(scale)]
    number = math.prod(numbers) if numbers else None

    if given["epilogue"] is not None or any(map(torch.is_tensor, scales)):
        d_c = _through_epilogue(ops, given, number, d_c)
    d_c = _addressable(d_c.to(a.dtype))
    options = {"a_scale": number, "tf32": given["tf32"], "machine": given["machine"]}
    d_a = ops["matmul"]({"a": d_c, "b": b.mT, **options}) if "a" in needed else None
    if b.ndim == 2:  # one product then sums over the batch too
        rows = math.prod(a.shape[:-1])  # `flatten` would fail under `is_grads_batched`
        a, d_c = a.reshape(rows, a.shape[-1]), d_c.reshape(rows, d_c.shape[-1])
    d_b = ops["matmul"]({"a": a.mT, "b": d_c, **options}) if "b" in needed else None
    return d_a, d_b


def _through_epilogue(ops: Ops, given: Options, number: float | None, d_c: Any) -> Any:
    """Returns the gradient of the sums, from that of the result. It computes the product again for that.

    It accounts for the epilogue and for the scales that are tensors, but not for the `number` that scales the sums.
    """
    a, b, epilogue = given["a"], given["b"], given["epilogue"]
    *batch, rows, columns = d_c.shape
    a_scale = _tensor_or_one(given["a_scale"], a.device)
    b_scale = _tensor_or_one(given["b_scale"], a.device)
    tables = d_c, a_scale.expand(*batch, rows, 1), b_scale.expand(*batch, 1, columns), *given["tables"]
    slope = _weighted_slope(epilogue, d_c.ndim, strict_function(epilogue))
    options = {"a_scale": number, "tf32": given["tf32"], "machine": given["machine"]}
    return ops["matmul"]({"a": a, "b": b, "epilogue": slope, "tables": tables, **options})


def _tensor_or_one(scale: Any, device: Any) -> Any:
    """Returns a scale that is a tensor as it is, and a tensor of 1 for any other."""
    return scale if torch.is_tensor(scale) else torch.ones((), device=device)


@functools.lru_cache(maxsize=MAX_REMEMBERED)
def _weighted_slope(epilogue: Callable[..., Any] | None, rank: int, key: Any) -> Callable[..., Any]:
    """Returns an epilogue that gives the gradient of the sums. Its first tables are the result's, and two scales.

    The result has `rank` axes. `key` tells apart epilogues that are equal.
    """

    def slope(sums: Any, *rest: Any) -> Any:
        *batch, i, j = rest[:rank]
        gradient, a_scale, b_scale, *tables = rest[rank:]
        scale = a_scale[*batch, i, 0] * b_scale[*batch, 0, j]
        own = 1.0 if epilogue is None else derivative(lambda x: epilogue(x, *batch, i, j, *tables), sums * scale)[1]
        return gradient[*batch, i, j] * scale * own

    return slope


def _attention(ops: Ops, given: Options, needed: set[str], out: Any, lse: Any, d_out: Any, d_lse: Any) -> Found:
    """Returns the gradients of q, k, v, the sinks, the bias and the slopes, and a list with those of the tables."""
    if given["chosen"] is not None:
        raise NotImplementedError("attention has no gradients with chosen keys")
    if not given["return_lse"]:  # the custom op was called directly, so it has kept none
        _, lse = ops["attention"](given | {"return_lse": True})
        d_lse = None
    d_out = torch.zeros_like(out) if d_out is None else _addressable(d_out)
    deterministic = given["deterministic"] or torch.are_deterministic_algorithms_enabled()
    results = {"out": out, "d_out": d_out, "lse": lse, "d_lse": d_lse}
    options = given | {"check": False, "deterministic": deterministic} | results

    def of_term(name: str, **which: Any) -> Any:
        return ops["attention_term_backward"](options | which) if name in needed else None

    tables = [of_term(f"tables[{place}]", term="tables", table=place) for place in range(len(given["tables"]))]
    main = ops["attention_backward"](options) if needed & {"q", "k", "v", "sinks"} else [None] * 4
    return *main, of_term("bias", term="bias"), of_term("alibi", term="alibi"), tables


def _gated_delta_rule(ops: Ops, given: Options, needed: set[str], d_out: Any, d_final: Any, d_history: Any) -> Found:
    """Returns the gradients of q, k, v, g, beta, the state, a_log and dt_bias."""
    if given["snapshots"]:
        raise NotImplementedError("gated_delta_rule has no gradients with snapshots")
    d_out = torch.zeros_like(given["v"]) if d_out is None else _addressable(d_out)
    return tuple(ops["gated_delta_rule_backward"](given | {"d_out": d_out, "d_final": d_final}))


def _causal_conv(ops: Ops, given: Options, needed: set[str], d_out: Any, d_final: Any) -> Found:
    """Returns the gradients of x, the weight, the bias and the state."""
    d_out = torch.zeros_like(given["x"]) if d_out is None else _addressable(d_out)
    return tuple(ops["causal_conv_backward"](given | {"d_out": d_out, "d_final": d_final}))


class _Formula(NamedTuple):
    """How to find an op's gradients."""

    # It takes all the ops, the op's arguments, the names of those that need gradients, the results that were kept, and
    # the gradient of every result. Those names include such as "tables[1]", for a tensor in a list.
    function: Callable[..., Found]
    results_kept: int  # the first so many


_FORMULAS = {
    "matmul": _Formula(_matmul, results_kept=0),
    "attention": _Formula(_attention, results_kept=2),
    "gated_delta_rule": _Formula(_gated_delta_rule, results_kept=0),
    "causal_conv": _Formula(_causal_conv, results_kept=0),
}


class Gradients:
    """The two halves of autograd's work for one custom op. Inputs are in the order of its schema."""

    def __init__(self, ops: Ops, name: str, differentiable: tuple[str, ...]) -> None:
        """`differentiable` names the arguments whose gradients the op's formula returns, in that order."""
        self._ops, self._op, self._name = ops, ops[name], name
        self._differentiable = differentiable
        self._formula = _FORMULAS[name]
        self._input_names: list[str] = []  # for each input, the op's parameter that it is, or is a part of
        for parameter, form in self._op.forms.items():
            self._input_names += [parameter] * len(form.declarations)

    def register(self) -> None:
        """Tells autograd of both halves."""

        def backward(ctx: Any, *gradients: Any) -> Found:
            return self.backward(ctx, ctx.needs_input_grad, gradients)

        self._op.definition.register_autograd(backward, setup_context=self.remember)

    def remember(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Keeps in autograd's context what `backward` needs of a forward pass."""
        results = output if isinstance(output, _LISTS) else [output]
        tensors: list[Any] = []
        ctx.inputs = _taken_out(inputs, tensors)
        ctx.results = _taken_out(results[: self._formula.results_kept], tensors)
        ctx.save_for_backward(*tensors)
        ctx.reads = self._op.reads(inputs)
        ctx.set_materialize_grads(self._op.results == 1)  # of several results, one that is unused then gets None

    def backward(self, ctx: Any, needs: tuple[Any, ...], gradients: Found) -> Found:
        """Returns the inputs' gradients, from those of the results.

        `needs` has a flag for each input whose gradient is wanted, and a list of flags for a list of tensors.
        """
        if not all(reads.unchanged() for reads in ctx.reads):
            raise RuntimeError(
                f"a function given to {self._name} reads a Python value that has changed since the forward pass, so "
                "the gradients would be wrong; pass that value in `tables`, or make one function for each value"
            )
        tensors = iter(ctx.saved_tensors)
        inputs = _put_back(ctx.inputs, tensors)
        results = _put_back(ctx.results, tensors)

        needed = {name for name, need in zip(self._input_names, needs) if _is_wanted(need)}
        if lacking := sorted(needed - set(self._differentiable)):
            raise NotImplementedError(f"{self._name} has no gradient for {' or '.join(lacking)}; detach it")
        for name, need in zip(self._input_names, needs):
            if isinstance(need, _LISTS):
                needed |= {f"{name}[{place}]" for place, is_wanted in enumerate(need) if is_wanted}
        computed = self._formula.function(self._ops, self._op.decoded(inputs), needed, *results, *gradients)
        found = dict(zip(self._differentiable, computed))
        return tuple(
            found[name] if name in needed else _no_gradient(need) for name, need in zip(self._input_names, needs)
        )


def _is_wanted(need: Any) -> bool:
    """Whether an input, or any tensor in it, needs a gradient."""
    return any(need) if isinstance(need, _LISTS) else bool(need)


def _no_gradient(need: Any) -> Any:
    """Returns None for an input, or as many as it has tensors."""
    return type(need)([None] * len(need)) if isinstance(need, _LISTS) else None


def _taken_out(values: Sequence[Any], tensors: list[Any]) -> list[Any]:
    """Returns the values with `...` for each tensor, which goes into `tensors`.

    Torch's pytrees could do this, but on a short sequence they would make the GPU wait for the host.
    """
    outline: list[Any] = []
    for x in values:
        if isinstance(x, torch.Tensor):
            tensors.append(x)
            outline.append(...)
        elif isinstance(x, _LISTS):
            outline.append(_taken_out(x, tensors))
        else:
            outline.append(x)
    return outline


def _put_back(outline: list[Any], tensors: Iterator[Any]) -> list[Any]:
    """Undoes `_taken_out`."""
    values = []
    for x in outline:
        if x is ...:
            values.append(next(tensors))
        elif isinstance(x, list):
            values.append(_put_back(x, tensors))
        else:
            values.append(x)
    return values
