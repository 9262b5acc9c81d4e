"""The ops as `torch.ops.raddle.*`. Importing this registers them, and so does calling one under `torch.compile`.

An op's call goes through `call` whenever torch has to see it: under torch.compile, autograd, autocast or a transform
such as `torch.vmap`. The parts are:

    registered   one op as a custom op
    schemas      how its parameters appear in the schema
    fakes        the shapes of its results
    autograd     its gradients
    transforms   `torch.vmap` and `torch.func`, with `batching` for running all samples at once
    tangents     forward mode, which is refused
    sharded      DTensors, with `splits` for the axes along which each op can be split
"""

import functools
from typing import Any

import torch

from raddle.ops import autograd, batching, fakes, tangents, transforms
from raddle.ops.checks import checked_rate, refuse_bool_scales
from raddle.ops.limits import DROPOUT_SEEDS
from raddle.ops.registered import Registered
from raddle.ops.registry import OPERATIONS

__all__: list[str] = []

# The arguments that have gradients, in the order in which each op's backward pass returns them.
DIFFERENTIABLE = {
    "matmul": ("a", "b"),
    "attention": ("q", "k", "v", "sinks"),
    "gated_delta_rule": ("q", "k", "v", "g", "beta", "state", "a_log", "dt_bias"),
    "causal_conv": ("x", "weight", "bias", "state"),
}
# More of them, which follow those. Each has a backward pass of its own.
_DIFFERENTIABLE_APART = {"attention": ("bias", "alibi", "tables")}
# These serve the drop-ins, whose originals have no gradients there either.
_FOR_INFERENCE = ("rotate", "combine")
# The arguments that autocast converts, if they have one of these types.
_AUTOCAST_OPERANDS = {"matmul": ("a", "b"), "attention": ("q", "k", "v"), "gated_delta_rule": ("q", "k", "v")}
_AUTOCAST_TYPES = (torch.float32, torch.bfloat16, torch.float16)

OPS: dict[str, Registered] = {}  # by their names in `torch.ops.raddle`


def _register(
    name: str,
    fake: Any,
    results: int,
    written: tuple[str, ...] = (),
    last: tuple[str, ...] = (),
    after_out: tuple[str, ...] = (),
) -> None:
    """Registers a custom op that makes its main result, and one named `name_out` that writes it into `out`.

    As in torch, a name that ends in an underscore is an op's form that works in place. Callers may give a custom op's
    arguments by position, so a parameter that an op gains is listed in `last`, and follows `machine` in the schema.
    Those `after_out` follow even `out`.
    """
    op = OPERATIONS[name.removesuffix("_")]
    names = [each for each in op._parameters if each not in (*last, "out", *after_out)] + list(last)
    OPS[name] = Registered(name, op, fake, results, [*names, *after_out], written)
    out_fake = functools.partial(fakes.into_out, fake)
    names += ["out", *after_out]
    OPS[_with_out(name)] = Registered(_with_out(name), op, out_fake, results, names, (*written, "out"))


def _with_out(name: str) -> str:
    """Returns the name of a custom op's form that takes `out`."""
    return f"{name[:-1]}_out_" if name.endswith("_") else f"{name}_out"


def _register_backward(forward: str) -> None:
    """Registers the backward pass of an op as a custom op of its own."""
    name, differentiable = f"{forward}_backward", DIFFERENTIABLE[forward]
    op, fake = OPERATIONS[name], functools.partial(fakes.gradients, differentiable)
    OPS[name] = Registered(name, op, fake, len(differentiable), list(op._parameters))


def _register_term_backward() -> None:
    """Registers the backward pass for attention's bias, slopes and tables."""
    name = "attention_term_backward"
    OPS[name] = Registered(name, OPERATIONS[name], fakes.attention_term, 1, list(OPERATIONS[name]._parameters))


def _register_rules(name: str) -> None:
    """Teaches autograd and the function transforms about a custom op."""
    op, gradients = OPS[name], None
    if name in DIFFERENTIABLE:
        gradients = autograd.Gradients(OPS, name, DIFFERENTIABLE[name] + _DIFFERENTIABLE_APART.get(name, ()))
        gradients.register()
    if op.written:  # joining the samples may copy them, and what is written would then be lost
        transforms.register(op.definition)
    else:
        at_once = batching.matmuls if name == "matmul" else batching.sequences
        transforms.register(op.definition, gradients, functools.partial(at_once, op.custom))


_register("matmul", fakes.matmul, results=1)
_register("attention", fakes.attention, results=2, after_out=("dropout", "seed", "any_order"))
_register(
    "append_to_cache",
    fakes.append_to_cache,
    results=1,
    written=("k_cache", "v_cache"),
    last=("offsets", "slots", "padding_slot", "cos", "sin", "positions", "interleaved"),
)
_register("rotate", fakes.rotate, results=1)
_register("combine", fakes.combine, results=2)
_OF_POOLS = ("accepted", "checkpoint_slots", "checkpoint_every", "padding_slot", "round_state")
_register("gated_delta_rule", fakes.gated_delta_rule, results=3, last=_OF_POOLS)
_register("gated_delta_rule_", fakes.gated_delta_rule, results=3, written=("state",), last=_OF_POOLS)
_register("causal_conv", fakes.causal_conv, results=2)
_register("causal_conv_", fakes.causal_conv, results=2, written=("state",))
_register_backward("attention")
_register_term_backward()
_register_backward("gated_delta_rule")
_register_backward("causal_conv")
for _name in OPS:
    _register_rules(_name)


