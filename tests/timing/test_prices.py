"""The price of a candidate, which the compiler's searches compare, and the trip counts behind it."""

import pytest

import raddle as rd
from raddle.analysis.typical import Typical
from raddle.ir.edit import copy_program
from raddle.passes.manager import run
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.costs import price
from raddle.targets.nvidia.registers import register_need
from raddle.targets.registry import target_for

H100 = rd.machine("h100")


def half(*shape):
    return rd.spec(shape, rd.bfloat16)


@rd.kernel
def product(a, b, c, *, BM=128, BN=256, BK=64):
    for i, j in rd.parallel(rd.cdiv(a.shape[0], BM), rd.cdiv(b.shape[1], BN)):
        rows, columns, total = rd.span(i * BM, BM), rd.span(j * BN, BN), rd.zeros((BM, BN))
        for k in range(0, a.shape[1], BK):
            total += a[rows, rd.span(k, BK)] @ b[rd.span(k, BK), columns]
        c[rows, columns] = total


@rd.kernel
def chain(q, k, out, *, parts=1):
    """Each step waits for two small products in turn. Its range is cut into `parts` loops."""
    for i in rd.parallel(q.shape[0]):
        x = q[i, :, :].astype(rd.float32)
        for part in tuple(range(parts)):
            size = k.shape[0] // parts
            for n in range(part * size, (part + 1) * size, 64):
                keys = k[rd.span(n, 64), :]
                x = rd.exp2(x.astype(q.dtype) @ keys.T).astype(q.dtype) @ keys
        out[i, :, :] = x


SQUARES = [half(2048, 2048)] * 3
CHAIN = half(4096, 64, 64), half(2048, 64), half(4096, 64, 64)


def scheduled(kernel, arguments, constants=None, machine=H100, **choices):
    """The kernel as the search sees it: scheduled, and not yet split into roles."""
    target = target_for(machine)
    program = copy_program(kernel.compile(*arguments, **(constants or {}), machine=machine)._traced)
    wanted = Schedule(**{"stream": True, "overlap": True, **choices})
    run(target.preparing, program, wanted, target)
    return target.schedule(program, wanted)


def cost(*arguments, **choices):
    return price(*scheduled(*arguments, **choices), H100)


def test_a_large_product_costs_little_more_than_its_multiply_adds():
    assert cost(product, SQUARES) == pytest.approx(1.1 * 128 * 256 * 2048 / H100.multiply_adds_per_cycle, rel=0.1)


def test_the_price_agrees_with_the_timed_model():
    report = chain.compile(*CHAIN, schedule={"residents": 1}).report()
    items_each = 4096 / H100.multiprocessors
    assert cost(chain, CHAIN, residents=1) == pytest.approx(report["modelled_cycles"] / items_each, rel=0.15)


def test_a_ring_with_no_spare_slot_costs_more():
    assert cost(product, SQUARES, depths={"a+b": 2}) > 1.2 * cost(product, SQUARES)


def test_rows_of_padding_cost_as_much_as_real_ones():
    few, many = (cost(product, SQUARES, {"BM": rows, "BK": 128}, transpose=False, cluster=1) for rows in (16, 64))
    assert few > 0.8 * many


def test_residents_hide_waits_but_add_no_units():
    assert cost(chain, CHAIN, residents=2) < 0.65 * cost(chain, CHAIN, residents=1)
    tiles = {"BM": 64, "BN": 128}
    assert cost(product, SQUARES, tiles, residents=2) > 0.85 * cost(product, SQUARES, tiles, residents=1)


def test_spills_cost_the_more_the_shorter_a_role_is():
    choices = {"roles": {"math": 1}, "transpose": False}
    ample, short, shorter = (
        cost(product, SQUARES, {"BN": 128}, registers={"math": n}, **choices) for n in (232, 144, 128)
    )
    assert 1.1 * ample < short < shorter


