"""Exports the gated delta rule for one model, with ggml's layouts, as a folder that builds with no Python.

    python examples/llama_cpp/export.py FOLDER --size 128 --key-heads 16 --value-heads 32 --machine hexagon-v75

README.md says what the folder holds.
"""

import argparse
import shutil
from pathlib import Path

import raddle as rd

HERE = Path(__file__).parent
FILES = "gated_delta_net.h", "gated_delta_net.c", "thread_host.c", "Makefile"


def plan(tokens, size, key_heads, value_heads, kda, machine, **options):
    """The plan for so many tokens. Its C serves any number of tokens and of sequences."""
    sequences = 2
    q, v = (rd.spec((sequences, tokens, heads, size), rd.float32) for heads in (key_heads, value_heads))
    beta = rd.spec(v.shape[:3], rd.float32)
    state = rd.spec((sequences, value_heads, size, size), rd.float32)
    arrays = q, q, v, v if kda else beta, beta, state
    return rd.ops.gated_delta_rule.plan(*arrays, heads="tiled", state_v_first=True, machine=machine, **options)


def export(folder, size=128, key_heads=16, value_heads=32, kda=False, machine="hexagon-v75"):
    """Writes the kernels, the entry function around them, and the model's sizes."""
    model = size, key_heads, value_heads, kda, machine
    plan(4, *model, snapshots=2).export(folder / "recurrent")
    if not kda:
        plan(4096, *model).export(folder / "chunked")

    for name in FILES:
        shutil.copy(HERE / name, folder)
    sizes = {"HEAD_SIZE": size, "KEY_HEADS": key_heads, "VALUE_HEADS": value_heads, "IS_KDA": int(kda)}
    macros = [f"#define {name} {number}\n" for name, number in sizes.items()]
    (folder / "model.h").write_text("".join([*macros, f"#define SCALE {size**-0.5!r}f\n"]), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", type=int, default=128, help="of a head")
    parser.add_argument("--key-heads", type=int, default=16)
    parser.add_argument("--value-heads", type=int, default=32)
    parser.add_argument("--kda", action="store_true", help="each key channel has a gate of its own")
    parser.add_argument("--machine", default="hexagon-v75")
    export(**vars(parser.parse_args()))
