"""What the compiler makes of the shipped kernels for Virgo and Hexagon. Times here are modelled."""

import json
import random
from pathlib import Path

import pytest
from delta_rule import inputs, recurrence
from generator import draw
from support import Simulator, blank, error, kernel_from, refused, small

import raddle as rd
from raddle.ir.carrying import carried
from raddle.kernels.matmul import matmul
from raddle.passes.memory.scratchpad import OverBudget

LLAMA = json.loads((Path(__file__).parent / "llama_cpp.json").read_text())
HEXAGON = rd.machine("hexagon")


def attention(schedule=None):
    """The plan for one head of attention on Virgo."""
    q = rd.spec((1, 1024, 1, 64), rd.float32)
    return rd.ops.attention.plan(q, q, q, machine="virgo", schedule=schedule)


def delta(size=128, heads=32, length=4096, schedule=None, **machine):
    """The plan for the gated delta rule on a Hexagon with these fields changed."""
    q = rd.spec((1, length, heads, size), rd.float32)
    g = rd.spec((1, length, heads), rd.float32)
    state = rd.spec((1, heads, size, size), rd.float32)
    return rd.ops.gated_delta_rule.plan(q, q, q, g, g, state, machine=HEXAGON.replace(**machine), schedule=schedule)


def test_virgo_overlaps_three_tiles_of_attention():
    report = attention().report()
    assert [role["name"] for role in report["roles"]] == ["control", "math"]
    stages = {(x["role"], x["action"], x["line"]): x["stage"] for x in report["stages"]}
    first, second = (stages[key] for key in sorted(stages) if key[:2] == ("control", "issue 64 x 64 x 64 product"))
    (softmax,) = (stage for key, stage in stages.items() if key[:2] == ("math", "make p"))
    assert (softmax, second) == (first + 1, first + 2)
    assert report["scratchpad_bytes"] <= 256 * 1024
    assert report["given_up"] == []


