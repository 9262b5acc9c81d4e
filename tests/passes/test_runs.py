"""What is claimed of the runs in a tile of indices holds for its elements."""

import random

import numpy as np
from shipped import CALLS

from raddle.analysis.integers import Factors, factor
from raddle.analysis.runs import Pattern, pattern_of
from raddle.errors import Position
from raddle.ir.build import Builder
from raddle.ir.core import Value, literal
from raddle.ir.ops import evaluate
from raddle.ir.types import int32

NUMBERS = [-(2**31), -65, -64, -8, -1, 0, 1, 2, 3, 4, 5, 7, 8, 12, 16, 31, 48, 63, 64, 96, 2**16, 2**31 - 1]
KINDS = ["add", "add", "sub", "mul", "floordiv", "mod", "and", "xor", "shl", "shr", "neg", "where", "minimum"]


def random_index(chance, build, scalar, depth):
    if depth == 0:
        return build.value("arange", [], int32, (96,))
    kind, tile = chance.choice(KINDS), random_index(chance, build, scalar, depth - 1)
    others = [literal(chance.choice(NUMBERS))] * 3 + [build("mul", scalar, chance.choice(NUMBERS))]
    other = chance.choice([*others, random_index(chance, build, scalar, chance.randrange(depth))])
    if kind == "neg":
        return build(kind, tile)
    operands = (tile, other) if chance.random() < 0.8 else (other, tile)
    if kind == "where":
        shifted = build("add", tile, chance.choice(NUMBERS))
        return build(kind, build(chance.choice(["lt", "le"]), *operands), tile, shifted)
    return build(kind, *operands)


def test_random_indices_follow_their_patterns():
    chance, claims = random.Random(0), 0
    for _ in range(600):
        build, scalar = Builder([], Position("index", 1)), Value(int32)
        index = random_index(chance, build, scalar, chance.randint(1, 3))
        values = {scalar: np.int32(chance.choice(NUMBERS))}
        with np.errstate(all="ignore"):
            for op in build.ops:
                values[op.result] = evaluate(op, [values.get(arg, arg.literal) for arg in op.args])
        for width in 2, 8:
            if pattern := pattern_of(index, -1, width):
                claims += 1
                runs = values[index].astype(np.int64).reshape(-1, width)
                bases = (runs - np.array([offset % 2**32 for offset in pattern.offsets])) % 2**32
                assert (bases == bases[:, :1]).all() and not (bases % pattern.factor).any()
    assert claims > 300


def test_a_block_is_the_least_aligned_stretch_that_holds_a_run():
    assert Pattern.of(8, [5, 4]).block == 2
    assert Pattern.of(8, [3, 4]).block == 8
    assert Pattern.of(4, [3, 4]).block is None


def test_factors_that_share_their_work_are_those_found_one_by_one():
    op, arguments, options = CALLS["uneven"](150, 1)
    for kernel, given, constants in op._recipe(arguments, options).recipe.launches[1:3]:
        program = kernel.compile(*given, **constants)._traced
        scalars = [x for each in program.body.walk() for x in each.results if x.dtype == int32 and not x.shape]
        random.Random(0).shuffle(scalars)
        alone = [factor(x) for x in scalars]
        assert list(map(Factors().of, scalars)) == alone and max(alone) > 1
