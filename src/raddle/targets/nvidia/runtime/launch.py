"""A kernel bound to the shapes and strides of its arguments, so that a call only fills in addresses and scalars."""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver

from raddle.api.arguments import View
from raddle.errors import DeviceError
from raddle.ir.core import Program
from raddle.ir.types import DType, boolean, float32, int32, int64, round_up
from raddle.locks import new_lock
from raddle.machines.hopper import WARP_LANES
from raddle.targets.nvidia.emit.parameters import Parameter, Source
from raddle.targets.nvidia.runtime import tensor_maps, toolkit
from raddle.targets.nvidia.runtime.device import Device, checked
from raddle.varying import Size, now

_SCALARS: dict[DType, Any] = {
    float32: ctypes.c_float,
    int32: ctypes.c_int32,
    int64: ctypes.c_int64,
    boolean: ctypes.c_bool,
}
_INTEGER_WORDS = (ctypes.c_int32, ctypes.c_int64)
_PARAMETER_BYTES = tensor_maps.MAP_BYTES  # each parameter gets room for the largest kind
_FIRST_TO_CHAIN = (12, 3)  # an earlier driver cannot capture such launches in a graph


class Configuration(ctypes.Structure):
    """The driver's `CUlaunchConfig`, for a grid and blocks of one axis."""

    _fields_ = (
        ("blocks", ctypes.c_uint),
        ("other_grid_axes", ctypes.c_uint * 2),
        ("threads", ctypes.c_uint),
        ("other_block_axes", ctypes.c_uint * 2),
        ("scratchpad_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class Launcher:
    """Launches one binary on arguments like those that are `described`.

    It keeps the kernel's parameters in memory of its own, and writes most of them once. `count_blocks` gives the size
    of the grid for a call's arguments.
    """

    def __init__(
        self,
        program: Program,
        source: Source,
        cubin: bytes,
        device: Device,
        described: Sequence[Any],
        count_blocks: Callable[[Sequence[Any]], int],
    ) -> None:
        self.program = program
        self.source = source
        self.device = device
        self.count_blocks = count_blocks
        self.blocks = 0
        self.threads = WARP_LANES * program.warps
        self.configuration = Configuration(0, (1, 1), self.threads, (1, 1), program.scratchpad_bytes)
        self.stream = _stream_finder(next(view for view in described if isinstance(view, View)))
        self.lock = new_lock()  # the driver reads the parameters while other threads may run

        # The driver takes a table of the parameters' addresses.
        self.memory = ctypes.create_string_buffer(_PARAMETER_BYTES * (len(source.parameters) + 1))
        start = round_up(ctypes.addressof(self.memory), _PARAMETER_BYTES)
        addresses = [start + _PARAMETER_BYTES * i for i in range(len(source.parameters))]
        self.table = (ctypes.c_void_p * len(addresses))(*addresses)
        function = ctypes.c_void_p(int(device.function(cubin, source.entry, program.scratchpad_bytes)))
        self._start = functools.partial(_starter(), ctypes.byref(self.configuration), function, self.table, None)

        # The words in that memory which change from launch to launch.
        self.pointers: list[tuple[int, ctypes.c_int64]] = []  # an argument's position, and the word for its address
        self.scalars: list[tuple[int, Any]] = []  # an argument's position, and the word for its value
        self.probes: dict[str, ctypes.c_int64] = {}  # for the addresses of buffers that the host reads afterwards
        self.counter: ctypes.c_int64 | None = None  # for the address of the counter from which blocks draw work items
        self.stuck: ctypes.Array[ctypes.c_uint8] | None = None  # the watchdog's flags, one for each wait
        self.leads: ctypes.c_bool | None = None  # see `chain`; only some GPUs' code has it
        # Those that hold sizes which vary, each with its size, and the maps that must then be encoded again.
        self.varying: list[tuple[Any, Size]] = []
        self.varying_maps: list[tensor_maps.TensorMap] = []
        with device.current():
            for parameter, address in zip(source.parameters, addresses):
                self._bind(parameter, address, described[parameter.argument])

    def _bind(self, parameter: Parameter, address: int, argument: Any) -> None:
        """Writes the parameter at this address, or notes that each launch must."""
        word = ctypes.c_int64.from_address(address)
        if parameter.box and parameter.kind == "units":
            self._write(word, tensor_maps.folding(parameter.box, argument).strides[parameter.axis])
        elif parameter.box:
            self._encode(tensor_maps.TensorMap(address, parameter.box, argument, self.device))
            if 0 not in argument.shape:  # the map of an empty array keeps its stand-in
                self.pointers.append((parameter.argument, word))
        elif parameter.kind == "pointer":
            self.pointers.append((parameter.argument, word))
        elif parameter.kind == "scalar":
            self.scalars.append((parameter.argument, _SCALARS[argument].from_address(address)))
        elif parameter.kind == "counter":
            self.counter = word
        elif parameter.kind == "leads":
            self.leads = ctypes.c_bool.from_address(address)
        elif parameter.kind in ("log", "stamps"):
            self.probes[parameter.kind] = word
        elif parameter.kind == "stuck":
            word.value = _host_flags(self.device, self.source)
            self.stuck = (ctypes.c_uint8 * len(self.source.watched)).from_address(word.value)
        elif parameter.kind == "size":
            self._write(word, argument.shape[parameter.axis])
        else:  # an axis of one element may have any stride, but cp.async wants even the rows beyond it aligned
            self._write(word, argument.steps().get(parameter.axis, 0))

    def _write(self, word: Any, number: int | Size) -> None:
        """Writes a number into a word, and notes the two if the number varies."""
        word.value = now(number)
        if isinstance(number, Size):
            self.varying.append((word, number))

    def _encode(self, tensor_map: tensor_maps.TensorMap) -> None:
        """Writes a tensor map, and notes it if any of its numbers vary."""
        for word, number in tensor_map.numbers:
            word.value = now(number)
        tensor_map.encode()
        if any(isinstance(number, Size) for _, number in tensor_map.numbers):
            self.varying_maps.append(tensor_map)

    def __call__(self, pointers: Sequence[int], arguments: Sequence[Any]) -> None:
        """Launches on the arrays at these addresses and the scalars among these arguments, from any context."""
        with self.device.current():
            self.call(pointers, arguments)

    def call(self, pointers: Sequence[int], arguments: Sequence[Any]) -> None:
        """The same, when the device's context is current already."""
        with self.lock:
            self.set_scalars(arguments)
            return self.launch(pointers)

    def set_scalars(self, arguments: Sequence[Any]) -> None:
        """Takes the scalars among these arguments, and the size of the grid that they give, for later launches."""
        for index, word in self.scalars:
            word.value = number = arguments[index]
            if type(word) in _INTEGER_WORDS and word.value != number:
                scalar = self.program.scalars[index]
                raise ValueError(f"{scalar.name} = {number} does not fit in {scalar.dtype}")
        self.blocks = self.count_blocks(arguments)

    def set_varying_scalars(self, arguments: Sequence[Any]) -> None:
        """The same for arguments whose types have been checked, and whose integers may be sizes that vary."""
        for index, word in self.scalars:
            self._write(word, arguments[index])
        self.blocks = self.count_blocks(arguments)

    def take_pointers_from(self, places: Sequence[int]) -> None:
        """Has later launches find argument i's address at `pointers[places[i]]`."""
        self.pointers = [(places[index], word) for index, word in self.pointers]

    def chain(self, leads: bool) -> None:
        """Has later launches overlap their neighbours in the stream, where the GPU can. That changes no result.

        Each sets itself up as soon as the launch before it allows that, which is at its end unless that one `leads`.
        Only one whose successor is Raddle's may lead, since other libraries' kernels may read before they wait.
        """
        if self.leads is not None and (toolkit.driver_version() or _FIRST_TO_CHAIN) >= _FIRST_TO_CHAIN:
            self.leads.value = leads
            self._attribute = _starting_early()  # the configuration has only its address
            self.configuration.attributes, self.configuration.attribute_count = self._attribute.getPtr(), 1

    def launch(self, pointers: Sequence[int]) -> None:
        """Launches with the scalars that were last set, in the current context. Every microsecond here counts."""
        if not self.blocks:
            return
        stream = self.stream()
        with self.lock:
            for index, word in self.pointers:
                word.value = pointers[index]
            if self.counter is not None:
                self.counter.value = self.device.counter(stream)
            self.configuration.blocks, self.configuration.stream = self.blocks, stream
            status = self._start()
        if status:
            checked((driver.CUresult(status),))
        if self.stuck is not None:
            self._watch(stream, self.stuck)

    def _watch(self, stream: int, flags: "ctypes.Array[ctypes.c_uint8]") -> None:
        """Waits for a kernel that has the watchdog on. If it hung, says which roles were waiting where."""
        if checked(driver.cuStreamIsCapturing(stream)):
            return
        outcome = driver.cuStreamSynchronize(stream)
        stuck = [role.waiting(op) for (role, op), flag in zip(self.source.watched, flags) if flag]
        if stuck and outcome[0]:
            head = f"{self.program.name} hung, and the watchdog ended it; this process can no longer use the GPU"
            raise DeviceError("\n  ".join([head, *dict.fromkeys(stuck)]))
        checked(outcome)
        if stuck:  # the waits ended between their flags and the trap, so a later fault is not theirs
            ctypes.memset(flags, 0, len(flags))


@functools.cache
def _starter() -> Callable[..., int]:
    """The driver's own function for a launch. Through cuda-bindings, a call takes longer."""
    return ctypes.CDLL(toolkit.DRIVER_LIBRARY).cuLaunchKernelEx


def _starting_early() -> Any:
    """The attribute of a launch that may start before the last has ended."""
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


def _stream_finder(view: View) -> Callable[[], int]:
    """A function that gives the current stream of this array's library, or the default one if it has no library."""
    if view.library == "torch":
        return functools.partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, view.gpu)
    if view.library == "cupy":
        return lambda: sys.modules["cupy"].cuda.get_current_stream(view.gpu).ptr
    return lambda: 0


def _host_flags(device: Device, source: Source) -> int:
    """The address of the watchdog's flags for this source, in memory that the host can read after a kernel's trap."""
    with device.lock:
        if source.text not in device.flags:
            size = len(source.watched)
            address = checked(driver.cuMemHostAlloc(size, driver.CU_MEMHOSTALLOC_DEVICEMAP))
            ctypes.memset(address, 0, size)
            device.flags[source.text] = address
        return device.flags[source.text]
