"""The custom ops' gradients, for torch's autograd. Each is made of custom ops too, so that it can be compiled."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

import raddle as rd
from raddle.api.kernel import MAX_REMEMBERED
from raddle.language.constants import strict_function
from raddle.language.reads import Reads

Ops = Mapping[str, Any]  # each takes a dict of its arguments
Found = tuple[Any, ...]
_LISTS = (list, tuple)


def _addressable(gradient: Any) -> Any:
    """That of a sum is one number, expanded."""
    return gradient if gradient.stride(-1) == 1 and 0 not in gradient.stride() else gradient.contiguous()


@functools.lru_cache(maxsize=MAX_REMEMBERED)
def _weighted_slope(epilogue: Callable[..., Any] | None, rank: int, key: Any) -> Callable[..., Any]:
    """An epilogue that gives the gradient of the sums. Its first tables are the result's gradient and two scales.

    `key` tells apart epilogues that are equal.
    """

    def slope(sums: Any, *rest: Any) -> Any:
        (*at, i, j), (gradient, a_scale, b_scale, *tables) = rest[:rank], rest[rank:]
        scale = a_scale[*at, i, 0] * b_scale[*at, 0, j]
        own = 1.0 if epilogue is None else rd.derivative(lambda x: epilogue(x, *at, i, j, *tables), sums * scale)[1]
        return gradient[*at, i, j] * scale * own

    return slope


def _matmul(ops: Ops, x: dict[str, Any], needed: set[str], d_c: Any) -> Found:
    """Scales that are numbers multiply the last products' sums, since the result's gradient may not hold them."""
    a, b, scales = x["a"], x["b"], (x["a_scale"], x["b_scale"])
    if a.element_size() == 1:
        raise NotImplementedError("matmul has no gradients for 8-bit floats")
    numbers = [scale for scale in scales if scale is not None and not torch.is_tensor(scale)]
    last = {"a_scale": math.prod(numbers) if numbers else None}
    if x["epilogue"] is not None or any(map(torch.is_tensor, scales)):
        rows, columns = (scale if torch.is_tensor(scale) else torch.ones((), device=a.device) for scale in scales)
        tables = d_c, rows.expand(*d_c.shape[:-1], 1), columns.expand(*d_c.shape[:-2], 1, d_c.shape[-1]), *x["tables"]
        slope = _weighted_slope(x["epilogue"], d_c.ndim, strict_function(x["epilogue"]))
        d_c = ops["matmul"]({"a": a, "b": b, "epilogue": slope, "tables": tables} | last)
    d_c = _addressable(d_c.to(a.dtype))
    d_a = ops["matmul"]({"a": d_c, "b": b.mT} | last) if "a" in needed else None
    if b.ndim == 2:  # one product then sums over the batch too
        count = math.prod(a.shape[:-1])  # `flatten` would fail under `is_grads_batched`
        a, d_c = a.reshape(count, a.shape[-1]), d_c.reshape(count, d_c.shape[-1])
    return d_a, ops["matmul"]({"a": a.mT, "b": d_c} | last) if "b" in needed else None


def _attention(ops: Ops, x: dict[str, Any], needed: set[str], out: Any, lse: Any, d_out: Any, d_lse: Any) -> Found:
    if not x["return_lse"]:
        lse, d_lse = ops["attention"](x | {"return_lse": True})[1], None
    d_out = torch.zeros_like(out) if d_out is None else _addressable(d_out)
    x = x | {"check": False, "deterministic": x["deterministic"] or torch.are_deterministic_algorithms_enabled()}
    return tuple(ops["attention_backward"](x | {"out": out, "d_out": d_out, "lse": lse, "d_lse": d_lse}))


def _gated_delta_rule(ops: Ops, x: dict[str, Any], needed: set[str], d_out: Any, d_final: Any, d_history: Any) -> Found:
    if x["snapshots"]:
        raise NotImplementedError("gated_delta_rule has no gradients with snapshots")
    d_out = torch.zeros_like(x["v"]) if d_out is None else _addressable(d_out)
    return tuple(ops["gated_delta_rule_backward"](x | {"d_out": d_out, "d_final": d_final}))


# Each with the number of the op's results that it is given, before their gradients.
_FORMULAS: dict[str, tuple[Callable[..., Found], int]] = {
    "matmul": (_matmul, 0),
    "attention": (_attention, 2),
    "gated_delta_rule": (_gated_delta_rule, 0),
}


def _taken_out(values: Sequence[Any], tensors: list[Any]) -> list[Any]:
    """The values with `...` for each tensor, which goes into `tensors`.

    Torch's pytrees could do this, but on a short sequence they would make the GPU wait for the host.
    """
    outline: list[Any] = []
    for x in values:
        if isinstance(x, torch.Tensor):
            tensors.append(x)
            outline.append(...)
        else:
            outline.append(_taken_out(x, tensors) if isinstance(x, _LISTS) else x)
    return outline


def _put_back(outline: list[Any], tensors: Iterator[Any]) -> list[Any]:
    """Undoes `_taken_out`."""
    return [next(tensors) if x is ... else _put_back(x, tensors) if isinstance(x, list) else x for x in outline]


class Gradients:
    """The two halves of autograd's work for one custom op. Inputs are in the order of its schema."""

    def __init__(self, ops: Ops, name: str, differentiable: tuple[str, ...]) -> None:
        self._ops, self._op, self._name, self._differentiable = ops, ops[name], name, differentiable
        self._formula, self._kept = _FORMULAS[name]
        self._names = [key for key, form in self._op.forms.items() for _ in form.declarations]

    def register(self) -> None:
        def backward(ctx: Any, *gradients: Any) -> Found:
            return self.backward(ctx, ctx.needs_input_grad, gradients)

        self._op.definition.register_autograd(backward, setup_context=self.remember)

    def remember(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        results = output if isinstance(output, _LISTS) else [output]
        tensors: list[Any] = []
        ctx.inputs, ctx.results = _taken_out(inputs, tensors), _taken_out(results[: self._kept], tensors)
        ctx.save_for_backward(*tensors)
        ctx.reads = self._op.reads(inputs)
        ctx.set_materialize_grads(self._op.results == 1)

    def backward(self, ctx: Any, needs: tuple[Any, ...], gradients: Found) -> Found:
        """From the results' gradients, those of the inputs. `needs` says which of them are wanted."""
        if not all(map(Reads.unchanged, ctx.reads)):
            raise RuntimeError(
                f"a function given to {self._name} reads a Python value that has changed since the forward pass, so "
                "the gradients would be wrong; pass that value in `tables`, or make one function for each value"
            )
        tensors = iter(ctx.saved_tensors)
        inputs, results = _put_back(ctx.inputs, tensors), _put_back(ctx.results, tensors)
        needed = {key for key, need in zip(self._names, needs) if (any(need) if isinstance(need, _LISTS) else need)}
        if lacking := sorted(needed - set(self._differentiable)):
            raise NotImplementedError(f"{self._name} has no gradient for {' or '.join(lacking)}; detach it")
        computed = self._formula(self._ops, self._op.decoded(inputs), needed, *results, *gradients)
        found = dict(zip(self._differentiable, computed))
        nothing = [type(need)([None] * len(need)) if isinstance(need, _LISTS) else None for need in needs]
        return tuple(found[key] if key in needed else none for key, none in zip(self._names, nothing))
