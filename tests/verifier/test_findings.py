"""The verifier must notice any broken schedule."""

import dataclasses

import pytest
from support import ROOT, example

import raddle as rd
from raddle.ir.core import Block, Op, Value
from raddle.kernels.attention import attention
from raddle.kernels.matmul import matmul
from raddle.passes.manager import Pass
from raddle.targets.nvidia.target import HopperTarget
from raddle.verifier import findings

SYNCHRONISATION = ("acquire", "wait", "await", "publish", "release", "fence", "drain", "barrier")
N = 4096


def half(*shape):
    return rd.spec(shape, rd.bfloat16)


SQUARE, HEADS = half(N, N), half(2, N, 4, 128)
EXAMPLES = {
    "block_sparse_matmul": (SQUARE, SQUARE, rd.spec((32, 64), bool), SQUARE),
    "capped_attention": (HEADS, HEADS, HEADS, half(4, N, N), HEADS, 0.5, 5.0),
    "chained_products": (half(N, 128), half(128, N), half(N, 128), half(N, 128)),
    "dequant_matmul": (SQUARE, rd.spec((N, N), rd.int8), half(32, N), SQUARE),
    "gated_mlp": (SQUARE,) * 4,
    "grouped_matmul": (SQUARE, half(16, N, N), rd.spec((16,), rd.int32), SQUARE),
    "rms_norm": (SQUARE, half(N), SQUARE, 1e-6),
    "quantising_matmul": (SQUARE, SQUARE, rd.spec((N, N), rd.float8_e4m3), half(N, 32)),
    "selective_scan": (half(2, 8, N), half(2, 8, N), half(8, 16), half(2, 16, N), half(2, 16, N), half(2, 8, N)),
}
WITH_CHOICES = {
    "int4_matmul": (half(16, N), rd.spec((512, N), rd.int32), rd.spec((32, 512), rd.int32), half(32, N), half(16, N)),
    "mxfp4_matmul": (half(16, N), rd.spec((N, 128, 16), rd.uint8), rd.spec((N, 128), rd.uint8), half(16, N)),
}
WITHOUT_CHANNELS = {"dropout", "router"}
TOKENS, TILES, WEIGHTS = rd.spec(N, rd.int64), rd.spec((40, 3), rd.int32), half(8, N, N)
PLANS = {
    **{name: lambda name=name: fresh(getattr(example(name), name), *EXAMPLES[name]) for name in EXAMPLES},
    **{
        name: lambda name=name: fresh(getattr(example(name), name), *WITH_CHOICES[name], BM=16, BN=128)
        for name in WITH_CHOICES
    },
    "experts": lambda: fresh(example("experts").gate_and_up, SQUARE, TOKENS, TILES, WEIGHTS, WEIGHTS, SQUARE),
    "experts' sums": lambda: fresh(example("experts").down_and_sum, SQUARE, TOKENS, half(N), TILES, WEIGHTS, SQUARE),
    "converter": lambda: fresh(
        example("dequant_matmul").dequant_matmul,
        *EXAMPLES["dequant_matmul"],
        schedule={"transpose": False, "roles": {"converter": 1}},
    ),
    "chunked delta rule": lambda: delta_rule(N),
    "recurrent delta rule": lambda: delta_rule(1),
    "matmul": lambda: fresh(matmul, SQUARE, SQUARE, SQUARE, schedule={"cluster": 2}),
    **{
        f"attention {dim} {causal}": lambda dim=dim, causal=causal, rows=rows, keys=keys: fresh(
            attention, *[half(2, N, 4, dim)] * 4, None, 0.1, causal=causal, BM=rows, BN=keys
        )
        for dim, rows, keys in [(64, 192, 128), (128, 128, 128), (256, 128, 64)]
        for causal in (False, True)
    },
}


def fresh(kernel, *arguments, **options):
    """A program that the test may break."""
    return rd.kernel(kernel.__wrapped__).compile(*arguments, **options)._program


def delta_rule(length):
    q, g = half(2, length, 4, 128), half(2, length, 4)
    return rd.ops.gated_delta_rule.plan(q, q, q, g, g, half(2, 4, 128, 128))._program


def without(program, op):
    """The findings if the program lacked this op."""
    block = next(block for block in program.body.blocks() if op in block.ops)
    whole = block.ops
    block.ops = [other for other in whole if other is not op]
    found = findings(program)
    block.ops = whole
    return found


def remove(program, *kinds):
    """Breaks the program, by removing every op of these kinds."""
    for block in program.body.blocks():
        block.ops = [op for op in block.ops if op.kind not in kinds]


def faults(program):
    return {finding.fault for finding in findings(program)}


def test_every_example_is_covered():
    assert {path.stem for path in (ROOT / "examples").glob("*.py")} <= {*PLANS, *WITHOUT_CHANNELS}


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.sampled(3)
def test_removing_any_one_wait_signal_or_fence_is_caught(name):
    program = PLANS[name]()
    assert program.find(*SYNCHRONISATION)
    last_waits = [op for op in program.find("drain") if op.role and op.role.copies_asynchronously]
    unnoticed = [op for op in program.find(*SYNCHRONISATION) if op not in last_waits and not without(program, op)]
    assert [(op.kind, op.role.name, op.position) for op in unnoticed] == []


