"""The custom ops under `torch.vmap` and the transforms of `torch.func`.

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

from raddle.ops import tangents
from raddle.ops.autograd import Gradients

Results = tuple[Any, ...]
# Takes an op's arguments and the names of the mapped tensors, whose first axis has the samples. It gives the results
# of all the samples from one call, or None if it cannot.
AtOnce = Callable[[dict[str, Any], set[str]], Results | None]


def register(definition: Any, gradients: Gradients | None = None, at_once: AtOnce | None = None) -> None:
    """Makes what `torch.library.custom_op` returned work under the transforms."""
    op = _Op(definition._opoverload, gradients, at_once)
    definition._lib.impl(definition._name, torch.compiler.disable(op.transformed), "FuncTorchDynamicLayerFrontMode")


class _Op:
    """A custom op, with what the transforms need to know of it."""

    def __init__(self, custom: Any, gradients: Gradients | None, at_once: AtOnce | None) -> None:
        self.custom, self.gradients, self.at_once = custom, gradients, at_once
        self.name = custom.name()
        self.parameters = custom._schema.arguments
        self.written = {each.name for each in self.parameters if each.alias_info and each.alias_info.is_write}
        self.results = len(custom._schema.returns)

    def transformed(self, *given: Any) -> Any:
        """Runs the op while a transform is active. Torch leaves out the last arguments if they have their defaults."""
        given += tuple(parameter.default_value for parameter in self.parameters[len(given) :])
        leaves, tree = pytree.tree_flatten(given)
        if self.written and torch.is_grad_enabled() and any(_is_trained(x) for x in leaves if torch.is_tensor(x)):
            raise NotImplementedError(f"{self.name} works in place, and so has no gradients; use torch.no_grad()")
        transform = retrieve_current_functorch_interpreter()
        if transform.key() == torch._C._functorch.TransformType.Functionalize:
            return self._functionalized(FunctorchFunctionalizeAPI(transform), given)
        results = _Transformed.apply(_Call(self, tree), *leaves)
        if self.results == 0:
            return None
        return results[0] if self.results == 1 else results

    def _functionalized(self, transform: Any, given: tuple[Any, ...]) -> Any:
        """Runs the op under `torch.func.functionalize`, which does not take an `autograd.Function`."""
        if self.written:
            raise NotImplementedError(f"{self.name} works in place, which torch.func.functionalize cannot remove")
        given = transform.unwrap_tensors(given)
        with transform.redispatch_to_next():
            return transform.wrap_tensors(self.custom(*given))


def _is_trained(x: Any) -> bool:
    """Whether a tensor requires a gradient, under any of the transforms that have wrapped it."""
    if x.requires_grad:
        return True
    functorch = torch._C._functorch
    return bool(functorch.is_functorch_wrapped_tensor(x)) and _is_trained(functorch.get_unwrapped(x))


@dataclass
class _Call:
    """An op, and how its arguments nest: a `Function` sees no tensors inside lists, so it gets their leaves."""

    op: _Op
    tree: Any

    def nested(self, leaves: Sequence[Any]) -> Any:
        """Returns the leaves, or anything else that there is one of for each, nested as the op's arguments are."""
        return pytree.tree_unflatten(leaves, self.tree)

    def __call__(self, leaves: Sequence[Any]) -> Results:
        """Runs the op. One with no results gets an empty one, or torch would not ask for its tangent."""
        results = self.op.custom(*self.nested(leaves))
        return (torch.empty(0),) if results is None else tuple(pytree.tree_leaves(results))

    def mapped(self, count: int, axes: Sequence[int | None], leaves: Sequence[Any]) -> Results:
        """Runs the op for so many samples, which lie along these axes of the leaves. The results have them first."""
        leaves = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(leaves, axes)]
        is_mapped = [axis is not None for axis in axes]
        mapped_names = {name for name, flags in self._by_name(is_mapped).items() if any(pytree.tree_leaves(flags))}
        if shared := " and ".join(sorted(self.op.written - mapped_names)):
            raise ValueError(
                f"{self.op.name} writes {shared}, so torch.vmap must map that too, or all samples would share it"
            )
        if count == 0:  # one sample of zeros shows the results' shapes
            zeros = [_sample_of_zeros(x) if flag else x for x, flag in zip(leaves, is_mapped)]
            return tuple(result[None][:0] for result in self(zeros))
        if self.op.at_once and (results := self.op.at_once(self._by_name(leaves), mapped_names)):
            return results
        of_each_sample = []
        for sample in range(count):
            of_each_sample.append(self([x[sample] if flag else x for x, flag in zip(leaves, is_mapped)]))
        return tuple(torch.stack(samples) for samples in zip(*of_each_sample))

    def _by_name(self, leaves: Sequence[Any]) -> dict[str, Any]:
        """Returns what `nested` does, under the names of the op's parameters."""
        return {parameter.name: x for parameter, x in zip(self.op.parameters, self.nested(leaves))}


def _sample_of_zeros(samples: Any) -> Any:
    """Returns zeros in the shape of one sample, for a tensor that has none. As a sum, they keep its transforms."""
    return samples.sum(0, dtype=torch.float32).to(samples.dtype)


class _Transformed(torch.autograd.Function):  # type: ignore[misc]
    """A call of a custom op, in the form that the transforms support. Its first input is the `_Call`."""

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
    def jvp(ctx: Any, *given: Any) -> NoReturn:
        tangents.fail(ctx.call.op.name)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], call: _Call, *leaves: Any) -> tuple[Results, int]:
        return call.mapped(info.batch_size, axes[1:], leaves), 0