@pytest.mark.parametrize("overlap", [False, True])
def test_a_loop_has_as_many_steps_however_it_is_cut(overlap):
    whole, halves = (cost(chain, CHAIN, {"parts": parts}, overlap=overlap, residents=1) for parts in (1, 2))
    assert halves == pytest.approx(whole, rel=0.05)


def test_a_loop_that_seldom_runs_does_not_slow_the_others():
    @rd.kernel
    def with_a_tail(a, b, c, *, tail):
        for i in rd.parallel(a.shape[0]):
            total, whole = rd.zeros((128, 128)), b.shape[0] // 64 * 64
            for k in range(0, whole, 64):
                total += a[i, :, rd.span(k, 64)] @ b[rd.span(k, 64), :]
            if tail:
                for k in range(whole, b.shape[0]):  # it pools a tile, and needs more registers
                    total = total.astype(a.dtype) @ (total * k).astype(a.dtype) + total * total
            c[i, :, :] = total

    arrays, choices = [half(4, 128, 256), half(256, 128), half(4, 128, 128)], {"roles": {"math": 2}, "cluster": 1}
    without, with_it = (cost(with_a_tail, arrays, {"tail": x}, registers={"math": 104}, **choices) for x in (0, 1))
    serialised = 1.5  # the tail's products do not fit the registers, so ptxas serialises those of both loops
    assert serialised * without < with_it < 1.5 * serialised * without


def test_a_typical_launch_follows_bounds_and_branches():
    @rd.kernel
    def triangle(x, lengths, out):
        for i in rd.parallel(rd.cdiv(x.shape[0], 128)):
            total = rd.zeros(128)
            for n in range(i + 1):
                if n % 4 == 0:
                    total += x[rd.span(n * 128, 128)]
            for n in range(0, lengths[i], 100):
                total *= x[rd.span(n, 128)]
            out[rd.span(i * 128, 128)] = total

    program = copy_program(triangle.compile(half(256), rd.spec(2, rd.int32), half(256))._traced)
    target = target_for(H100)
    run(target.preparing, program, Schedule(), target)
    typical = Typical(program)
    assert list(typical.trips.values()) == [pytest.approx(8.5), pytest.approx(20)]
    assert list(typical.odds.values()) == [pytest.approx(0.3, abs=0.1)]


def test_a_kernel_that_made_up_numbers_would_leave_idle_is_priced_at_work():
    @rd.kernel
    def picky(a, b, c, key):
        for i in rd.parallel(a.shape[0]):
            total = rd.zeros((64, 64))
            for k in range(rd.where(key == 3, b.shape[0], 0)):
                total += a[i, :, :] @ b[k, :, :]
            c[i, :, :] = total

    assert cost(picky, [half(4, 64, 64)] * 3 + [3]) > 16 * 64**3 / H100.multiply_adds_per_cycle


def test_the_terms_of_a_reduction_never_exist_whole():
    @rd.kernel
    def rows(a, b, out, *, summed):
        s = a[:, :] @ b[:, :]
        top = s.max(axis=1, keepdims=True)
        out[:, :] = rd.exp2(s - top).sum(axis=1, keepdims=True) + s.min(axis=1, keepdims=True) if summed else top

    needs = []
    for summed in False, True:
        program, _ = scheduled(
            rows, [half(128, 64), half(64, 256), half(128, 1)], {"summed": summed}, roles={"math": 2}
        )
        needs.append(register_need(program.body, program.roles[-1]))
    assert needs[1] < needs[0] + 80  # a whole tile takes 128


@pytest.mark.parametrize("name", ["h100", "virgo", "hexagon"])
def test_every_target_prices_a_product_by_its_matrix_unit(name):
    machine = rd.machine(name)
    arrays = [rd.spec((64, 64), rd.float16)] * 3
    program, _ = scheduled(product, arrays, {"BM": 64, "BN": 64, "BK": 32}, machine)
    target = target_for(machine)
    assert target.cycles(program.find("dot", "issue")[0]) == 64 * 64 * 32 / machine.multiply_adds_per_cycle