def test_no_result_depends_on_what_only_steers_timing():
    program = PLANS["attention 128 True"]()
    assert program.find("take_turn") and program.find("hold")
    remove(program, "take_turn", "pass_turn", "hold")
    assert findings(program) == []


@rd.kernel
def shared(a, b, left, right, n):
    first, second = rd.zeros((64, 64)), rd.zeros((64, 64))
    for k in range(n):
        tile = b[k, :, :]
        with rd.role("one"):
            first += a[k, :, :] @ tile
        with rd.role("two"):
            second += tile
    left[:, :], right[:, :] = first, second


def two_readers():
    return fresh(shared, half(8, 64, 64), half(8, 64, 64), half(64, 64), half(64, 64), 8)


def ops(program, kind, role, channel=None):
    """The ops of this kind in the role of this name, and on the channel of this name if one is given."""
    found = [op for body_role, body in program.bodies.items() if body_role.name == role for op in body.walk()]
    return [op for op in found if op.kind == kind and (channel is None or op.attrs["channel"].name == channel)]


def describe(finding):
    """The fault, and then each party's role with the text of its line."""
    return finding.fault, *((party.role, party.position.text) for party in finding[1:])


def test_a_race_names_both_lines_and_roles():
    program = two_readers()
    for block in program.body.blocks():
        block.ops = [op for op in block.ops if op not in ops(program, "release", "two", "b")]
    assert findings(program)[0].fault == "deadlock"
    next(channel for channel in program.channels if channel.name == "b").consumers.pop()  # nor is it waited for
    race = "overwrite before release", ("two", "second += tile"), ("loader", "tile = b[k, :, :]")
    assert race in map(describe, findings(program))


@pytest.mark.parametrize(
    ("kind", "role", "channel", "fault"),
    [
        ("wait", "two", "b", "read before landing"),
        ("acquire", "loader", "b", "phase overrun"),
        ("fence", "two", None, "missing proxy fence"),
        ("await", "one", None, "missing wait for a product"),
        ("drain", "math", None, "missing wait for a store"),
    ],
)
def test_each_fault_has_its_name(kind, role, channel, fault):
    program = PLANS["matmul"]() if kind == "drain" else two_readers()
    assert fault in {finding.fault for finding in without(program, ops(program, kind, role, channel)[-1])}


def test_copies_that_need_no_fence_still_land_late():
    program = two_readers()
    remove(program, "fence")
    assert "missing proxy fence" in faults(program)
    loader = next(role for role in program.roles if role.name == "loader")
    loader.copy_method = dataclasses.replace(loader.copy_method, needs_fence=False)
    assert faults(program) == set()

    # The copy is no part of the loader's own order, so even the loader cannot read the slot before it has landed.
    copy = ops(program, "copy", "loader", "b")[0]
    block = next(block for block in program.body.blocks() if copy in block.ops)
    tile = copy.args[1]
    block.ops.insert(block.ops.index(copy) + 1, Op("read", [tile], [Value(tile.dtype, tile.shape)], copy.position))
    assert "read before landing" in faults(program)


def test_a_ring_that_is_too_shallow_deadlocks():
    program = PLANS["matmul"]()
    program.channels[0].resize(1)
    assert findings(program)[0].fault == "deadlock"


def test_two_live_buffers_on_the_same_bytes():
    program = PLANS["attention 128 False"]()
    buffers = {buffer.name: buffer for buffer in program.buffers}
    buffers["v"].offset = buffers["k"].offset + 1024
    assert faults(program) == {"two live buffers on the same bytes"}


def test_a_barrier_that_one_block_of_a_cluster_may_skip():
    program = PLANS["matmul"]()
    release, real = ops(program, "release", "math", "a+b")[-1], ops(program, "if", "math")[-1].args[0]
    block = next(block for block in program.body.blocks() if release in block.ops)
    block.ops[block.ops.index(release)] = Op("if", [real], [], release.position, {}, [Block(ops=[release]), Block()])
    assert findings(program)[0].fault == "barrier under divergence"


def test_each_barrier_between_a_store_and_a_load_is_needed():
    @rd.kernel
    def turn(x, n):
        for _ in range(n):
            with rd.role("reader"):
                t = x[:, :].T + 1
            x[:, :] = t

    program = fresh(turn, half(64, 64), 3)
    remove(program, "barrier")
    assert "unordered accesses to an array" in faults(program)


def test_a_compile_with_a_faulty_pass_is_refused(monkeypatch):
    def lose_waits(program, schedule, target):
        remove(program, "wait")

    monkeypatch.setattr(HopperTarget, "finishing", [*HopperTarget.finishing, Pass(lose_waits)])
    with pytest.raises(rd.CompileError, match=r"(?s)verifier rejects.*math role's.*matmul\.py:\d+.*loader role's"):
        PLANS["matmul"]()
