"""The gated delta rule and KDA as flash-linear-attention (fla-core 0.6) spells them. They take torch tensors."""

from typing import Any

import torch

from raddle import ops
from raddle.compat._arguments import check_scale, check_tensor
from raddle.compat._signatures import implemented_by

__all__ = ["chunk_gated_delta_rule", "chunk_kda", "fused_recurrent_gated_delta_rule", "fused_recurrent_kda"]

_UNSUPPORTED = ("gk", "gv", "cp_context", "return_intermediate_states", "use_graph")
# These say how FLA's own kernels are to work, and change no result.
_HINTS = ("chunk_size", "chunk_indices", "cu_seqlens_cpu", "disable_recompute", "max_num_seqs", "safe_gate")
_GATE = ("use_gate_in_kernel", "A_log", "dt_bias")
_ORDERS = "The chunk_ and fused_recurrent_ functions of raddle.compat.fla order their arguments differently"


def _check_order(given: dict[str, Any]) -> None:
    """Refuses what shows that a call has another function's order of arguments."""
    check_scale("scale", given["scale"], _ORDERS)
    for name in ("beta", "initial_state", "A_log", "dt_bias", "cu_seqlens"):
        check_tensor(name, given.get(name), _ORDERS)
    if given.get("dt_bias") is not None and given["dt_bias"].ndim == 4 and not given.get("use_gate_in_kernel"):
        raise TypeError(f"dt_bias has the four axes of an initial_state. {_ORDERS}")
    for name in ("output_final_state", "use_qk_l2norm_in_kernel"):
        if isinstance(given[name], torch.Tensor) and given[name].ndim:
            raise TypeError(f"{name} must be True or False, not a tensor. {_ORDERS}")


def _call(given: dict[str, Any], *extras: str) -> tuple[Any, Any]:
    """`extras` are what the function may take in its `kwargs`."""
    kwargs = given.pop("kwargs")
    if unknown := sorted(kwargs.keys() - set(extras)):
        raise TypeError(f"Raddle does not support {', '.join(unknown)}")
    given |= kwargs
    if used := [name for name in _UNSUPPORTED if given.get(name) is not None and given[name] is not False]:
        advice = f". {_ORDERS}" if "gk" in used else ""  # it stands where the others have beta
        raise NotImplementedError(f"Raddle does not support {', '.join(used)}{advice}")
    _check_order(given)
    if given["allow_neg_eigval"] and not given["use_beta_sigmoid_in_kernel"]:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    v, offsets = given["v"], given["cu_seqlens"]
    if offsets is not None and offsets.is_floating_point():
        raise TypeError(f"cu_seqlens must hold integers, not {offsets.dtype}")
    g = v.new_zeros(()).expand(v.shape[:3]) if given["g"] is None else given["g"]
    beta = v.new_ones(()).expand(v.shape[:3]) if given["beta"] is None else given["beta"]
    a_log, dt_bias, lower_bound = (
        given.get(name) if given.get("use_gate_in_kernel") else None for name in ("A_log", "dt_bias", "lower_bound")
    )
    if given.get("use_gate_in_kernel") and a_log is lower_bound is None:
        raise ValueError("use_gate_in_kernel needs A_log")
    out, state = ops.gated_delta_rule(
        given["q"],
        given["k"],
        v,
        g,
        beta,
        given["initial_state"],
        None if offsets is None else offsets.to(torch.int32),
        None if a_log is None else a_log.reshape(-1),
        dt_bias.reshape(g.shape[2:]) if dt_bias is not None and dt_bias.numel() == g.shape[2:].numel() else dt_bias,
        scale=given["scale"],
        state_v_first=given["state_v_first"],
        normalize_qk=given["use_qk_l2norm_in_kernel"],
        beta_sigmoid=bool(given["use_beta_sigmoid_in_kernel"]) + bool(given["allow_neg_eigval"]),
        lower_bound=lower_bound,
    )
    return out, state if given["output_final_state"] else None


@implemented_by(_call, *_GATE, *_HINTS)
def chunk_gated_delta_rule(
    q: Any, k: Any, v: Any, g: Any, beta: Any, scale: float | None = None, initial_state: Any = None,
    output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False, use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False, state_v_first: bool = False, cu_seqlens: Any = None, cu_seqlens_cpu: Any = None,
    chunk_indices: Any = None, cp_context: Any = None, return_intermediate_states: bool = False,
    disable_recompute: bool = False, use_graph: bool = False, max_num_seqs: int | None = None, **kwargs: Any,
) -> Any:  # fmt: skip
    """Gated DeltaNet. Returns the output, and the final state or None."""


@implemented_by(_call)
def fused_recurrent_gated_delta_rule(
    q: Any, k: Any, v: Any, g: Any = None, gk: Any = None, gv: Any = None, beta: Any = None,
    scale: float | None = None, initial_state: Any = None, output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False, use_gate_in_kernel: bool = False, A_log: Any = None, dt_bias: Any = None,
    use_beta_sigmoid_in_kernel: bool = False, allow_neg_eigval: bool = False, state_v_first: bool = False,
    cu_seqlens: Any = None, **kwargs: Any,
) -> Any:  # fmt: skip
    """Gated DeltaNet. Returns the output, and the final state or None."""


@implemented_by(_call, *_GATE, *_HINTS)
def chunk_kda(
    q: Any, k: Any, v: Any, g: Any, beta: Any, scale: float | None = None, initial_state: Any = None,
    output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False, use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False, allow_neg_eigval: bool = False, safe_gate: bool = False,
    lower_bound: float | None = None, disable_recompute: bool = False, return_intermediate_states: bool = False,
    state_v_first: bool = False, cu_seqlens: Any = None, cu_seqlens_cpu: Any = None, cp_context: Any = None,
    use_graph: bool = False, max_num_seqs: int | None = None, **kwargs: Any,
) -> Any:  # fmt: skip
    """KDA. Returns the output, and the final state or None."""


@implemented_by(_call)
def fused_recurrent_kda(
    q: Any, k: Any, v: Any, g: Any, beta: Any, A_log: Any = None, dt_bias: Any = None, scale: float | None = None,
    initial_state: Any = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False, use_beta_sigmoid_in_kernel: bool = False, allow_neg_eigval: bool = False,
    lower_bound: float | None = None, state_v_first: bool = False, cu_seqlens: Any = None, **kwargs: Any,
) -> Any:  # fmt: skip
    """KDA. Returns the output, and the final state or None."""
