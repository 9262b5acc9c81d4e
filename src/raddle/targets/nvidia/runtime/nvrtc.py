"""CUDA text to a cubin, through a cache on disk. It needs no GPU."""

import functools
import hashlib
import json
import re
import signal
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from raddle.errors import CompileError, PerformanceWarning
from raddle.files import cache_directory, write_whole
from raddle.locks import delaying_forks
from raddle.machines.capabilities import HOPPER
from raddle.targets.nvidia.runtime import nvrtc_call, toolkit

_OPTIONS = [
    "-std=c++17",
    "-default-device",
    "-diag-suppress=177,549,550",  # unused variables, and accumulators that a product overwrites
    "--ptxas-options=-v",
]
_OPTIMISING_LESS = "--ptxas-options=-O1"
LESS_OPTIMISED = f"// Built with {_OPTIMISING_LESS}\n"  # a text that starts so gets that option
_FIRST_WITH_A_CACHE = (12, 9)  # it is turned off, since a hit comes without ptxas's log
_FIRST_THAT_DOES_NOT_CRASH = (13, 0)  # an earlier one runs in a process of its own
_MAGIC = b"raddle cubin 1\n"
_REGISTER_BYTES = 4
_DIGEST_BYTES = 32  # of a SHA-256
_VERSION_PROGRAM = """
#define QUOTED(x) #x
#define DOTTED(major, minor, patch) QUOTED(major) "." QUOTED(minor) "." QUOTED(patch)
__device__ char text[] = "version=" DOTTED(__CUDACC_VER_MAJOR__, __CUDACC_VER_MINOR__, __CUDACC_VER_BUILD__);
"""
_capability = ContextVar("capability", default=HOPPER)  # see `building_for`


class GaveUp(CompileError):
    """ptxas ran out of registers, or crashed. It may still build another text for the same kernel."""


@dataclass(frozen=True)
class Binary:
    """A cubin, and what ptxas said as it built it."""

    cubin: bytes
    log: str

    @property
    def spilled_bytes(self) -> int:
        """The bytes of each thread that did not fit its registers."""
        return sum(map(int, re.findall(r"(\d+) bytes stack frame", self.log)))

    @property
    def spill_moves(self) -> int:
        """The instructions that store a register to memory, or load it back."""
        return sum(map(int, re.findall(r"(\d+) bytes spill (?:stores|loads)", self.log))) // _REGISTER_BYTES

    @property
    def is_serialised(self) -> bool:
        """Whether ptxas has made each wgmma wait for its own result."""
        return any("serialized" in complaint for complaint in self.complaints)

    @property
    def registers(self) -> int:
        """The registers of each thread at launch."""
        return max(map(int, re.findall(r"Used (\d+) registers", self.log)))

    @property
    def complaints(self) -> list[str]:
        """Where ptxas says, as mere information, that it serialised products or ignored a register count."""
        return list(dict.fromkeys(re.findall(r"\(C75\d\d\).*?(?= in (?:the )?function|$)", self.log, re.MULTILINE)))


@contextmanager
def building_for(capability: int) -> Iterator[None]:
    """Has this thread build for a compute capability, times ten, for the length of a `with`. Otherwise it is Hopper's.

    So those who try many texts for one kernel need not know where it will run.
    """
    if reason := toolkit.why_not_built(capability):
        raise CompileError(reason)
    token = _capability.set(capability)
    try:
        yield
    finally:
        _capability.reset(token)


def _options(source: str) -> list[str]:
    """NVRTC's options. Hopper's architecture is the one with the instructions that no other GPU has."""
    capability = _capability.get()
    architecture = "sm_90a" if capability == HOPPER else f"sm_{capability}"
    own = [_OPTIMISING_LESS] if source.startswith(LESS_OPTIMISED) else []
    return [f"-arch={architecture}", *_OPTIONS, *own]


def build(source: str) -> Binary:
    """The binary of this CUDA, from the cache or else from NVRTC."""
    key = hashlib.sha256(json.dumps([source, _options(source), version()]).encode()).hexdigest()
    path = cache_directory() / f"{key}.bin"
    if (binary := _read(path)) is None:
        binary = _compile(source)
        _write(path, binary)
    return binary


def _read(path: Path) -> Binary | None:
    """The binary in this entry of the cache, or None if it is missing or damaged.

    An entry is the magic line, the SHA-256 of the rest, the log, a zero byte and the cubin.
    """
    try:
        data = path.read_bytes().removeprefix(_MAGIC)
    except OSError:
        return None
    digest, payload = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    if hashlib.sha256(payload).digest() != digest:
        return None
    log, _, cubin = payload.partition(b"\0")
    return Binary(cubin, log.decode())


def _write(path: Path, binary: Binary) -> None:
    """Keeps a binary in the cache, or warns that it cannot."""
    payload = binary.log.encode() + b"\0" + binary.cubin
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, _MAGIC + hashlib.sha256(payload).digest() + payload)
    except OSError as error:
        reason = f"compiled kernels cannot be kept in {path.parent} ({error.strerror}); set RADDLE_CACHE"
        warnings.warn(reason, PerformanceWarning, stacklevel=1)


@functools.cache
def version() -> str:
    """The version of the NVRTC that is loaded, such as 13.0.88.

    nvrtcVersion leaves out the last number, so it is read from a small program that NVRTC builds.
    """
    _, _, rest = _compile(_VERSION_PROGRAM).cubin.partition(b"version=")
    text, _, _ = rest.partition(b"\0")
    return text.decode()


def _compile(source: str) -> Binary:
    """Has NVRTC build this CUDA."""
    nvrtc = toolkit.nvrtc()
    name = f"NVRTC {toolkit.dotted(nvrtc.version)}"
    options = [*_options(source), "--no-cache"] if nvrtc.version >= _FIRST_WITH_A_CACHE else _options(source)
    if nvrtc.version >= _FIRST_THAT_DOES_NOT_CRASH:
        with delaying_forks():
            written, cubin = nvrtc_call.run(nvrtc.library, source.encode(), options)
    else:
        written, cubin = _run_in_child(nvrtc.path, name, source, options)
    log = written.decode(errors="replace")
    if not cubin and "Register allocation failed" in log:
        raise GaveUp("ptxas cannot fit this kernel into the registers")
    if not cubin:
        raise CompileError(f"{name} refused the code that Raddle generated, which is a fault in Raddle:\n{log}")
    return Binary(cubin, log)


def _run_in_child(library: str, name: str, source: str, options: list[str]) -> tuple[bytes, bytes]:
    """As `nvrtc_call.run`, in a process of its own, so that a crash does not take this one with it."""
    command = [sys.executable, "-I", "-S", nvrtc_call.__file__, library, *options]
    child = subprocess.run(command, input=source.encode(), capture_output=True)
    if child.returncode == -signal.SIGSEGV:
        raise GaveUp(f"{name} crashes on this kernel, though NVRTC 13 may build it")
    if child.returncode:
        raise CompileError(f"{name} ended with status {child.returncode}:\n{child.stderr.decode(errors='replace')}")
    log, _, cubin = child.stdout.partition(b"\0")
    return log, cubin
