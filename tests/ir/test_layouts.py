"""A layout gives each element to the right thread and register, and the generated CUDA agrees with it."""

import itertools
import math
import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import raddle as rd
from raddle.ir.layouts import BY_COLUMNS, BY_ROWS, AxisLayout, Digit, Registers, Scratch
from raddle.targets.nvidia import emit
from raddle.targets.nvidia.emit.layouts import as_spread, axis_members, shuffle_masks
from raddle.targets.nvidia.passes.place.registers import deal_out
from raddle.targets.nvidia.wgmma import WGMMA, is_accumulator

LANES = 32


def coordinate(axis, register, lane, warp):
    """What the digits mean, as the docstring of `ir/layouts.py` has it."""
    numbers = {"register": register, "lane": lane, "warp": warp}
    found = register // axis.registers_per_period
    for size, level, stride in reversed(axis.digits):
        found = found * size + numbers[level] // stride % size
    return found


def held(layout, shape, lane, warp=0):
    """The coordinates of a thread's elements, by their index in its array. Padding is left out."""
    elements = {}
    for index in np.ndindex(layout.counts(shape)):
        stored = [coordinate(axis, register, lane, warp) for axis, register in zip(layout.axes, index)]
        at = tuple(x if extent > 1 else 0 for x, extent in zip(layout.in_tile_order(shape, stored), shape))
        if all(x < extent for x, extent in zip(at, shape)):
            elements[index] = at
    return elements


def holders(layout, shape, warps):
    """How many registers hold each element, in all the threads together."""
    threads = itertools.product(range(LANES), range(warps))
    return Counter(at for lane, warp in threads for at in held(layout, shape, lane, warp).values())


def random_layout(rng, rank, warp_factors):
    """Scatters the digits of the lanes and the warps over the axes, among some of registers, in any order."""
    digits = [[] for _ in range(rank)]
    for level, sizes in ("lane", rng.choice([(32,), (4, 8), (2, 4, 4)])), ("warp", warp_factors):
        for number, size in enumerate(sizes):
            rng.choice(digits).append(Digit(size, level, math.prod(sizes[:number])))
    for own in digits:
        first = rng.choice([1, 2, 3])
        own.append(Digit(first, "register"))
        if rank < 3 and rng.random() < 0.5:
            own.append(Digit(2, "register", first))
        rng.shuffle(own)
    return Registers(tuple(AxisLayout.of(*own) for own in digits), order=tuple(rng.sample(range(rank), rank)))


def random_case(seed):
    """A layout of 1 to 4 axes, a shape that it may have to pad, and the warps."""
    rng = random.Random(seed)
    rank, warp_factors = seed % 4 + 1, rng.choice([(1,), (4,), (3, 2), (4, 3)])
    extents = {1: [96, 112, 192, 1000], 2: [7, 24, 40], 3: [3, 6, 10], 4: [2, 3, 5]}[rank]
    return random_layout(rng, rank, warp_factors), tuple(rng.choices(extents, k=rank)), math.prod(warp_factors)


SEEDS = range(24)


@pytest.mark.parametrize("seed", SEEDS)
def test_each_element_is_in_exactly_one_register(seed):
    layout, shape, warps = random_case(seed)
    assert holders(layout, shape, warps) == dict.fromkeys(np.ndindex(shape), 1)


@pytest.mark.parametrize("seed", SEEDS)
def test_permuting_the_axes_moves_no_element(seed):
    layout, shape, warps = random_case(seed)
    axes = random.Random(seed).sample(range(len(shape)), len(shape))
    tile = np.arange(math.prod(shape)).reshape(shape)
    for view, permuted in (tile.transpose(axes), layout.permuted(axes)), (tile.T, layout.transposed()):
        for lane in 0, 5, 31:
            before, after = held(layout, shape, lane, warps - 1), held(permuted, view.shape, lane, warps - 1)
            assert {index: tile[at] for index, at in before.items()} == {index: view[at] for index, at in after.items()}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_thread_holds_what_it_needs_of_a_tile_that_is_broadcast(seed):
    layout, shape, warps = random_case(seed)
    for lane in 0, 13, 31:
        whole = held(layout, shape, lane, warps - 1).values()
        assert {at[1:] for at in whole} <= set(held(layout, shape[1:], lane, warps - 1).values())
        assert {(*at[:-1], 0) for at in whole} <= set(held(layout, (*shape[:-1], 1), lane, warps - 1).values())


