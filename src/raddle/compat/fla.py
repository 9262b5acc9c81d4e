"""The gated delta rule and KDA as flash-linear-attention (fla-core 0.6) spells them. They take torch tensors.

Whichever function you call, `rd.ops.gated_delta_rule` picks the kernel. docs/compat.md says how they differ from FLA's.
"""

from typing import Any

import torch
from torch import Tensor

from raddle import ops
from raddle.compat._arguments import check_scale, check_tensor
from raddle.compat._signatures import Given, implemented_by

__all__ = ["chunk_gated_delta_rule", "chunk_kda", "fused_recurrent_gated_delta_rule", "fused_recurrent_kda"]

_UNSUPPORTED = ("gk", "gv", "cp_context", "return_intermediate_states", "use_graph")
# These say how FLA's own kernels are to work, and change no result.
_HINTS = ("chunk_size", "chunk_indices", "cu_seqlens_cpu", "disable_recompute", "max_num_seqs", "safe_gate")
_GATE = ("use_gate_in_kernel", "A_log", "dt_bias")
_V_FIRST = "transpose_state_layout"  # FLA's older name for `state_v_first`
_ORDERS = "The chunk_ and fused_recurrent_ functions of raddle.compat.fla order their arguments differently"


def _call(given: Given, *extras: str) -> tuple[Any, Any]:
    """Runs any of the four functions. `extras` are what it may take in its `kwargs`."""
    given = _with_kwargs(given, extras)
    _check_supported(given)
    _check_order(given)
    beta_sigmoid = _beta_sigmoid(given)
    v, offsets = given["v"], _offsets(given["cu_seqlens"])
    g = v.new_zeros(()).expand(v.shape[:3]) if given["g"] is None else given["g"]
    beta = v.new_ones(()).expand(v.shape[:3]) if given["beta"] is None else given["beta"]
    a_log, dt_bias, lower_bound = _gate_activation(given, g)
    out, state = ops.gated_delta_rule(
        given["q"],
        given["k"],
        v,
        g,
        beta,
        given["initial_state"],
        offsets,
        a_log,
        dt_bias,
        scale=given["scale"],
        state_v_first=given["state_v_first"],
        normalize_qk=given["use_qk_l2norm_in_kernel"],
        beta_sigmoid=beta_sigmoid,
        lower_bound=lower_bound,
        check=not v.is_cuda,  # a check would wait for the GPU
    )
    return out, state if given["output_final_state"] else None


def _with_kwargs(given: Given, allowed: tuple[str, ...]) -> Given:
    """Returns a call's arguments with its `kwargs` among them, and refuses any of those that are not allowed."""
    kwargs = given["kwargs"]
    if unknown := sorted(kwargs.keys() - {*allowed, _V_FIRST}):
        raise TypeError(f"Raddle does not support {', '.join(unknown)}")
    if _V_FIRST not in kwargs:
        return {**given, **kwargs}
    if given["state_v_first"]:
        raise ValueError(f"{_V_FIRST} is another name for state_v_first; give only one of them")
    return {**given, **kwargs, "state_v_first": kwargs[_V_FIRST]}


def _check_supported(given: Given) -> None:
    """Refuses the options that Raddle lacks."""
    if used := [name for name in _UNSUPPORTED if given.get(name) is not None and given[name] is not False]:
        advice = f". {_ORDERS}" if "gk" in used else ""  # it stands where the others have beta
        raise NotImplementedError(f"Raddle does not support {', '.join(used)}{advice}")


def _check_order(given: Given) -> None:
    """Refuses what shows that a call has another function's order of arguments."""
    check_scale("scale", given["scale"], _ORDERS)
    for name in ("beta", "initial_state", "A_log", "dt_bias", "cu_seqlens"):
        check_tensor(name, given.get(name), _ORDERS)
    if given.get("dt_bias") is not None and given["dt_bias"].ndim == 4 and not given.get("use_gate_in_kernel"):
        raise TypeError(f"dt_bias has the four axes of an initial_state. {_ORDERS}")
    for name in ("output_final_state", "use_qk_l2norm_in_kernel"):
        if isinstance(given[name], torch.Tensor) and given[name].ndim:
            raise TypeError(f"{name} must be True or False, not a tensor. {_ORDERS}")


