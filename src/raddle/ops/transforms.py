"""The custom ops under `torch.vmap` and the transforms of `torch.func`, and in forward mode.

Torch's own support for custom ops stops short of these: it fails under `torch.func.grad`, and drops tangents. What it
does support is an `autograd.Function`. So while a transform is active, each op is passed through one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI
from torch.utils import _pytree as pytree

from raddle.api.arguments import has_tangent
from raddle.ops.autograd import Gradients

Results = tuple[Any, ...]
# Takes an op's arguments and the names of the mapped tensors, whose first axis has the samples. It gives the results
# of all the samples from one call, or None if it cannot.
AtOnce = Callable[[dict[str, Any], set[str]], Results | None]


def refuse_tangents(name: str, arguments: Any) -> None:
    """Raises an error if forward-mode differentiation is following any tensor among the arguments."""
    if torch.autograd.forward_ad._current_level >= 0:
        is_dual = _has_traced_tangent if torch.compiler.is_dynamo_compiling() else has_tangent
        if any(is_dual(x) for x in pytree.tree_leaves(arguments) if torch.is_tensor(x)):
            _refuse_forward_mode(name)


def refuse_fake_tangents(name: str, arguments: Any) -> None:
    """Does the same inside an op's fake implementation, which is all that torch.compile traces of a custom op."""
    with torch._C._DisableTorchDispatch():  # a fake tensor cannot be unpacked through its mode
        refuse_tangents(name, arguments)


def _has_traced_tangent(x: Any) -> bool:
    """`has_tangent`, in a form that torch.compile can follow. Once a graph runs, its tangents cannot be seen."""
    return not torch._C._functorch.is_batchedtensor(x) and torch.autograd.forward_ad.unpack_dual(x).tangent is not None


def _refuse_forward_mode(name: str) -> NoReturn:
    raise NotImplementedError(
        f"{name} has no forward-mode derivative, but an argument has a tangent; detach it, or use reverse mode"
    )


def register(definition: Any, gradients: Gradients | None = None, at_once: AtOnce | None = None) -> None:
    """Makes what `torch.library.custom_op` returned work under the transforms."""
    op = _Op(definition._opoverload, gradients, at_once)
    definition._lib.impl(definition._name, torch.compiler.disable(op.transformed), "FuncTorchDynamicLayerFrontMode")


@dataclass
class _Op:
    custom: Any
    gradients: Gradients | None
    at_once: AtOnce | None

    def __post_init__(self) -> None:
        self.name, self.parameters = self.custom.name(), self.custom._schema.arguments
        self.written = {p.name for p in self.parameters if p.alias_info and p.alias_info.is_write}
        self.results = len(self.custom._schema.returns)

    def transformed(self, *given: Any) -> Any:
        """The op, while a transform is active. Torch leaves out the last arguments if they have their defaults."""
        given += tuple(parameter.default_value for parameter in self.parameters[len(given) :])
        leaves, tree = pytree.tree_flatten(given)
        if self.written and torch.is_grad_enabled() and any(map(_is_trained, filter(torch.is_tensor, leaves))):
            raise NotImplementedError(f"{self.name} works in place, and so has no gradients; use torch.no_grad()")
        transform = retrieve_current_functorch_interpreter()
        if transform.key() == torch._C._functorch.TransformType.Functionalize:
            return self._functionalized(FunctorchFunctionalizeAPI(transform), given)
        results = _Transformed.apply(_Call(self, tree), *leaves)
        return None if self.results == 0 else results[0] if self.results == 1 else results

    def _functionalized(self, transform: Any, given: tuple[Any, ...]) -> Any:
        if self.written:
            raise NotImplementedError(f"{self.name} works in place, which torch.func.functionalize cannot remove")
        given = transform.unwrap_tensors(given)
        with transform.redispatch_to_next():
            return transform.wrap_tensors(self.custom(*given))


def _is_trained(x: Any) -> bool:
    """Whether it requires a gradient, under any of the transforms that have wrapped it."""
    functorch = torch._C._functorch
    return bool(x.requires_grad) or (
        functorch.is_functorch_wrapped_tensor(x) and _is_trained(functorch.get_unwrapped(x))
    )


@dataclass
class _Call:
    """An op, and how its arguments nest: a `Function` sees no tensors inside lists, so it gets their leaves."""

    op: _Op
    tree: Any

    def nested(self, leaves: Sequence[Any]) -> Any:
        return pytree.tree_unflatten(leaves, self.tree)

    def __call__(self, leaves: Sequence[Any]) -> Results:
        """An op with no results gets an empty one, or torch would not ask for its tangent."""
        results = self.op.custom(*self.nested(leaves))
        return (torch.empty(0),) if results is None else tuple(pytree.tree_leaves(results))

    def mapped(self, count: int, axes: Sequence[int | None], leaves: Sequence[Any]) -> Results:
        """The results for so many samples, which lie along these axes of the leaves. They have them first."""
        op, names = self.op, [parameter.name for parameter in self.op.parameters]
        leaves = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(leaves, axes)]
        flags = [axis is not None for axis in axes]
        mapped = {name for name, flag in zip(names, self.nested(flags)) if any(pytree.tree_leaves(flag))}
        if shared := " and ".join(sorted(op.written - mapped)):
            raise ValueError(
                f"{op.name} writes {shared}, so torch.vmap must map that too, or all samples would share it"
            )
        if count == 0:  # one sample of zeros shows the results' shapes
            sample = [x.sum(0, dtype=torch.float32).to(x.dtype) if flag else x for x, flag in zip(leaves, flags)]
            return tuple(x[None][:0] for x in self(sample))
        if op.at_once and (results := op.at_once(dict(zip(names, self.nested(leaves))), mapped)):
            return results
        samples = ([x[n] if flag else x for x, flag in zip(leaves, flags)] for n in range(count))
        return tuple(map(torch.stack, zip(*map(self, samples))))


class _Transformed(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(call: _Call, *leaves: Any) -> Results:
        return call(leaves)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
        ctx.call, *leaves = inputs
        if ctx.call.op.gradients:
            ctx.call.op.gradients.remember(ctx, ctx.call.nested(leaves), output)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Results:
        op = ctx.call.op
        if op.gradients is None:
            raise NotImplementedError(f"{op.name} has no gradients, so what it belongs to has no second derivatives")
        found = op.gradients.backward(ctx, ctx.call.nested(ctx.needs_input_grad[1:]), given)
        return None, *pytree.tree_leaves(found)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse_forward_mode(ctx.call.op.name)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], call: _Call, *leaves: Any) -> tuple[Results, int]:
        return call.mapped(info.batch_size, axes[1:], leaves), 0
