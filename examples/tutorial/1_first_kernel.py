"""A first kernel: a softmax over rows.

Arrays on the GPU run there. These are on the CPU, so the compiled kernel runs in the simulator.
"""

import numpy as np

import raddle as rd


@rd.kernel
def softmax(x: rd.Array, out: rd.Array, *, ROWS: int = 16) -> None:
    for i in rd.parallel(rd.cdiv(x.shape[0], ROWS)):  # independent work items
        rows = rd.span(i * ROWS, ROWS)  # past the array's end, reads give 0 and writes are dropped
        tile = x[rows, :]
        weights = rd.exp(tile - tile.max(axis=1, keepdims=True))
        out[rows, :] = weights / weights.sum(axis=1, keepdims=True)


x = np.random.default_rng(0).standard_normal((100, 256), np.float32)
out, plain = np.empty_like(x), np.empty_like(x)
softmax(x, out)
softmax.reference(x, plain)  # the loop exactly as written, in numpy
np.testing.assert_allclose(out, plain, rtol=1e-5)
print("Each row sums to", out.sum(axis=1).mean().round(5))