def _beta_sigmoid(given: Given) -> int:
    """Returns the multiple of beta's sigmoid that is to be used, or 0 for beta itself."""
    if given["use_beta_sigmoid_in_kernel"]:
        return 2 if given["allow_neg_eigval"] else 1
    if given["allow_neg_eigval"]:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    return 0


def _offsets(cu_seqlens: Any) -> Any:
    """Returns the offsets of packed sequences in a type that the op takes, or None."""
    if cu_seqlens is None or cu_seqlens.dtype in (torch.int32, torch.int64):
        return cu_seqlens
    if cu_seqlens.is_floating_point():
        raise TypeError(f"cu_seqlens must hold integers, not {cu_seqlens.dtype}")
    return cu_seqlens.to(torch.int64)


def _gate_activation(given: Given, g: Any) -> tuple[Any, Any, float | None]:
    """Returns the op's `a_log`, `dt_bias` and `lower_bound`. As in FLA, they count only with `use_gate_in_kernel`."""
    if not given.get("use_gate_in_kernel"):
        return None, None, None
    a_log, dt_bias, lower_bound = given.get("A_log"), given.get("dt_bias"), given.get("lower_bound")
    if a_log is None and lower_bound is None:
        raise ValueError("use_gate_in_kernel needs A_log")
    if a_log is not None:
        a_log = a_log.reshape(-1)
    if dt_bias is not None and dt_bias.numel() == g.shape[2:].numel():  # the op refuses one of any other size
        dt_bias = dt_bias.reshape(g.shape[2:])
    return a_log, dt_bias, lower_bound


@implemented_by(_call, *_GATE, *_HINTS)
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Any:
    """Computes Gated DeltaNet. Returns the output, and the final state or None.

    Args:
        q: [batch, length, heads, keys].
        k: Like `q`.
        v: [batch, length, value heads, values]. The value heads are a multiple of the heads.
        g: The decay's natural logarithm, as [batch, length, value heads].
        beta: [batch, length, value heads].
        scale: Multiplies the output. By default it is keys ** -0.5.
        initial_state: [sequences, value heads, keys, values], or None for zeros. It is not changed.
        output_final_state: Return the final state, in fp32.
        use_qk_l2norm_in_kernel: Give each query and key a norm of 1 first.
        use_beta_sigmoid_in_kernel: Use sigmoid(beta).
        allow_neg_eigval: With that, use 2 sigmoid(beta).
        state_v_first: States are [..., values, keys]. The keyword `transpose_state_layout` means the same.
        cu_seqlens: For sequences that are packed in one batch. Sequence n is from `cu_seqlens[n]` up to the next.
        kwargs: With `use_gate_in_kernel=True`, `A_log` and `dt_bias` make the gate -exp(A_log) softplus(g + dt_bias).

    `cp_context`, `return_intermediate_states` and `use_graph` must keep their defaults. `cu_seqlens_cpu`,
    `chunk_indices`, `disable_recompute`, `max_num_seqs`, `chunk_size` and `safe_gate` have no effect.
    """


@implemented_by(_call)
def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Computes Gated DeltaNet. Returns the output, and the final state or None.

    The arguments mean what they do in `chunk_gated_delta_rule`, but come in another order. Without `g` nothing decays,
    and without `beta` that is 1. `gk` and `gv` must be None.
    """


@implemented_by(_call, *_GATE, *_HINTS)
def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Any:
    """Computes KDA, the delta rule with a gate for each key channel. Returns the output, and the final state or None.

    Args:
        g: The decay's natural logarithm, as [batch, length, value heads, keys].
        lower_bound: With `use_gate_in_kernel`, it makes the gate lower_bound sigmoid(exp(A_log) (g + dt_bias)).

    The rest are as in `chunk_gated_delta_rule`.
    """


@implemented_by(_call)
def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Computes KDA. Returns the output, and the final state or None.

    The arguments mean what they do in `chunk_kda`, but come in another order.
    """
