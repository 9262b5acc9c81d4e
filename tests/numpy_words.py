"""Checks an expression of tiles against numpy, which evaluates the same text."""

from types import SimpleNamespace

import numpy as np
from support import blank, kernel_from

import raddle as rd


def _scan(function, tiles, axis, reverse=False):
    """Applies the function to one element after another."""
    arrays = np.broadcast_arrays(*(tiles if isinstance(tiles, tuple) else (tiles,)))
    lines = [np.moveaxis(array, axis, 0)[:: -1 if reverse else 1] for array in arrays]
    steps = list(zip(*lines)) if isinstance(tiles, tuple) else list(lines[0])
    for i in range(1, len(steps)):
        steps[i] = function(steps[i - 1], steps[i])
    columns = zip(*steps) if isinstance(tiles, tuple) else [steps]
    results = tuple(np.moveaxis(np.array(column)[:: -1 if reverse else 1], 0, axis) for column in columns)
    return results if isinstance(tiles, tuple) else results[0]


def _sort(x, axis=-1, descending=False):
    ordered = np.sort(x, axis)
    return np.flip(ordered, axis) if descending else ordered


def _topk(x, k):
    positions = np.lexsort((-np.nan_to_num(x.astype(np.float64), posinf=1e300, neginf=-1e300), ~np.isnan(x)))[..., :k]
    return np.take_along_axis(x, positions, -1), positions


NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in ("arange", "concatenate", "maximum", "stack", "where", "zeros")},
    **{name: getattr(rd, name) for name in ("bfloat16", "float16", "float32", "int8", "int32")},
    scan=_scan,
    sort=_sort,
    topk=_topk,
)


def check_words(device, texts, setup="", **arrays):
    """Each text gives exactly what numpy gives. In the texts, each keyword names that array's elements, as one tile.

    `setup` has statements to run first. Returns the plan.
    """
    texts = [texts] if isinstance(texts, str) else texts
    names = {"rd": NUMPY, **arrays}
    exec(setup, names)
    wanted = [np.asarray(eval(text, names)).astype(np.float32) for text in texts]

    parameters = [*(f"array_{name}" for name in arrays), *(f"out{i}" for i in range(len(texts)))]
    lines = [f"{name} = array_{name}[...]" for name in arrays] + setup.splitlines()
    for i, (text, want) in enumerate(zip(texts, wanted)):
        lines += [f"result = {text}", f"assert result.shape == {want.shape}", f"out{i}[...] = result"]
    kernel = kernel_from("\n    ".join([f"def f({', '.join(parameters)}):", *lines]))

    for run in kernel.reference, lambda *arguments: device.run(kernel, *arguments):
        got = [blank(*want.shape) for want in wanted]
        run(*arrays.values(), *got)
        for text, mine, want in zip(texts, got, wanted):
            np.testing.assert_array_equal(mine, want, err_msg=text)
    return kernel.compile(*arrays.values(), *got)
