"""Modelled figures for Virgo, and scratchpad bytes for Hexagon. It needs no chip and no tools."""

import json
from pathlib import Path

import raddle as rd

TILE, STEPS = 64, 16  # of attention on Virgo: the side of a tile and the head size; and the tiles of keys


def attention_report(machine, steps, tiles_of_queries):
    q, k = (rd.spec((1, TILE * count, 1, TILE), rd.float32) for count in (tiles_of_queries, steps))
    return rd.ops.attention.plan(q, k, k, machine=machine).report()


def worker_cycles(machine, steps):
    """The modelled cycles for which the workers are busy with one tile of queries."""
    report = attention_report(machine, steps, tiles_of_queries=1)
    return report["utilization"]["workers"] * report["modelled_cycles"]


def by_hand(machine, waits):
    """The share of time that the matrix unit multiplies in the hand-written kernel, at the prices of Raddle's model.

    Step t has the first product of tile t, the softmax of tile t - 1 and the second product of tile t - 2. It ends at
    a barrier of all the warps. The workers do Raddle's arithmetic. One revision `waits` after each command. The other
    sends a step's commands together, so its loads go under its products. It gets the benefit of each doubt: the first
    and last steps do only what they must, and the sum of the last product is counted a step early.
    """
    softmax = (worker_cycles(machine, 2 * STEPS) - worker_cycles(machine, STEPS)) / STEPS
    before_and_after = worker_cycles(machine, STEPS) - STEPS * softmax
    arithmetic = TILE**3 / machine.multiply_adds_per_cycle
    product = arithmetic + 4 * TILE**2 / machine.scratchpad_bytes_per_cycle  # which stores its result
    load, latency = 4 * TILE**2 / machine.fill_bytes_per_cycle, machine.command_latency

    cycles = 2 * load + latency + before_and_after  # with Q, and the first K
    for t in range(STEPS + 2):
        products = (t < STEPS) + (t >= 2)
        loads = (t + 1 < STEPS) + (1 <= t <= STEPS)
        unit = products * (product + latency) + loads * (load + latency) if waits else products * product + latency
        cycles += max(unit, softmax if 1 <= t <= STEPS else 0) + machine.barrier_cycles
    return 2 * STEPS * arithmetic / cycles


def compiled(machine):
    """The same share for Raddle's attention."""
    return attention_report(machine, STEPS, tiles_of_queries=STEPS)["matrix_utilization"]


def main():
    virgo = rd.machine("virgo")
    print(f"Virgo attention by hand, waiting after each command: {by_hand(virgo, waits=True):.1%} modelled")
    print(f"Virgo attention by hand, without those waits: {by_hand(virgo, waits=False):.1%} modelled")
    used = attention_report(virgo, STEPS, STEPS)["scratchpad_bytes"]
    print(f"Virgo attention, compiled: {compiled(virgo):.1%} modelled, {used:,} bytes")

    q, g, state = (rd.spec(shape, rd.float32) for shape in [(1, 4096, 32, 128), (1, 4096, 32), (1, 32, 128, 128)])
    llama = json.loads((Path(__file__).parents[1] / "tests/chips/llama_cpp.json").read_text(encoding="utf-8"))
    for heads, theirs in llama["chunked"]:
        plan = rd.ops.gated_delta_rule.plan(q, q, q, g, g, state, machine="hexagon", schedule={"residents": heads})
        ours = plan.report()["scratchpad_bytes"]
        print(f"Hexagon delta rule, {heads} in flight: {ours:,} bytes; llama.cpp {theirs:,}; {ours / theirs:.1%}")


if __name__ == "__main__":
    main()
