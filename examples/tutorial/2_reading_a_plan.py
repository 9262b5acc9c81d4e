"""A loop with a product becomes a pipeline. The plan says how, and what limits it.

`raddle explain 2_reading_a_plan.py:relu_matmul 'bf16[4096,4096]' 'bf16[4096,4096]' 'bf16[4096,4096]'` shows more.
"""

import raddle as rd


@rd.kernel
def relu_matmul(a: rd.Array, b: rd.Array, c: rd.Array, *, BM: int = 128, BN: int = 256, BK: int = 64) -> None:
    for i, j in rd.parallel(rd.cdiv(a.shape[0], BM), rd.cdiv(b.shape[1], BN)):
        rows, columns = rd.span(i * BM, BM), rd.span(j * BN, BN)
        acc = rd.zeros((BM, BN))
        for k in range(0, a.shape[1], BK):
            acc += a[rows, rd.span(k, BK)] @ b[rd.span(k, BK), columns]
        c[rows, columns] = rd.maximum(acc, 0.0)


if __name__ == "__main__":
    shapes = [rd.spec((4096, 4096), rd.bfloat16)] * 3  # compiling needs neither data nor a GPU
    for depth in 4, 2:
        plan = relu_matmul.compile(*shapes, schedule={"depths": {"a+b": depth}})
        report = plan.report()
        print(f"With {depth} slots: {report['modelled_seconds'] * 1e6:.0f} µs modelled, limited by {report['limit']}.")
    plan.timeline("starved.html")
    print("starved.html shows the math role waiting for its tiles.")