@pytest.mark.parametrize("seed", SEEDS)
def test_runs_and_shuffles_follow_from_the_digits(seed):
    layout, _, _ = random_case(seed)
    for axis in layout.axes:
        start = coordinate(axis, 0, 9, 0)
        assert [coordinate(axis, register, 9, 0) for register in range(axis.run)] == [*range(start, start + axis.run)]
        assert len({coordinate(axis, 1, lane, 1) // axis.lane_span for lane in range(LANES)}) == 1

        reached = {9}
        for mask in shuffle_masks(axis):
            reached |= {lane ^ mask for lane in reached}
        assert len({coordinate(axis, 0, lane, 0) for lane in reached}) == len(reached) == axis.lanes
        for other in layout.axes:
            assert other is axis or len({coordinate(other, 0, lane, 0) for lane in reached}) == 1


def evaluated(members, **names):
    """Works out `at` of a C++ struct that gives coordinates."""
    step, at = (
        text.replace("/", "//").replace("(int)", "") for text in re.findall(r"return (.*?);", members, re.DOTALL)
    )
    return eval(at.replace("step(i)", f"({step})"), names)


PRELUDE = Path(emit.__file__).with_name("prelude.cuh").read_text(encoding="utf-8")
SPREAD = re.search(r"struct Spread \{(.*?)\n\};", PRELUDE, re.DOTALL)[1]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_generated_coordinates_are_the_layouts(seed):
    layout, _, warps = random_case(seed)
    for axis in (*layout.axes, *WGMMA.result_layout(warps).axes, *deal_out(seed + 1, 96, 8, warps)):
        spread = as_spread(axis)
        for i, lane, warp in itertools.product([0, 1, 5, 14], [0, 22], [0, warps - 1]):
            thread, wanted = {"i": i, "lane": lane, "warp": warp}, coordinate(axis, i, lane, warp)
            assert evaluated(axis_members(axis), **thread) == wanted
            if spread:
                arguments = {name.upper(): number for name, number in spread._asdict().items()}
                assert evaluated(SPREAD, **arguments, **thread) == wanted


@pytest.mark.parametrize("shape", [(96, 112), (192, 24), (5, 192), (112, 3)], ids=str)
@pytest.mark.parametrize("warps", [1, 4, 12])
def test_the_layouts_that_kernels_get_cover_tiles_of_any_size(shape, warps):
    for layout in WGMMA.result_layout(warps), Registers(deal_out(*shape, 8, warps)):
        assert holders(layout, shape, warps) == dict.fromkeys(np.ndindex(shape), 1)


def test_wgmmas_accumulator():
    layout = WGMMA.result_layout(12)
    assert layout.counts((192, 112)) == (2, 28)
    for lane, warp in itertools.product(range(LANES), range(12)):
        for (r, c), at in held(layout, (192, 16), lane, warp).items():
            assert at == (16 * warp + lane // 4 + 8 * r, 8 * (c // 2) + 2 * (lane % 4) + c % 2)
    assert is_accumulator(layout.transposed())
    assert layout == WGMMA.left_layout(rd.bfloat16, 12)
    assert (str(layout), str(layout.transposed())) == ("accumulator", "accumulator.T")


def test_wgmmas_8_bit_operand_has_four_neighbours_in_a_register():
    layout = WGMMA.left_layout(rd.float8_e4m3, 4)
    assert layout.per_register(rd.float8_e4m3) == 4
    assert not is_accumulator(layout)
    for lane in range(LANES):
        for (r, c), at in held(layout, (64, 32), lane, warp=3).items():
            assert at == (48 + lane // 4 + 8 * r, 16 * (c // 4) + 4 * (lane % 4) + c % 4)


def test_the_fragments_of_mma_sync_are_layouts():
    """For m16n8k16, a lane has these elements, in the order in which the instruction numbers them."""
    groups = AxisLayout.of(Digit(8, "lane", stride=4))
    pairs = AxisLayout.of(Digit(2, "register"), Digit(4, "lane"))
    left, right = Registers((groups, pairs)), Registers((groups, pairs), order=BY_COLUMNS)
    for lane in range(LANES):
        group, first = lane // 4, lane % 4 * 2
        a, b, c = held(left, (16, 16), lane), held(right, (16, 8), lane), held(left, (16, 8), lane)
        for i in range(8):
            assert a[i // 2 % 2, i // 4 * 2 + i % 2] == (group + 8 * (i // 2 % 2), first + i % 2 + 8 * (i // 4))
        for i in range(4):
            assert b[0, i] == (first + i % 2 + 8 * (i // 2), group)
            assert c[i // 2, i % 2] == (group + 8 * (i // 2), first + i % 2)


def test_warp_groups_can_share_the_columns_of_an_accumulator():
    rows = WGMMA.result_layout(4).outermost
    halves = AxisLayout.of(Digit(2, "register"), Digit(4, "lane"), Digit(12, "register", 2), Digit(2, "warp", 4))
    layout = Registers((rows, halves))
    assert holders(layout, (64, 192), 8) == dict.fromkeys(np.ndindex(64, 192), 1)
    assert {column // 96 for _, column in held(layout, (64, 192), 7, warp=5).values()} == {1}
    assert as_spread(halves) is not None


def addresses(layout, shape, lanes):
    """Where each element lies, if each register is a vector of so many lanes, and those are stored in a row."""
    counts = layout.counts(shape)
    return {
        at: np.ravel_multi_index(index, counts) * lanes + lane
        for lane in range(lanes)
        for index, at in held(layout, shape, lane).items()
    }


def test_gemminis_blocks_are_a_layout():
    layout = Registers((AxisLayout.of(Digit(8, "lane", stride=8)), AxisLayout.of(Digit(8, "lane"))))
    wanted = {(i, j): (i // 8 * (24 // 8) + j // 8) * 64 + i % 8 * 8 + j % 8 for i, j in np.ndindex(16, 24)}
    assert addresses(layout, (16, 24), lanes=64) == wanted


def test_hmxs_paired_rows_are_a_layout():
    layout = Registers((AxisLayout.of(Digit(2, "lane")), AxisLayout.of(Digit(32, "lane", stride=2))))
    wanted = {(r, c): r // 2 * 64 + 2 * c + r % 2 for r, c in np.ndindex(32, 32)}
    assert addresses(layout, (32, 32), lanes=64) == wanted


def test_the_scratchpad_stores_any_number_of_axes_in_any_order():
    shape = 3, 48, 5
    layout = Scratch.holding(shape, 2, order=(2, 0, 1), swizzled=False)
    assert (layout.rows, layout.width, layout.row_strides) == (15, 48, (3, 1))
    assert [layout.sliced(shape, axis, 2).origin for axis in range(3)] == [(2, 0), (0, 2), (6, 0)]
    assert layout.transposed().extents(shape[::-1]) == layout.extents(shape) == (5, 3, 48)


@pytest.mark.parametrize(("columns", "width", "panels"), [(192, 64, 3), (96, 32, 3), (112, 16, 7)])
def test_a_swizzled_tile_has_the_widest_panels_that_divide_it(columns, width, panels):
    layout = Scratch.holding((300, columns), 2, order=BY_ROWS, swizzled=True)
    assert (layout.rows, layout.width, layout.panels) == (304, width, panels)
    assert [piece.rows for piece in layout.pieces() if piece.panel == 0] == [range(152), range(152, 304)]