def halves_of_operands(plan, middle):
    """For each product, the halves that hold a byte of each of its operands."""
    program = plan._program
    buffers = {}
    for op in program.find("receive"):
        buffers.update(zip(op.results[1:], op.attrs["channel"].buffers))

    def halves(value):
        while value not in buffers:
            op = value.source
            flows = [sources for same, sources in carried(op) if value in same]
            value = flows[0][0] if flows else op.args[0]
        buffer = buffers[value]
        return {buffer.offset // middle, (buffer.offset + buffer.bytes - 1) // middle}

    return [list(map(halves, op.args[:2])) for op in program.find("dot")]


def test_operands_lie_in_opposite_halves_even_if_they_are_one_tile():
    squared = kernel_from("def f(x, out):\n    t = x[:, :]\n    out[:, :] = t @ t.T\n")
    one_tile = Simulator().check(squared, small(64, 32, dtype=rd.float32), blank(64, 64), machine="virgo")
    for plan in attention(), one_tile:
        found = halves_of_operands(plan, 128 * 1024)
        assert found
        assert all(halves == [{0}, {1}] for halves in found)


@pytest.mark.parametrize(("heads", "theirs"), LLAMA["chunked"])
def test_chunks_need_at_most_half_of_llama_cpps_bytes(heads, theirs):
    plan = delta(schedule={"residents": heads})
    report = plan.report()
    assert (report["kernel"], report["given_up"]) == ("chunked", [])
    assert [plan.schedule["depths"][name] for name in "qkv"] == [2, 2, 2]
    assert report["scratchpad_bytes"] <= theirs // 2
    multiplied = []
    for channel in plan._program.channels:
        if any(role.name == "control" for role in (channel.producer, *channel.consumers)):
            multiplied.append(channel.buffers[0])
    assert {buffer.offset % 2048 for buffer in multiplied if buffer.name != "item"} == {0}


@pytest.mark.parametrize(("size", "threads", "budgets"), LLAMA["budgets"], ids=lambda x: x if type(x) is int else "")
@pytest.mark.sampled(5)
def test_chunks_fit_wherever_llama_cpps_do(size, threads, budgets):
    for budget in budgets[0], budgets[-1]:  # a larger one only lets more heads in
        plan = delta(size, workers=threads, scratchpad_bytes=budget)
        program = plan._program
        assert (program.name, program.notes) == ("chunked", [])
        assert program.residents * program.scratchpad_bytes + program.port_bytes <= budget


@pytest.mark.parametrize(("size", "threads", "theirs"), LLAMA["recurrent"])
def test_a_step_needs_no_more_than_llama_cpps(size, threads, theirs):
    report = delta(size, length=1, workers=threads, schedule={"residents": threads}).report()
    assert report["kernel"] == "recurrent"
    assert report["scratchpad_bytes"] <= theirs


@pytest.mark.parametrize(
    ("heads", "budget", "wanted"),
    [(32, 8 << 20, 8), (7, 8 << 20, 7), (3, 8 << 20, 3), (35, 2000_000, 5), (10, 8 << 20, 5), (32, 1 << 19, 1)],
)
def test_the_heads_in_flight_follow_from_the_budget_and_the_work(heads, budget, wanted):
    assert delta(heads=heads, scratchpad_bytes=budget).schedule["residents"] == wanted


def test_a_short_budget_gives_up_overlap_and_then_the_chunks():
    assert delta(scratchpad_bytes=330_000).report()["given_up"] == ["slot 2 of channel q", "slot 2 of channel k"]
    assert delta(scratchpad_bytes=270_000).report()["given_up"] == ["loading tiles ahead for vector work"]
    with pytest.warns(rd.PerformanceWarning, match="token by token: .* needs [0-9,]+ bytes"):
        assert delta(scratchpad_bytes=120_000).report()["kernel"] == "recurrent"


def test_a_packed_plan_is_right_in_the_simulator():
    given, out, final = inputs(130, rd.float32, batch=1), blank(1, 130, 2, 64), blank(1, 2, 64, 64)
    plan = rd.ops.gated_delta_rule.plan(*given, machine="hexagon")
    assert sum(buffer["bytes"] for buffer in plan.report()["buffers"]) > 2 * plan._program.scratchpad_bytes
    plan.simulate(*given[:5], *[None] * 6, given[5], None, None, out, final, 0.125)
    want, states = recurrence(*given)
    assert max(error(out, want), error(final, states[-1])) < 1e-3


ROOMY = [
    rd.machine("virgo").replace(scratchpad_bytes=1 << 22, workers=5),
    HEXAGON.replace(operand_types=["bfloat16"], workers=7),
    HEXAGON.replace(operand_types=["bfloat16"], most_residents=1),
]


@pytest.mark.parametrize("batch", range(4))
@pytest.mark.sampled(5)
def test_a_random_kernel_means_what_its_plain_loop_means(batch):
    for seed in range(20 * batch, 20 * batch + 20):
        source, arguments, _ = draw(random.Random(seed))
        plan = Simulator().check(kernel_from(source), *arguments, machine=ROOMY[seed % 3])
        assert plan.report()["modelled_cycles"] > 0


@pytest.mark.parametrize("batch", range(6))
@pytest.mark.sampled(6)
def test_random_kernels_with_odd_extents_and_repeated_stores(batch):
    for seed in range(12 * batch, 12 * batch + 12):
        source, arguments, _ = draw(random.Random(seed), wide=True)
        Simulator().check(kernel_from(source), *arguments, machine=ROOMY[seed % 3])


def test_a_schedule_can_be_passed_back():
    for planned in attention, delta:
        plan = planned()
        assert planned(schedule=plan.schedule).source == plan.source


@pytest.mark.parametrize("name", ["virgo", "hexagon"])
def test_a_whole_schedule_of_the_portable_c_still_serves(name):
    """Stored schedules may be such, and a chip's own instructions may need other channels."""
    machine, notes = rd.machine(name), []
    for dtype in [rd.float16, rd.float32] if name == "virgo" else [rd.float16]:
        q = rd.spec((1, 512, 2, 64), dtype)
        portable = rd.ops.attention.plan(q, q, q, True, machine=machine.replace(port="host"))
        notes += rd.ops.attention.plan(q, q, q, True, machine=machine, schedule=portable.schedule).report()["given_up"]
    a = rd.spec((512, 512), rd.float16)
    portable = rd.ops.matmul.plan(a, a, machine=machine.replace(port="host"))
    notes += rd.ops.matmul.plan(a, a, machine=machine, schedule=portable.schedule).report()["given_up"]
    lacks_a_channel = name == "virgo"  # Hexagon's own program only has more
    assert ("the schedule's depths, which are for the channels of the portable C" in notes) == lacks_a_channel
    with pytest.raises(rd.CompileError, match="has a depth for 'misspelt'"):
        rd.ops.attention.plan(q, q, q, machine=machine, schedule={"depths": {"misspelt": 2}})


def test_a_timeline_has_the_units(tmp_path):
    attention().timeline(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {x["args"]["name"] for x in events if x["ph"] == "M"} == {"control", "math", "matrix unit", "DMA"}
    attention().timeline(tmp_path / "page.html")


ARRAYS = small(64, 64), small(64, 64), blank(64, 64)


@pytest.mark.parametrize(
    ("options", "saying", "at"),
    [
        ({"machine": "hexagon"}, "@ compiles for float16", "acc +="),
        ({"machine": "virgo"}, "opposite halves; use smaller tiles", "@rd.kernel"),
        ({"machine": "virgo", "schedule": {"cluster": 2}}, "virgo has no such choice as cluster=2", "@rd.kernel"),
        ({"machine": "virgo", "schedule": {"queue": 5}}, "holds 4 commands", "@rd.kernel"),
        ({"machine": "virgo", "schedule": {"residents": 2}}, "can keep 1 such work items", "@rd.kernel"),
        ({"schedule": {"queue": 1}}, "h100 has no such choice as queue", "@rd.kernel"),
    ],
)
def test_refusals(options, saying, at):
    refused(matmul, *ARRAYS, saying=saying, at=at, **options)


@pytest.mark.parametrize("machine", ROOMY[:2], ids=lambda machine: machine.name)
@pytest.mark.parametrize(("band", "rows"), [(0, 1), (2, 2)])
def test_a_band_of_any_height(machine, band, rows):
    arguments, tiles = (small(96, 32), small(32, 64), blank(96, 64)), {"BM": 32, "BN": 32, "BK": 32}
    plan = Simulator().check(matmul, *arguments, machine=machine, schedule={"band": band}, **tiles)
    assert plan.schedule["band"] == rows


def test_a_pinned_count_that_does_not_fit_is_refused():
    with pytest.raises(OverBudget, match="for each of 8 residents"):
        delta(scratchpad_bytes=1 << 20, schedule={"residents": 8})


def test_what_only_a_gpu_can_do_says_so():
    tiles = {"BM": 64, "BN": 64, "machine": "virgo"}
    with pytest.raises(ValueError, match="tuning is for GPUs"):
        rd.tune(matmul, *ARRAYS, **tiles)
    with pytest.raises(rd.DeviceError, match="only a GPU can be profiled"):
        matmul.compile(*ARRAYS, **tiles).profile()
    assert matmul.compare(*ARRAYS, **tiles) is None


def test_the_versions_of_hexagon_differ_in_their_threads():
    assert [rd.machine(f"hexagon-v{n}").workers for n in (73, 75, 79, 81)] == [4, 4, 6, 8]


def test_the_documented_machine_file_works(tmp_path):
    text = (Path(__file__).parents[2] / "docs" / "chips.md").read_text(encoding="utf-8")
    example = text.split("```toml\n")[1].split("```")[0]
    (tmp_path / "mine.toml").write_text(example, encoding="utf-8-sig", newline="\r\n")  # as Windows might save it
    plan = Simulator().check(matmul, *ARRAYS, BM=32, BN=32, BK=32, machine=tmp_path / "mine.toml")
    assert [role["name"] for role in plan.report()["roles"]] == ["loader", "control", "math"]


@pytest.mark.parametrize(
    ("text", "saying"),
    [
        ('name = "x"\nworks_in_scratchpad = true', "it lacks scratchpad_bytes, .* workers"),
        ('like = "virgo"\nworker = 3', "there is no field worker"),
        ('like = "vigro"', "`like` must be one of"),
        ('like = "virgo"\nvector_bytes = 48', "a power of 2"),
        ('like = "virgo"\noperand_types = "float32"', "a list of some of"),
        ('like = "virgo"\nfeatures = ["-fplugin=x.so"]', "-m options"),
        ('like = "virgo"\nshared_queue = 1', "true or false"),
        ('like = "virgo"\nqueue_depth = 32', "at most 16"),
        ('like = "virgo"\nport_bytes = 1000000', "must be fewer"),
        ('like = "h100"\nworks_in_scratchpad = true', "cannot be like h100 and differ"),
        ('like = "virgo"\nmost_residents = 2', "must be 1"),
    ],
)
def test_a_bad_machine_file_is_refused(tmp_path, text, saying):
    (tmp_path / "mine.toml").write_text(f"version = 1\n{text}\n")
    with pytest.raises(ValueError, match=f"mine.toml is not a machine description: .*{saying}"):
        rd.machine(tmp_path / "mine.toml")


@pytest.mark.parametrize("step", ["c, p = c + a @ p, a", "c, first = c + x[first, :, :] @ a, 1"])
def test_a_pipelined_loop_may_hand_on_a_load_or_a_constant(step):
    head = "def f(x, out, n):\n    c, p, first = rd.zeros((16, 16)), x[0, :, :], 0\n    for i in range(1, n):\n"
    kernel = kernel_from(f"{head}        a = x[i, :, :]\n        {step}\n    out[:, :] = c\n")
    Simulator().check(kernel, small(7, 16, 16, dtype=rd.float32), blank(16, 16), 6, machine="virgo")


def test_every_tile_that_the_matrix_unit_touches_is_aligned_and_whole():
    a = small(80, 64, dtype=rd.float16)
    plans = [matmul.compile(a, a.T, blank(80, 80), BM=40, BN=32, BK=32, machine=HEXAGON), delta()]
    for seed in range(12):
        source, arguments, _ = draw(random.Random(seed))
        plans.append(kernel_from(source).compile(*arguments, machine=ROOMY[1]))
    accesses = [op for plan in plans for op in plan._program.find("read", "write")]
    touched = [op.args[0].scratch for op in accesses if op.role.name == "control"]
    assert {(layout.alignment, layout.rows % 32, layout.width % 32) for layout in touched} == {(2048, 0, 0)}
