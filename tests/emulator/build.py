"""Builds the machine, and generated CUDA, as shared libraries for the host. They are cached on disk."""

import ctypes
import functools
import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

from emulator import ptx
from raddle.files import cache_directory

HERE = Path(__file__).parent
BUILT_INS = HERE / "cuda.h"

OPTIONS = ["-std=c++17", "-w", "-Wno-psabi", "-pipe", "-shared", "-fPIC", "-fno-strict-aliasing"]
MACHINE_OPTIONS = ["-O2", "-fno-semantic-interposition", f"-I{HERE}"]
KERNEL_OPTIONS = [
    "-O0",
    "-nostdlib",
    "-Wl,-Bsymbolic",
    # A variable that is never set holds rubbish.
    "-ftrivial-auto-var-init=pattern",
    # Signed overflow, a misaligned pointer and an index outside a tile trap.
    "-fsanitize=alignment,bounds,shift-exponent,signed-integer-overflow",
    "-fsanitize-undefined-trap-on-error",
]


def library(text, options, includes=()):
    """The path of a library built from this C++. It is built anew if the text or one of the `includes` has changed."""
    inputs = [text, options, *(path.read_text() for path in includes)]
    path = cache_directory() / "emulator" / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            built = Path(folder, "built")
            subprocess.run(
                ["c++", *OPTIONS, *options, "-x", "c++", "-", "-o", built], input=text, text=True, check=True
            )
            built.replace(path)  # all at once, since other processes share the cache
    return path


@functools.cache
def machine():
    """Loads the machine, for kernels to link to, and returns its function `launch`."""
    includes = [BUILT_INS, *sorted((HERE / "machine").iterdir())]
    built = library((HERE / "machine.cpp").read_text(), MACHINE_OPTIONS, includes)
    launch = ctypes.CDLL(built, ctypes.RTLD_GLOBAL).launch
    launch.restype = ctypes.c_char_p
    launch.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_uint32] * 4 + [ctypes.c_uint64]
    return launch


def entry(source):
    """The address of a function that runs one thread of this CUDA kernel, on a table of its parameters' addresses."""
    machine()
    built = library(for_the_host(source), KERNEL_OPTIONS)
    return ctypes.cast(ctypes.CDLL(built).enter, ctypes.c_void_p)


def for_the_host(source):
    """A kernel as plain C++, with a function `enter` that calls it. Of its own text, only each `asm` changes."""
    preprocessor = ["c++", "-E", "-P", "-x", "c++", "-include", BUILT_INS, "-"]
    expanded = subprocess.check_output(preprocessor, input=source, text=True)
    text = ptx.translated(expanded.replace("#pragma unroll", "//"))

    kernel, parameters = re.search(r'extern "C".*?void (\w+)\((.*?)\)', text, re.DOTALL).groups()
    count = len(parameters.split(",")) if parameters.strip() else 0
    arguments = ", ".join(f"E::Argument{{table[{i}]}}" for i in range(count))
    caller = f'extern "C" void enter(void** table) {{ {kernel}({arguments}); }}'
    return f"namespace emulator {{}} namespace E = emulator;\n{text}\n{caller}"
