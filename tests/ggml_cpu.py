"""ggml's own CPU op, which `make ggml` installs."""

import ctypes
import functools
from pathlib import Path

import numpy as np

LIBRARIES = Path(__file__).parents[1] / ".venv" / "ggml" / "lib"
POINTER = ctypes.c_void_p


class _Memory(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_size_t), ("buffer", POINTER), ("allocates_nothing", ctypes.c_bool))


@functools.cache
def _libraries():
    base, cpu = (ctypes.CDLL(str(LIBRARIES / f"libggml-{name}.so")) for name in ("base", "cpu"))
    for name in "init", "new_tensor_4d", "gated_delta_net", "new_graph", "get_data":
        getattr(base, f"ggml_{name}").restype = POINTER
    return base, cpu


def gated_delta_net(q, k, v, g, beta, state, snapshots=1):
    """The output, and the last states with the final one first. Shapes are as for `raddle.compat.ggml`."""
    base, cpu = _libraries()
    context = POINTER(base.ggml_init(_Memory(256 << 20, None, False)))

    def tensor(x):
        x = np.ascontiguousarray(x, np.float32)
        made = POINTER(base.ggml_new_tensor_4d(context, 0, *map(ctypes.c_int64, x.shape[::-1])))
        ctypes.memmove(base.ggml_get_data(made), x.ctypes.data, x.nbytes)
        return made

    slots = np.repeat(state.reshape(1, len(state), 1, -1), snapshots, axis=2)  # this version reads the first
    result = POINTER(base.ggml_gated_delta_net(context, *map(tensor, (q, k, v, g, beta, slots))))
    graph = POINTER(base.ggml_new_graph(context))
    base.ggml_build_forward_expand(graph, result)
    assert cpu.ggml_graph_compute_with_ctx(context, graph, 1) == 0
    both = np.frombuffer(
        ctypes.string_at(base.ggml_get_data(result), 4 * (v.size + snapshots * state.size)), np.float32
    )
    base.ggml_free(context)
    return both[: v.size].reshape(v.shape), both[v.size :].reshape(snapshots, *state.shape)[::-1]
