"""Random numbers. One block of Philox serves four counters, so a thread takes its neighbouring counters together."""

from raddle.ir.core import Op
from raddle.targets.nvidia.demands import counters_at_once
from raddle.targets.nvidia.emit.layouts import ThreadArray
from raddle.targets.nvidia.emit.writer import Writer, c_type


def runs_of_random(w: Writer, op: Op) -> None:
    """Writes a tile of random numbers, a run of neighbours at a time. The prelude tests whether they share a block."""
    (counters, *key), tile = op.args, op.result
    array, width = ThreadArray(tile), counters_at_once(op)
    counter = w.element(counters, *array.outer, f"(j * {width} + i)")
    words = ", ".join(w.element(word, *array.outer, "0") for word in key)
    w.line(f"{w.declaration(tile)};")
    with w.block(f"{array.each_row} EACH(j, {array.columns // width})"):
        w.line(f"{c_type(counters.dtype)} counters[{width}]; EACH(i, {width}) counters[i] = {counter};")
        w.line(f"random_run(&{w.name(tile)}[{array.row}][j * {width}], counters, {words});")
