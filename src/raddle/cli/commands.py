"""The subcommands of `raddle`. The docstring of each is its text in `--help`."""

import enum
import importlib.metadata
import importlib.util
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console

from raddle.api.hardware import machine_for
from raddle.cli.demo import demo as run_demo
from raddle.cli.subject import subject
from raddle.errors import CompileError, DeviceError, PerformanceWarning
from raddle.files import write_whole
from raddle.machines.cards import machine_of
from raddle.targets.nvidia.runtime import nvrtc, toolkit
from raddle.targets.nvidia.runtime.device import checked_card, device, gpu_count
from raddle.tuning.search import Search, described
from raddle.view.tables import explanation, stall_table, tuning_table

BENCH_VERSION = 1  # of the JSON that `raddle bench` writes

app = typer.Typer(
    help="A compiler for tile kernels.", no_args_is_help=True, add_completion=False, rich_markup_mode=None
)


Name = Annotated[str, typer.Argument(metavar="TARGET", help="An op, such as attention, or file.py:kernel.")]
Words = Annotated[
    list[str] | None,
    typer.Argument(
        help="Arrays such as 'bf16[128,64]', scalars, NAME=value and schedule.choice=value.", show_default=False
    ),
]
_NEGATIVE_NUMBERS = {"ignore_unknown_options": True}  # or a word such as -1 would be taken for an option


class Suite(enum.StrEnum):
    """The names in `suites.SUITES`. They are repeated here, since that package needs torch."""

    matmul = "matmul"
    products = "products"
    attention = "attention"
    thin = "thin"
    variants = "variants"
    serving = "serving"
    delta = "delta"
    kda = "kda"
    decode = "decode"
    backward = "backward"
    dropout = "dropout"
    delta_backward = "delta_backward"
    flash4 = "flash4"
    flash4_backward = "flash4_backward"
    middling = "middling"
    prefill = "prefill"
    caches = "caches"
    encoders = "encoders"
    latent = "latent"
    packed_delta = "packed_delta"
    layers = "layers"
    generate = "generate"
    new_sizes = "new_sizes"


def _console() -> Console:
    """Returns a console that prints text as it is, brackets and all."""
    return Console(markup=False, highlight=False)


def _fail(reason: str) -> NoReturn:
    """Ends the command with this message, and an exit status of 1."""
    typer.echo(f"raddle: {reason}", err=True)
    raise typer.Exit(1)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Turns each error that a user can cause into a message without a traceback, and hides warnings of speed."""
    try:
        with warnings.catch_warnings(action="ignore", category=PerformanceWarning):  # the report lists them
            yield
    except (CompileError, DeviceError, OSError, SyntaxError, TypeError, ValueError) as error:
        _fail(str(error))


@app.command()
def version() -> None:
    """Print Raddle's version, and then the driver, the NVRTC and the GPUs that it finds."""
    typer.echo(importlib.metadata.version("raddle"))
    supported = toolkit.driver_version()
    typer.echo(f"Driver: for CUDA {toolkit.dotted(supported)}" if supported else "Driver: none")
    with _or_why_not("NVRTC"):
        typer.echo(f"NVRTC: {nvrtc.version()} ({toolkit.nvrtc().path})")
    for package in "cuda-bindings", "torch":
        with suppress(importlib.metadata.PackageNotFoundError):
            typer.echo(f"{package}: {importlib.metadata.version(package)}")
    with _or_why_not("GPUs"):
        for index in range(gpu_count()):
            with _or_why_not(f"GPU {index}"):
                card = checked_card(index)
                typer.echo(f"GPU {index}: {card.name}, which can run kernels; its machine is {machine_of(card).name}")
    if named := os.environ.get("RADDLE_MACHINE"):
        typer.echo(f"RADDLE_MACHINE: {named}")


@contextmanager
def _or_why_not(label: str) -> Iterator[None]:
    """If what a block asks about cannot be used, prints a line with this label that says why, and goes on."""
    try:
        yield
    except (CompileError, DeviceError) as error:
        typer.echo(f"{label}: {error}")


@app.command()
def demo() -> None:
    """Compile attention, show what the compiler chose, run it and check the result."""
    with _plain_errors():
        is_right = run_demo(_console())
    if not is_right:
        raise typer.Exit(1)


