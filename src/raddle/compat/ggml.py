"""The gated delta rule as ggml's GATED_DELTA_NET spells it. It takes arrays of numpy, torch or CuPy."""

from typing import Any

from raddle import ops

__all__ = ["gated_delta_net"]


def gated_delta_net(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, snapshots: int = 1) -> tuple[Any, Any]:
    """Returns the output, and the snapshots as [snapshots, sequences, value heads, values, keys].

    Shapes are ggml's, with the slowest axis first.

    Args:
        q: [sequences, tokens, heads, keys].
        k: Like `q`.
        v: [sequences, tokens, value heads, values]. Value head h uses head h % heads.
        g: The decay's natural logarithm, as [sequences, tokens, value heads, 1]; or with a last axis of keys for KDA.
        beta: [sequences, tokens, value heads, 1].
        state: The initial states, as [sequences, value heads, values, keys]. It is not changed.
        snapshots: How many states to return. Number s is that of s tokens before the end, so the first is the final
            state. Where ggml leaves one unwritten, for want of tokens, it is the initial state.
    """
    if len(g.shape) != 4 or len(beta.shape) != 4 or beta.shape[3] != 1:
        raise ValueError(f"g and beta must have four axes, and beta's last is 1; they are {g.shape} and {beta.shape}")
    if snapshots < 1:
        raise ValueError(f"there is at least one snapshot, the final state, not {snapshots}")
    gate = g[..., 0] if g.shape[3] == 1 else g
    arrays = q, k, v, gate, beta[..., 0], state
    if snapshots > 1:
        out, _, history = ops.gated_delta_rule(*arrays, heads="tiled", state_v_first=True, snapshots=snapshots)
        return out, history
    out, final = ops.gated_delta_rule(*arrays, heads="tiled", state_v_first=True)  # which may then go by chunks
    return out, final[None]
