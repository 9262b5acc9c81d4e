"""Printing, checking, and comparing each tile with the reference. All three work on the GPU too."""

import numpy as np

import raddle as rd


@rd.kernel
def running_log(x: rd.Array, out: rd.Array) -> None:
    total = rd.zeros(x.shape[1])
    for step in range(x.shape[0]):
        total += x[step, :]
        rd.print(total.min(), "least total")
        rd.check(total > 0, "the logarithm needs positive totals")
        out[step, :] = rd.log(total)


x, out = np.ones((3, 64), np.float32), np.empty((3, 64), np.float32)
print("First departure from the reference:", running_log.compare(x, out))
x[1, 17] = -5
try:
    running_log(x, out)
except rd.CheckError as error:
    print(error)
