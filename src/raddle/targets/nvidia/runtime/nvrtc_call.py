"""One compilation by an NVRTC library. It imports only Python's own modules, so that it starts quickly as a program.

As a program it takes the library's path and NVRTC's options, reads the source, and writes the log, a zero byte and the
cubin. That is for the versions that may crash, and take their process with them.
"""

import ctypes
import os
import sys


def load(path: str) -> tuple[ctypes.CDLL, tuple[int, int]]:
    """Loads the NVRTC at this path, and gives it with its major and minor version."""
    library = ctypes.CDLL(path)
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    builtins = os.path.join(os.path.dirname(path), f"libnvrtc-builtins.so.{major.value}.{minor.value}")
    if os.path.isabs(builtins) and os.path.isfile(builtins):  # NVRTC opens this by name, and may not look beside itself
        ctypes.CDLL(builtins)
    return library, (major.value, minor.value)


def run(library: ctypes.CDLL, source: bytes, options: list[str]) -> tuple[bytes, bytes]:
    """Compiles the source, and gives the log and the cubin, which is empty if the compilation failed."""
    program = ctypes.c_void_p()

    def output(name: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        getattr(library, f"nvrtcGet{name}")(program, data)
        return data.raw

    texts = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    if status := library.nvrtcCreateProgram(ctypes.byref(program), source, b"kernel.cu", 0, None, None):
        return library.nvrtcGetErrorString(status), b""
    try:
        status = library.nvrtcCompileProgram(program, len(texts), texts)
        log = output("ProgramLog").replace(b"\0", b"")
        if status:
            return log + library.nvrtcGetErrorString(status), b""
        return log, output("CUBIN")
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


if __name__ == "__main__":
    nvrtc, _ = load(sys.argv[1])
    log_and_cubin = run(nvrtc, sys.stdin.buffer.read(), sys.argv[2:])
    sys.stdout.buffer.write(b"\0".join(log_and_cubin))
