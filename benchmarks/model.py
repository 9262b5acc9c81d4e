"""The timed model beside the GPU. With `tune`, its first choice of tiles beside the best that a search finds.

`plain_loops/measure.py` prints the modelled and the measured time of the first drafts.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import raddle as rd
from raddle.cli.bench import ATTENTION_SHAPES, CHANNELS, MATMUL_SHAPES, TOKENS, normal
from raddle.cli.subject import subject
from raddle.targets.nvidia.runtime.timer import race
from raddle.tuning.search import Search, described


def product(m, n, k):
    return rd.ops.matmul, [(m, k), (k, n)], {}


def attention(batch, length, heads, dim, causal, key_heads=None):
    keys = (batch, length, key_heads or heads, dim)
    return rd.ops.attention, [(batch, length, heads, dim), keys, keys], {"causal": causal}


FITTED = [product(*shape) for shape in MATMUL_SHAPES] + [
    attention(TOKENS // length, length, CHANNELS // dim, dim, causal)
    for dim, length in ATTENTION_SHAPES
    for causal in (False, True)
]
UNSEEN = [
    product(3000, 5120, 2560),
    product(16384, 2048, 7168),
    attention(3, 2500, 24, 128, True, key_heads=8),
    attention(2, 8192, 12, 64, False),
    attention(5, 2048, 8, 256, True),
]
SEARCHES = [
    ("matmul", ["bf16[4096,4096]"] * 2),
    ("attention", ["bf16[4,4096,32,64]"] * 3),
    ("attention", ["bf16[4,4096,16,128]"] * 3),
    ("attention", [*["bf16[4,4096,8,256]"] * 3, "causal=True"]),
]


def accuracy():
    for kind, cases in ("fitted", FITTED), ("unseen", UNSEEN):
        for op, shapes, options in cases:
            arrays = [normal(*shape) for shape in shapes]
            modelled = op.plan(*arrays, **options).report()["modelled_seconds"] * 1e3
            measured = race({"op": partial(op, *arrays, **options)})["op"]
            print(f"{kind} {shapes[:2]} {options}: {measured:.4f} ms, modelled / measured {modelled / measured:.3f}")


def first_choice(name, words):
    kernel, arguments, constants, _ = subject(name, words)
    with tempfile.TemporaryDirectory() as folder:
        search = Search(kernel, arguments, constants, Path(folder) / "results.json")
        best = search.run(None, keep=6)
    print(name, *words[:1], *words[3:])
    for label, x in ("best", best), ("model's first", search.ranking[0]), ("shipped", search.default):
        time = search.time(x)
        print(f"  {label:14}{time:.4f} ms, {time / search.time(best):.3f} of the best: {described(x.options)}")


if __name__ == "__main__":
    if sys.argv[1:] == ["tune"]:
        for each in SEARCHES:
            first_choice(*each)
    else:
        accuracy()
