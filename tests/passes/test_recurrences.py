"""Chunked recurrences as papers give them: how roles divide their work, and what passes between those."""

import random
import re

import numpy as np
import pytest
from real_sizes import launches
from support import blank, kernel_from, normal, small

import raddle as rd

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")


def sent(plan):
    """The type and the shape of each matrix that one role writes to the scratchpad for another."""
    found = set()
    for role, body in plan._program.bodies.items():
        channels = {op.result: op for op in body.walk() if op.kind == "reserve"}
        for reserve in channels.values():
            if not role.fetches and reserve.attrs["channel"].consumers != [role]:
                found.update((str(tile.dtype), tile.shape) for tile in reserve.results[1:] if len(tile.shape) == 2)
    return found


@rd.kernel
def retention(q, k, v, out, final):
    state = rd.zeros((64, 64))
    for t in range(0, q.shape[0], 64):
        Q, K, V = (x[rd.span(t, 64), :] for x in (q, k, v))
        scores = rd.where(rd.arange(64)[:, None] >= rd.arange(64), Q @ K.T, 0.0)
        out[rd.span(t, 64), :] = scores.astype(v.dtype) @ V + Q @ state.astype(v.dtype)
        state = state + K.T @ V
    final[:, :] = state


def retention_arguments():
    return *small(3, 130, 64, most=1), blank(130, 64), blank(64, 64)


def test_roles_send_each_other_only_narrow_matrices(device):
    plan = device.check(retention, *retention_arguments(), schedule={"roles": {"math": 1, "ahead": 1, "storer": 1}})
    assert sent(plan) == {("bfloat16", (64, 64))}


def test_a_schedule_can_have_wide_matrices_sent(device):
    schedule = {"roles": {"math": 1, "ahead": 1, "storer": 1}, "narrow": False}
    assert ("float32", (64, 64)) in sent(device.check(retention, *retention_arguments(), schedule=schedule))


def test_a_named_role_keeps_work_that_only_makes_wide_matrices():
    kernel = kernel_from(
        "def f(a, b, out):\n"
        "    total = rd.zeros((64, 64))\n"
        "    for k in range(a.shape[0]):\n"
        "        total += rd.tanh(a[k, :, :] @ b[k, :, :])\n"
        "    out[:, :] = total\n"
    )
    plan = kernel.compile(*small(2, 3, 64, 64), blank(64, 64), schedule={"roles": {"math": 1, "ahead": 1}})
    assert plan.schedule["narrow"] is False and sent(plan) == {("float32", (64, 64))}


@rd.kernel
def corrected(k, v, weights, out):
    """Two strands can run ahead: the scores, and the weighted keys."""
    state = rd.zeros((64, 64))
    for n in range(k.shape[0]):
        K, V = k[n, :, :], v[n, :, :]
        scores = rd.maximum(rd.minimum(K @ V.T, 1.0), -1.0).astype(k.dtype)
        state = rd.maximum(rd.minimum(state, 2.0), -2.0)
        state = scores @ V - (K * weights[n, :]).astype(k.dtype) @ state.astype(k.dtype)
    out[:, :] = state


@pytest.mark.parametrize(("handed_back", "tiles"), [(0, 2), (1, 1)])
def test_ahead_can_hand_back_a_strand_of_its_work(device, handed_back, tiles):
    arguments = *small(2, 3, 64, 64), small(3, 64, dtype=np.float32), blank(64, 64)
    schedule = {"roles": {"math": 1, "ahead": 1}, "handed_back": handed_back, "overlap": False}
    plan = device.check(corrected, *arguments, schedule=schedule)
    assert sum(op.role.name == "ahead" for op in plan._program.find("write")) == tiles
    assert not [op for op in plan._program.find("sub") if op.result.shape], "one accumulator holds both products"


@rd.kernel
def stabilised(k, v, gates, out):
    """The running maximum `top` is a recurrence of its own, which the state does not feed."""
    state, top = rd.zeros((64, 64)), rd.zeros(1)
    for t in range(0, k.shape[0], 64):
        K, V, g = k[rd.span(t, 64), :], v[rd.span(t, 64), :], gates[rd.span(t, 64)]
        new = rd.maximum(top, g.max(keepdims=True))
        state = state * rd.exp(top - new) + K.T @ (V * rd.exp(g - new)[:, None]).astype(v.dtype)
        top = new
    out[:, :] = state * rd.exp(top)


