"""A profile's stamps leave the kernel as it is, and are read back into a timeline."""

import itertools

import numpy as np
import pytest
from support import blank, small

import raddle as rd
from raddle.kernels.matmul import matmul
from raddle.targets.nvidia.emit.parameters import STAMP_TRACKS, STAMPS
from raddle.targets.nvidia.runtime.profile import read_stamps


def test_stamps_neither_spill_nor_serialise_the_products():
    plan = rd.ops.attention.plan(*[rd.spec((4, 4096, 16, 128), rd.bfloat16)] * 3)
    source, binary = plan._build(stamped=True)
    assert {"wait", "await", "issue", "release", "acquire", "take_turn"} <= {op.kind for op in source.stamped}
    assert (binary.spilled_bytes, binary.complaints) == (0, [])
    assert "stamp<" not in plan.source.split('extern "C"')[1]


def test_stamps_are_read_across_a_wrap_of_the_clock():
    plan = matmul.compile(small(128, 64), small(64, 256), blank(128, 256))
    ops = plan._build(stamped=True)[0].stamped
    wait, issue = (next(i for i, op in enumerate(ops) if op.kind == kind) for kind in ("wait", "issue"))
    table = np.zeros((STAMPS, STAMP_TRACKS, 2), np.uint32)
    table[:3, 2] = [(2 * wait + 1, 2**32 - 10), (2 * wait + 2, 30), (2 * issue + 2, 90)]
    marks = {track.name: marks for track, marks in read_stamps(plan._program, ops, table)[0].items()}
    assert marks == {"loader": [], "math 0": [], "math 1": [(ops[wait], 0, 40), (ops[issue], 40, 100)]}


@pytest.mark.gpu
def test_a_profile_has_every_step_and_changes_no_argument(tmp_path):
    arguments = small(128, 640), small(640, 256), blank(128, 256)
    plan = matmul.compile(*arguments, machine="h100", schedule={"cluster": 1})
    profile = plan.profile(*arguments)
    for track, marks in profile.marks.items():
        assert sum(op.kind == ("acquire" if track.role.fetches else "issue") for op, _, _ in marks) >= 10
        assert all(a.start <= a.end <= b.start for a, b in itertools.pairwise(marks))
    assert len(profile.units["matrix unit"]) == 20
    assert profile.overhead is not None
    assert (arguments[2] == 77).all()
    plan.timeline(tmp_path / "measured.html", profile)
    assert "clock stamps add" in (tmp_path / "measured.html").read_text()
