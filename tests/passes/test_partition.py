"""The cost model splits the math into roles where that pays, and a schedule can say otherwise."""

import json

import pytest
from support import blank, example, kernel_from, normal, small

import raddle as rd

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")


@rd.kernel
def linear_attention(q, k, v, out):
    """Only `state` recurs: the scores can run ahead of it, and the outputs behind."""
    for head in rd.parallel(q.shape[0]):
        state = rd.zeros((64, 64))
        for t in range(0, q.shape[1], 64):
            Q, K, V = (x[head, rd.span(t, 64), :] for x in (q, k, v))
            mixed = rd.tanh(K @ K.T * 0.02).astype(v.dtype) @ V
            state = state * 0.5 + K.T @ (mixed * 0.1).astype(v.dtype)
            out[head, rd.span(t, 64), :] = rd.sigmoid(Q @ state.astype(v.dtype) * 0.05)


def given():
    return *normal(3, 3, 300, 64), blank(3, 300, 64)


def computing_roles(plan):
    return {role["name"] for role in plan.report()["roles"]} - {"loader"}


def test_work_beside_a_recurrence_gets_roles_of_its_own(device):
    assert computing_roles(device.check(linear_attention, *given(), tolerance=1e-2)) > {"math"}


@pytest.mark.parametrize("split", [[], ["ahead"], ["storer"], ["ahead", "storer"]], ids=str)
def test_a_schedule_chooses_the_roles(device, split):
    roles = dict.fromkeys(["math", *split], 1)
    assert computing_roles(device.check(linear_attention, *given(), tolerance=1e-2, schedule={"roles": roles})) == set(
        roles
    )


def test_a_heavy_conversion_gets_a_role(device):
    @rd.kernel
    def normalised(a, w, out):
        acc = rd.zeros((64, 64))
        for k in range(a.shape[0]):
            t = w[k, :, :].astype(rd.float32)
            acc = rd.tanh(acc * 0.1) + a[k, :, :] @ rd.exp(t - t.max(axis=1, keepdims=True)).astype(a.dtype)
        out[:, :] = acc

    plan = device.check(normalised, small(6, 64, 64), small(6, 64, 64, seed=1), blank(64, 64), tolerance=2e-2)
    assert computing_roles(plan) == {"converter", "math"}


def test_work_that_the_matrix_unit_bounds_stays_in_one_role():
    shapes = (4096, 128), (128, 4096), (4096, 128), (4096, 128)
    plan = example("chained_products").chained_products.compile(*(rd.spec(shape, rd.bfloat16) for shape in shapes))
    assert computing_roles(plan) == {"math"}


def test_a_saved_schedule_gives_the_same_plan():
    plan = linear_attention.compile(*given())
    assert linear_attention.compile(*given(), schedule=json.loads(json.dumps(plan.schedule))).source == plan.source


@pytest.mark.parametrize(
    ("schedule", "saying"),
    [
        ({"roles": {"converter": 1}}, "role 'converter', but .* may name only math, ahead, storer"),
        ({"roles": {"math": 1.5}}, r"roles\['math'\] is an integer from 1 to 4"),
        ({"roles": {"math": -1}}, "from 1 to 4"),
        ({"roles": {"math": 4, "ahead": 4}}, "at most 32 warps"),
        ({"registers": {"math": 100}}, "a multiple of 8 from 24 to 256"),
        ({"registers": {"nobody": 96}}, "registers for 'nobody'"),
    ],
)
def test_an_illegal_schedule_is_refused_with_the_reason(schedule, saying):
    with pytest.raises(rd.CompileError, match=saying):
        linear_attention.compile(*given(), schedule=schedule)


@rd.kernel
def decayed(a, b, gates, out):
    total = rd.zeros((64, 64))
    for t in range(0, gates.shape[0], 64):
        steps = rd.span(t, 64)
        total += (a[:, steps] @ b[steps, :]) * rd.exp2(gates[steps].cumsum())
    out[:, :] = total


def test_one_warp_does_the_work_on_short_vectors(device):
    arguments = small(64, 200), small(200, 64), -abs(normal(200, dtype=rd.float32)) / 9, blank(64, 64)
    plan = device.check(decayed, *arguments, tolerance=1e-3, schedule={"roles": {"math": 1, "vectors": 1}})
    assert {role["name"]: role["warps"] for role in plan.report()["roles"]}["vectors"] == 1
    assert computing_roles(device.check(decayed, *arguments, tolerance=1e-3, schedule={"roles": {"math": 1}})) == {
        "math"
    }
    with pytest.raises(rd.CompileError, match="the vectors role is one warp"):
        decayed.compile(*arguments, schedule={"roles": {"math": 1, "vectors": 2}})


@pytest.mark.parametrize(("second", "barriers"), [(64, False), (63, True)])
def test_stores_to_constant_ranges_are_ordered_only_if_those_meet(device, second, barriers):
    kernel = kernel_from(f"def f(x, out):\n    out[0:64, :] = x[:, :]\n    out[{second}:{second + 64}, :] = -x[:, :]\n")
    plan = device.check(kernel, small(64, 64), blank(128, 64))
    assert bool(plan._program.find("barrier")) == barriers


@pytest.mark.parametrize(("columns", "fetcher"), [(64, "loader"), (65, "copier")])
def test_an_operand_is_fetched_by_the_first_copy_method_that_can_address_it(columns, fetcher):
    kernel = kernel_from("def f(a, b, out):\n    out[:, :] = a[:, 0:64] @ b[:, :]\n")
    report = kernel.compile(small(64, columns), small(64, 64), blank(64, 64)).report()
    assert {row["producer"] for row in report["channels"] if "a" in row["name"].split("+")} == {fetcher}
    assert any("16-byte boundaries" in note for note in report["slow_paths"]) == (fetcher == "copier")