def test_a_recurrence_of_short_vectors_runs_ahead_of_the_state(device):
    arguments = *small(2, 200, 64), normal(200, dtype=np.float32), blank(64, 64)
    schedule = {"roles": {"math": 1, "vectors": 1, "ahead": 1}}
    assert sent(device.check(stabilised, *arguments, tolerance=5e-2, schedule=schedule)) == {("bfloat16", (64, 64))}


@rd.kernel
def two_sums(a, b, x, first, second):
    """Neither sum needs the other, but both need `spread`, and the second needs the first's operand."""
    one, two = rd.zeros((64, 64)), rd.zeros((64, 64))
    for k in range(a.shape[0]):
        A, B, X = a[k, :, :], b[k, :, :], x[k, :]
        spread = X[:, None] - X
        p = (A @ B.T + spread).astype(a.dtype)
        one += p @ B
        two += (B @ A.T * spread).astype(a.dtype) @ A + p.T @ A
    first[:, :], second[:, :] = one, two


def two_sums_arguments():
    return *small(2, 3, 64, 64, most=1), small(3, 64, dtype=np.float32), blank(64, 64), blank(64, 64)


def test_a_partner_takes_one_of_two_independent_sums(device):
    plan = device.check(two_sums, *two_sums_arguments(), schedule={"roles": {"math": 1, "partner": 1}})
    assert sent(plan) == {("bfloat16", (64, 64))}
    stores = {role.name: sum(op.kind == "store" for op in body.walk()) for role, body in plan._program.bodies.items()}
    assert stores == {"loader": 0, "partner": 1, "math": 1}


def test_sums_that_need_each_other_have_no_partner():
    with pytest.raises(rd.CompileError, match="role 'partner', but"):
        retention.compile(*retention_arguments(), schedule={"roles": {"math": 1, "partner": 1}})


def test_a_saved_schedule_outlives_the_pin_that_it_names():
    saved = two_sums.compile(*two_sums_arguments(), schedule={"roles": {"math": 1, "partner": 1}}).schedule
    saved |= {"roles": {"math": 1, "pinned": 1}, "depths": {"gone": 2}}
    assert two_sums.compile(*two_sums_arguments(), schedule=saved).schedule["roles"] == {"math": 1, "partner": 1}


def test_a_preparer_takes_what_no_product_feeds_in_a_kernel_without_a_loop(device):
    @rd.kernel
    def summed_keys(q, k, out):
        for n in rd.parallel(q.shape[0]):
            triangle = (rd.arange(64)[:, None] >= rd.arange(64)).astype(k.dtype)
            out[n, :, :] = q[n, :, :] @ (triangle @ k[n, :, :]).astype(k.dtype).T

    schedule = {"roles": {"math": 1, "preparer": 1}}
    plan = device.check(summed_keys, *small(2, 5, 64, 64), blank(5, 64, 64), schedule=schedule)
    assert sent(plan) == {("bfloat16", (64, 64))}
    assert {op.role.name for op in plan._program.find("issue")} == {"preparer", "math"}


# Running sums, and single rows and elements.


def with_a_product(statements):
    """A kernel whose loop has a product, and these statements on `g`. They leave a tile `y` to be stored."""
    return kernel_from(
        "def f(a, gates, total, out):\n"
        "    acc = rd.zeros((64, 64))\n"
        "    for n in range(a.shape[0]):\n"
        "        acc += a[n, :, :] @ a[n, :, :]\n"
        "        g = gates[n, :, :]\n"
        f"        {statements}\n"
        "        out[n, :, :] = y\n"
        "    total[:, :] = acc\n"
    )


def with_gates(*shape, dtype=np.float32):
    return small(2, 64, 64), small(2, *shape, dtype=dtype), blank(64, 64), blank(2, *shape)


