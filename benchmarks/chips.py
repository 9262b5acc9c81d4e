"""Modelled figures for Virgo, and scratchpad bytes for Hexagon. It needs no chip and no tools."""

import json
from pathlib import Path

import raddle as rd

q = rd.spec((1, 1024, 1, 64), rd.float32)
for name, schedule in ("by hand", {"queue": 1, "depths": {"k": 2, "v": 2, "p": 2}}), ("compiled", None):
    report = rd.ops.attention.plan(q, q, q, machine="virgo", schedule=schedule).report()
    print(f"Virgo attention, {name}: {report['matrix_utilization']:.1%} modelled, {report['scratchpad_bytes']:,} bytes")

q, g, state = (rd.spec(shape, rd.float32) for shape in [(1, 4096, 32, 128), (1, 4096, 32), (1, 32, 128, 128)])
for heads, theirs in json.loads((Path(__file__).parents[1] / "tests/chips/llama_cpp.json").read_text())["chunked"]:
    plan = rd.ops.gated_delta_rule.plan(q, q, q, g, g, state, machine="hexagon", schedule={"residents": heads})
    ours = plan.report()["scratchpad_bytes"]
    print(f"Hexagon delta rule, {heads} in flight: {ours:,} bytes; llama.cpp {theirs:,}; {ours / theirs:.1%}")