def call(name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Returns what the op of this name returns, by way of its custom op. torch.compile traces all of this."""
    registered = OPS.get(_with_out(name)) or OPS[name]  # the form that has all of the op's parameters
    given = {**registered.defaults, **dict(zip(registered.forms, arguments)), **options}
    if given.keys() != registered.forms.keys():
        raise TypeError(f"{name} takes {', '.join(registered.forms)}, not {', '.join(given)}")
    first = given[next(iter(registered.forms))]
    if not isinstance(first, torch.Tensor):  # torch has no say in the call
        return registered.op._eagerly(arguments, options)
    if _has_dtensor((*arguments, *options.values())):
        from raddle.ops import sharded  # here, since it needs torch.distributed

        return sharded.call(name, given)
    refuse_bool_scales(given)  # the schema would make numbers of them
    tangents.refuse(OPS[name].name, given)

    has_gradients = name in DIFFERENTIABLE and given.get("slots") is None
    is_trained = _is_trained(given)
    if is_trained and name in _FOR_INFERENCE:
        raise NotImplementedError(f"{name} has no gradients; call it under torch.no_grad()")
    if is_trained and not has_gradients:
        raise NotImplementedError(f"{name} works in place here, and so has no gradients; call it under torch.no_grad()")
    has_out = given.get("out") is not None
    if is_trained and has_out:
        raise RuntimeError(f"{name} has no gradients with out=; drop that, or call it under torch.no_grad()")
    if torch.is_autocast_enabled(first.device.type) and not has_out:  # as in torch, a call with `out` keeps its types
        given |= _autocast(name, given, torch.get_autocast_dtype(first.device.type))

    if name == "attention":
        return _attention(given, is_trained)
    if name == "gated_delta_rule":
        return _gated_delta_rule(given)
    if name == "causal_conv" and given["slots"] is not None:
        return _results("causal_conv_", given)[0], given["state"]
    if name.endswith("_backward"):  # there, `out` is what the forward pass gave
        return registered(given)
    if name == "append_to_cache" and given["lengths"] is None:
        _results(name, given)
        return None
    results = _results(name, given)
    return results if len(results) > 1 else results[0]


def _results(name: str, given: dict[str, Any]) -> tuple[Any, ...]:
    """Calls a custom op, or its form that takes `out`. Returns all its results, of which `out` is the first."""
    out = given["out"]
    results = OPS[name if out is None else _with_out(name)](given)
    results = tuple(results) if OPS[name].results > 1 else (results,)
    return results if out is None else (out, *results[1:])


def _has_dtensor(values: tuple[Any, ...]) -> bool:
    """Whether any of these is a DTensor, or a tuple that has one."""
    for x in values:
        if x is None or type(x) is torch.Tensor or type(x) is bool:  # most are, and these tests are the quickest
            continue
        if isinstance(x, torch.Tensor) and hasattr(x, "device_mesh"):
            return True
        if isinstance(x, tuple) and _has_dtensor(x):
            return True
    return False


def _is_trained(given: dict[str, Any]) -> Any:
    """Whether autograd will record a call with these arguments."""
    if not torch.is_grad_enabled():
        return False
    tables = given.get("tables")
    arguments = [*given.values(), *(tables if isinstance(tables, tuple) else ())]
    return any(isinstance(x, torch.Tensor) and x.requires_grad for x in arguments)


def _autocast(name: str, given: dict[str, Any], dtype: Any) -> dict[str, Any]:
    """Returns those of an op's arguments that autocast converts, in this type."""
    operands = [x for x in _AUTOCAST_OPERANDS.get(name, ()) if getattr(given[x], "dtype", None) in _AUTOCAST_TYPES]
    return {operand: given[operand].to(dtype) for operand in operands}


def _attention(given: dict[str, Any], is_trained: bool) -> Any:
    """Calls the custom op. The backward pass needs the log-sum-exp, even if the caller does not.

    Dropout's seed is drawn here, by one of torch's own ops. So the custom op is a pure function, and checkpointing,
    torch.compile, CUDA graphs and `torch.vmap` all treat the randomness as they do torch's.
    """
    if checked_rate("dropout", given["dropout"]) and given["seed"] is None:
        given = given | {"seed": torch.randint(DROPOUT_SEEDS, (1,), dtype=torch.int64, device=given["q"].device)}
    results = _results("attention", given | {"return_lse": given["return_lse"] or is_trained})
    return results if given["return_lse"] else results[0]


def _gated_delta_rule(given: dict[str, Any]) -> tuple[Any, ...]:
    """Calls the custom op that makes new states, or with slots the one that updates them in place."""
    if given["slots"] is None:
        out, final, history = _results("gated_delta_rule", given)
    else:
        out, _, history = _results("gated_delta_rule_", given)
        final = given["state"]
    return (out, final, history) if given["snapshots"] > 0 else (out, final)