def test_a_sum_down_the_rows_and_its_last_row_stay_in_registers(device):
    kernel = with_a_product("s = g.cumsum(0); y = s[-1] - s")
    plan = device.check(kernel, *with_gates(64, 128), schedule={"roles": {"math": 1}})
    assert not plan._program.find("write")
    assert kernel.compile(*with_gates(64, 128), schedule={"roles": {"math": 1}, "shuffle": False})._program.find(
        "write"
    )


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 40))])
def test_any_row_column_or_element_of_any_tile(device, seed):
    chance = random.Random(seed)
    rows, columns = chance.choice([(64, 64), (64, 128), (40, 24), (16, 96), (128, 16), (72, 40)])
    row, column = chance.randrange(-rows, rows), chance.randrange(-columns, columns)
    made = chance.choice(["g + 1", "g.cumsum(0)", "g.cumsum(1)", "(g.T + 1).cumsum(0).T", "g.cumsum(0).cumsum(1)"])
    taken = [f"s[{row}]", f"s[:, {column}][:, None]", f"s[{row}, {column}]", f"abs(s[{row}].cumsum()[{column}]) * 2"]
    kernel = with_a_product(f"s = {made}; y = s - {' + '.join(chance.sample(taken, 2))}")
    dtype = chance.choice([np.float32, np.int32, np.float16])
    device.check(kernel, *with_gates(rows, columns, dtype=dtype), schedule={"roles": {"math": chance.choice([1, 2])}})


def test_a_few_long_lines_are_not_all_given_to_one_warp():
    plan = with_a_product("y = g.cumsum(1)").compile(*with_gates(16, 1024), schedule={"roles": {"math": 2}})
    assert plan._program.computing_roles[0].need < 200


@rd.kernel
def gated(k, v, gates, out, *, STEP=64):
    state = rd.zeros((64, 64))
    start, stop = (0, k.shape[0]) if STEP > 0 else (k.shape[0] - 64, -64)
    for t in range(start, stop, STEP):
        G = gates[rd.span(t, 64)].cumsum()
        weighted = v[rd.span(t, 64), :] * rd.exp2(G[-1] - G)[:, None]
        state = state * rd.exp2(G[-1]) + k[rd.span(t, 64), :].T @ weighted.astype(v.dtype)
    out[:, :] = state


@pytest.mark.parametrize(("length", "step"), [(200, 64), (200, -64), (0, 64)])
def test_the_vectors_role_sends_an_element_with_its_vectors(device, length, step):
    arguments = *small(2, length, 64), -abs(normal(length, dtype=np.float32)) / 50, blank(64, 64)
    plan = device.check(gated, *arguments, tolerance=5e-2, schedule={"roles": {"math": 1, "vectors": 1}}, STEP=step)
    assert sum(row["producer"] == "vectors" for row in plan.report()["channels"]) == 1


@rd.kernel
def gated_sums(x, w, gates, out, *, AXIS):
    total = rd.zeros(out.shape)
    for t in range(0, x.shape[1], 64):
        terms = x[:, rd.span(t, 64)] @ w[rd.span(t, 64), :]
        total = total * gates[rd.span(t, 64)][1] + (terms + 1).sum(axis=AXIS)
    out[:] = total


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("axis", "length"), [(0, 128), (1, 40)])
def test_an_element_may_scale_a_sum_that_stays_in_its_threads(device, axis, length):
    arguments = small(40, 192), small(192, 128), small(192, dtype=np.float32) + 3, blank(length)
    device.check(gated_sums, *arguments, AXIS=axis)


def test_an_element_that_steers_a_branch_stays_a_scalar(device):
    kernel = with_a_product("last = g[0].cumsum()[-1]; y = g * last if last > 0 else g")
    device.check(kernel, *with_gates(8, 64))


def test_a_running_maximum_of_scalars_needs_no_channel_of_its_own(device):
    kernel = kernel_from(
        "def f(k, v, gates, out):\n"
        "    state, top = rd.zeros((64, 64)), 0.0\n"
        "    for n in range(k.shape[0]):\n"
        "        new = rd.maximum(top, gates[n, :].max())\n"
        "        state, top = state * (new - top) + k[n, :, :] @ v[n, :, :], new\n"
        "    out[:, :] = state + top\n"
    )
    arguments = *small(2, 4, 64, 64), small(4, 64, dtype=np.float32, most=500), blank(64, 64)
    plan = device.check(kernel, *arguments, schedule={"roles": {"math": 1, "vectors": 1}})
    assert not [op for op in plan._program.find("put") if op.role and op.role.name == "vectors"]


# The order of a loop.


@rd.kernel
def long_lived(a, b, out):
    """As written, the wide tile `first` lives through all the work on `second`."""
    for n in range(a.shape[0]):
        A, B = a[n, :, :], b[n, :, :]
        first = A @ B
        second = rd.maximum(A.T @ B, 0.0).astype(a.dtype) @ B.T
        out[n, :, :] = second + first.astype(a.dtype) @ B.T