@app.command(context_settings=_NEGATIVE_NUMBERS)
def explain(
    name: Name,
    words: Words = None,
    ir: Annotated[str | None, typer.Option(metavar="PASS", help="Print only the IR after this pass.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Also measure it on the GPU.")] = False,
    timeline: Annotated[Path | None, typer.Option(dir_okay=False, help="Write a page, or a .json trace.")] = None,
) -> None:
    """Show what the compiler makes of a kernel, and what limits its speed."""
    console = _console()
    with _plain_errors():
        gpu = 0 if profile else None
        kernel, arguments, constants, space = subject(name, words or [], gpu)
        constants.update({key: tuple(values) for key, values in space.items()})  # here, NAME=1,2 is one tuple
        constants["machine"] = machine_for(constants.get("machine"), gpu)
        plan = kernel.compile(*arguments, **constants)
        if ir:
            typer.echo(plan.ir(ir))
            return
        console.print(*explanation(plan.report()))
        measured = plan.profile() if profile else None
        if measured:
            title = (
                f"Measured: {measured.seconds * 1e6:,.1f} µs; with stamps, which add {measured.overhead:.1%}, it waits"
            )
            console.print("", stall_table(title, measured.stalls()))
        if timeline:
            plan.timeline(timeline, measured)


@app.command(context_settings=_NEGATIVE_NUMBERS)
def export(
    name: Name,
    words: Words = None,
    *,
    to: Annotated[Path, typer.Option(file_okay=False, metavar="FOLDER", help="It may be new.", show_default=False)],
) -> None:
    """Write a kernel's C, header and port as a folder that builds with no Python. Name a chip, as in machine=virgo.

    For an op, that is its main kernel.
    """
    with _plain_errors():
        kernel, arguments, constants, space = subject(name, words or [])
        constants.update({key: tuple(values) for key, values in space.items()})
        if "machine" not in constants:
            raise ValueError("export needs a machine that compiles to C, such as machine=virgo or machine=hexagon-v75")
        plan = kernel.compile(*arguments, **constants)
        plan.export(to)
    typer.echo(f"Wrote {plan.report()['kernel']} to {to}, where `make` builds it.")


@app.command(context_settings=_NEGATIVE_NUMBERS)
def tune(
    name: Name,
    words: Words = None,
    keep: Annotated[int, typer.Option(min=0, help="How many of the model's best constants to run.")] = 8,
    results: Annotated[Path | None, typer.Option(dir_okay=False, help="The file of results to add to.")] = None,
) -> None:
    """Search constants (NAME=value,value,...) and schedules for the fastest."""
    console = _console()
    with _plain_errors():
        kernel, arguments, constants, space = subject(name, words or [], gpu=0)
        search = Search(kernel, arguments, constants, results)
        best = search.run(space or None, keep)
    console.print(tuning_table(search.outcomes.values()))
    label = "Best" if search.gpu else "Best by the model, for want of a GPU that can run it"
    console.print(f"{label}: {described(best.options)}", soft_wrap=True)
    if search.results.saved:
        console.print(f"Results are in {search.results.path}", soft_wrap=True)


@app.command()
def bench(
    suites: Annotated[list[Suite] | None, typer.Argument(help="What to time; everything by default.")] = None,
    output: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Write the results here too.")] = None,
) -> None:
    """Time the ops on the GPU, beside cuBLAS and cuDNN, and other peers that are installed."""
    _check_can_bench(output)
    from raddle.cli import measuring  # here, since it needs torch

    console = _console()
    environment = measuring.environment()
    with _plain_errors():
        hardware = f"{environment['gpu']} as {machine_for(None, gpu=0).name}"
    console.print(f"{hardware}, torch {environment['torch']}, cuDNN {environment['cudnn']}\n")
    measured = {}
    for suite in suites or Suite:
        with console.status(f"Timing {suite}"):
            measured[suite.value] = measuring.measure(suite)
        console.print(measuring.as_table(suite, measured[suite]))
    if output:
        _save_or_print(output, {"version": BENCH_VERSION, **environment, "suites": measured})
    if wrong := measuring.disagreements(measured):
        _fail(f"results differ from the peer's by more than {measuring.TOLERANCE:.0%} in {'; '.join(wrong)}")


def _check_can_bench(output: Path | None) -> None:
    """Ends the command before any work is done, if it lacks a folder for its output, a GPU or torch."""
    if output and not output.parent.is_dir():
        _fail(f"there is no folder {output.parent} to write {output.name} in")
    try:
        device(0)
    except DeviceError as error:
        _fail(f"bench needs a GPU that can run kernels: {error}")
    if not importlib.util.find_spec("torch") or not importlib.import_module("torch").cuda.is_available():
        _fail("bench needs a CUDA build of torch, which brings the peers")


def _save_or_print(output: Path, results: dict[str, Any]) -> None:
    """Writes the results as JSON. If that fails, it prints them so that they are not lost, and ends the command."""
    text = json.dumps(results, indent=2)
    try:
        write_whole(output, f"{text}\n".encode())
    except OSError as error:
        typer.echo(text)
        _fail(f"the results are printed above, since they cannot be saved: {error}")
