"""Each span of a timeline names the lines that ran in it."""

import itertools

import numpy as np
import pytest
from emulator import driver
from support import blank, small

import raddle as rd
from raddle.targets.nvidia import plan as cuda_plan
from raddle.targets.nvidia.runtime import profile
from raddle.targets.nvidia.runtime.device import device
from raddle.view.spans import buffer_spans, track_spans

WITH_A_LOADER = {"schedule": {"own_loads": False}}  # whichever machine it is


def modelled(plan, arguments):
    return plan._estimate.timeline


def emulated(plan, arguments):
    """A profile of the stamped CUDA, run on the host. Its clock counts stamps."""
    with driver.installed(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_plan, "device", lambda gpu: device(100))
        patch.setattr(profile, "race", lambda candidates, gpu: dict.fromkeys(candidates, 1.0))
        return plan.profile(*arguments)


def measured(plan, arguments):
    return plan.profile(*arguments)


@pytest.fixture(params=[modelled, emulated, pytest.param(measured, marks=pytest.mark.gpu)])
def timeline_of(request):
    return lambda kernel, *arguments, **options: request.param(kernel.compile(*arguments, **options), arguments)


def tags(span):
    """The comments at the ends of a span's lines."""
    return [line.position.text.partition("  # ")[2] for line in span.lines if "  # " in line.position.text]


def tags_of_work(timeline):
    """Those of the last track's spans of work, in the order of time."""
    spans = track_spans(timeline)[list(timeline.marks)[-1].name]
    return [tags(span) for span in spans if span.style == "work" and tags(span)]


def per_item(timeline, expected):
    """The model runs the first work item twice."""
    return expected * (1 if timeline.is_measured else 2)


@rd.kernel
def branching(a, b, flags, out):
    acc = rd.zeros((64, 64))
    for k in range(flags.shape[0]):
        acc += a[:, rd.span(k * 64, 64)] @ b[rd.span(k * 64, 64), :]
        if flags[k] == 1:
            acc = rd.exp2(acc)  # one
        elif flags[k] == 2:
            acc = rd.tanh(acc)  # two
    out[:, :] = acc


def test_only_the_side_of_a_branch_that_ran_is_named(timeline_of):
    flags = np.int32([2, 0, 1, 1, 0, 2])
    timeline = timeline_of(branching, small(64, 384), small(384, 64), flags, blank(64, 64))
    assert tags_of_work(timeline) == per_item(timeline, [["two"], ["one"], ["one"], ["two"]])


@rd.kernel
def nested(a, b, counts, out):
    acc = rd.zeros((64, 64))
    for i in range(counts.shape[0]):
        acc = rd.tanh(acc)  # before
        for k in range(counts[i]):
            acc = rd.exp2(acc + a[:, rd.span(k * 64, 64)] @ b[rd.span(k * 64, 64), :])  # step
        acc = rd.sigmoid(acc)  # after
    out[:, :] = acc


def test_work_around_a_loop_is_named_where_it_ran(timeline_of):
    given = small(64, 128), small(128, 64), np.int32([2, 0, 1]), blank(64, 64)
    timeline = timeline_of(nested, *given, **WITH_A_LOADER)
    found = [tag for tag, _ in itertools.groupby(itertools.chain(*tags_of_work(timeline)))]
    assert found == per_item(timeline, ["before", "step", "after", "before", "after", "before", "step", "after"])


@rd.kernel
def unsignalled(x, out, n):
    total = rd.exp2(x[0, :].astype(rd.float32))  # before
    for i in range(n):
        total += x[i, :]  # step
    out[:] = rd.tanh(total)  # after


def test_a_loop_without_waits_has_spans_of_its_own(timeline_of):
    timeline = timeline_of(unsignalled, small(4, 256), blank(256), 4)
    found = [tuple(tags) for tags, _ in itertools.groupby(tags_of_work(timeline))]
    assert found == per_item(timeline, [("before",), ("step",), ("after",)])


def block_of(array, k):
    return array[rd.span(k * 64, 64), :]  # helper


@rd.kernel
def two_loads(a, b, out):
    acc = rd.zeros((64, 64))
    for k in range(a.shape[0] // 64):
        left = block_of(a, k)  # a
        right = block_of(b, k)  # b
        acc += left @ right
    out[:, :] = acc


def test_buffers_that_share_a_channel_have_their_own_lines(timeline_of):
    timeline = timeline_of(two_loads, small(256, 64), small(256, 64), blank(64, 64), **WITH_A_LOADER)
    assert "a+b" in [channel.name for channel in timeline.program.channels]
    lines = {x.name: {tuple(tags(span)) for _, span in uses} for x, uses in buffer_spans(timeline).items()}
    assert (lines["a"], lines["b"]) == ({("a", "helper")}, {("b", "helper")})
    (copies,) = (spans for name, spans in track_spans(timeline).items() if name.startswith("L2"))
    assert {tag for span in copies for tag in tags(span)} == {"a", "b", "helper"}


def test_a_wait_names_the_kernels_lines_and_the_helpers(timeline_of):
    timeline = timeline_of(two_loads, small(256, 64), small(256, 64), blank(64, 64), **WITH_A_LOADER)
    waits = [span for spans in track_spans(timeline).values() for span in spans if "slot of a+b" in span.label]
    assert {span.label for span in waits} == {"waits for a full slot of a+b", "waits for an empty slot of a+b"}
    for span in waits:
        assert tags(span) == ["a", "helper", "b", "helper"]
        assert [line.depth for line in span.lines] == [0, 1, 0, 1]


@rd.kernel
def two_loops(a, b, out, n):
    acc = rd.zeros((64, 64))
    for k in range(n):
        acc += block_of(a, k) @ block_of(b, k)  # first
    for k in range(n + 1):
        acc += block_of(a, k + 1) @ block_of(b, k)  # second
    out[:, :] = acc


def test_each_use_of_a_channel_has_the_line_that_filled_it(timeline_of):
    timeline = timeline_of(two_loops, small(256, 64), small(256, 64), blank(64, 64), 2, **WITH_A_LOADER)
    (uses,) = (uses for buffer, uses in buffer_spans(timeline).items() if buffer.name == "b")
    assert [tags(span)[0] for _, span in uses] == per_item(timeline, ["first"] * 2 + ["second"] * 3)


def test_a_chips_workers_and_buffers_have_their_lines():
    arguments = small(64, 192, dtype=rd.float16), small(192, 64, dtype=rd.float16), np.int32([2, 0, 1]), blank(64, 64)
    timeline = branching.compile(*arguments, machine="virgo")._estimate.timeline
    assert tags_of_work(timeline) == per_item(timeline, [["two"], ["one"]])
    assert all(buffer_spans(timeline).values())


def test_the_masked_softmax_is_named_as_a_whole():
    timeline = rd.ops.attention.plan(*[rd.spec((4, 4096, 16, 128), rd.bfloat16)] * 3, True)._estimate.timeline
    longest = max((x for x in track_spans(timeline)["math 0"] if x.style == "work"), key=lambda x: x.end - x.start)
    (call,), inner = ([line.position.text for line in longest.lines if line.depth == depth] for depth in (0, 1))
    assert "= attend(" in call
    assert inner[0].startswith("s = rd.where(visible(")
    assert [text.split()[0] for text in inner[1:]] == ["high", "new", "base", "p", "shrink", "total", "acc"]