def test_a_tightened_loop_needs_fewer_registers(device):
    arguments = small(3, 64, 64), small(3, 64, 128), blank(3, 64, 64)
    schedule = {"roles": {"math": 1}, "overlap": False}
    tight = device.check(long_lived, *arguments, schedule=schedule | {"tighten": True})
    written = long_lived.compile(*arguments, schedule=schedule | {"tighten": False})
    assert tight._program.computing_roles[0].need <= written._program.computing_roles[0].need - 16


# Any recurrence, divided in any way.


def random_recurrence(chance):
    """The source of a loop that carries two matrices, a vector and a scalar. All its numbers are small integers."""
    matrices, vectors, lines = ["A", "B"], ["g"], []
    forms = [
        "{m} * {v} - {n}",
        "{v}[:, None] - {w}",
        "{m}.cumsum(0) - {n}[-1]",
        "{m} * {v}[-1]",
        *["{m}.astype(rd.bfloat16) @ {n}.astype(rd.bfloat16)", "{m}.astype(rd.bfloat16).T @ A + {n}"] * 2,
    ]
    vector_forms = [
        "{v}.cumsum() - {w}[5]",
        "rd.maximum({v}, {w}.max())",
        "{v} + top",
        "{v} - trail",
        "{m}.sum(axis=0)",
    ]
    for number in range(chance.randrange(5, 10)):
        if number == 3:
            matrices += ["first", "second"]
        names = dict(zip("mnvw", chance.choices(matrices, k=2) + chance.choices(vectors, k=2)))
        is_vector = chance.random() < 0.3
        form = chance.choice(vector_forms if is_vector else forms)
        lines.append(f"t{number} = clip({form.format(**names)})")
        (vectors if is_vector else matrices).append(f"t{number}")
    m, n, stored = chance.choices(matrices, k=3)
    lines += [
        f"out[item, n, :, :] = {stored}",
        f"first, second = clip(first + A @ {m}.astype(rd.bfloat16)), clip(second + {n}.astype(rd.bfloat16) @ B)",
        f"trail, top = clip(trail + {chance.choice(vectors)}), clip(top + {chance.choice(vectors)}[7])",
    ]
    return (
        "def clip(x):\n"
        "    return rd.minimum(rd.maximum(x, -3.0), 3.0)\n"
        "def f(a, gates, out, last):\n"
        "    for item in rd.parallel(2):\n"
        "        first, second, trail, top = rd.zeros((64, 64)), rd.zeros((64, 64)), rd.zeros(64), 0.0\n"
        "        for n in range(gates.shape[0]):\n"
        "            A, B, g = a[item, n, :, :], a[1 - item, n, :, :], gates[n, :]\n"
        + "".join(f"            {line}\n" for line in lines)
        + "        last[item, :, :] = first - second + trail + top\n"
    )


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 30))])
def test_a_random_recurrence_means_the_same_however_it_is_divided(device, seed):
    chance = random.Random(seed)
    kernel = kernel_from(random_recurrence(chance))
    arguments = small(2, 3, 64, 64, most=1), small(3, 64, dtype=np.float32), blank(2, 3, 64, 64), blank(2, 64, 64)
    choices = {"narrow": chance.random() < 0.8, "tighten": chance.random() < 0.7, "transposed": []}
    choices["handed_back"] = chance.randrange(3)
    with pytest.raises(rd.CompileError, match="may name only") as refusal:
        kernel.compile(*arguments, schedule=choices | {"roles": {"nobody": 1}})
    possible = re.search("may name only (.*);", str(refusal.value))[1].split(", ")[1:]
    if "partner" in possible and chance.random() < 0.5:
        possible = [name for name in possible if name in ("vectors", "partner")]
    else:
        possible = [name for name in possible if name != "partner" and chance.random() < 0.8]
    device.check(kernel, *arguments, schedule=choices | {"roles": dict.fromkeys(["math", *possible], 1)})


@pytest.mark.long
def test_the_delta_rules_gradients_get_two_roles_unaided():
    call, found, once_pinned = "delta-gradients", "partner", "queries"
    ((kernel, arguments, constants),) = [each for each in launches(call) if each[0].__name__ == "chunk_gradients"]
    schedule = kernel.compile(*arguments, **constants).schedule
    assert schedule["roles"].keys() - {"vectors"} == {"math", found}
    saved = schedule | {"roles": {name.replace(found, once_pinned): 1 for name in schedule["roles"]}}
    assert kernel.compile(*arguments, **constants, schedule=saved).schedule["roles"] == schedule["roles"]
