"""ggml's GATED_DELTA_NET."""

from typing import Any

from raddle import ops

__all__ = ["gated_delta_net"]


def gated_delta_net(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, snapshots: int = 1) -> tuple[Any, Any]:
    """The output, and the snapshots. Shapes are ggml's, slowest axis first, so `g` and `beta` have four axes."""
    if len(g.shape) != 4 or len(beta.shape) != 4 or beta.shape[3] != 1:
        raise ValueError(f"g and beta must have four axes, and beta's last is 1; they are {g.shape} and {beta.shape}")
    if snapshots < 1:
        raise ValueError(f"there is at least one snapshot, the final state, not {snapshots}")
    arrays = q, k, v, g[..., 0] if g.shape[3] == 1 else g, beta[..., 0], state
    out, *states = ops.gated_delta_rule(
        *arrays, heads="tiled", state_v_first=True, snapshots=snapshots * (snapshots > 1)
    )
    return out, states[1] if snapshots > 1 else states[0][None]
