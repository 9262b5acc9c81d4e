"""The `raddle` command."""

import enum
import importlib.metadata
import importlib.util
import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console

from raddle.cli.demo import demo as run_demo
from raddle.cli.subject import subject
from raddle.errors import CompileError, DeviceError, PerformanceWarning
from raddle.files import write_whole
from raddle.targets.nvidia.runtime import nvrtc, toolkit
from raddle.targets.nvidia.runtime.device import checked_gpu, device, gpu_count
from raddle.tuning.search import Search, described
from raddle.view.tables import explanation, stall_table, tuning_table

BENCH_VERSION = 1  # of the JSON that `raddle bench` writes

app = typer.Typer(
    help="A compiler for tile kernels.", no_args_is_help=True, add_completion=False, rich_markup_mode=None
)


class Suite(enum.StrEnum):
    matmul = "matmul"
    attention = "attention"
    thin = "thin"
    variants = "variants"
    serving = "serving"
    delta = "delta"
    kda = "kda"
    decode = "decode"
    backward = "backward"
    delta_backward = "delta_backward"


def _console() -> Console:
    return Console(markup=False, highlight=False)


def _fail(reason: str) -> NoReturn:
    typer.echo(f"raddle: {reason}", err=True)
    raise typer.Exit(1)


@app.command()
def version() -> None:
    """Print Raddle's version, and then the driver, the NVRTC and the GPUs that it finds."""
    typer.echo(importlib.metadata.version("raddle"))
    supported = toolkit.driver_version()
    typer.echo(f"Driver: for CUDA {toolkit.dotted(supported)}" if supported else "Driver: none")
    with _line("NVRTC") as say:
        say(f"{nvrtc.version()} ({toolkit.nvrtc().path})")
    for package in "cuda-bindings", "torch":
        with suppress(importlib.metadata.PackageNotFoundError):
            typer.echo(f"{package}: {importlib.metadata.version(package)}")
    with _line("GPUs"):
        for index in range(gpu_count()):
            with _line(f"GPU {index}") as say:
                say(f"{checked_gpu(index)[1]}, which can run kernels")


@contextmanager
def _line(subject: str) -> Iterator[Callable[[str], None]]:
    """Gives a function that prints a line about the subject. If the subject cannot be used, the line says why."""
    try:
        yield lambda words: typer.echo(f"{subject}: {words}")
    except (CompileError, DeviceError) as error:
        typer.echo(f"{subject}: {error}")


@app.command()
def demo() -> None:
    """Compile attention, show what the compiler chose, run it and check the result."""
    if not run_demo(_console()):
        raise typer.Exit(1)


Name = Annotated[str, typer.Argument(metavar="TARGET", help="An op, such as attention, or file.py:kernel.")]
Words = Annotated[
    list[str] | None,
    typer.Argument(
        help="Arrays such as 'bf16[128,64]', scalars, NAME=value and schedule.choice=value.", show_default=False
    ),
]
_NEGATIVE_NUMBERS = {"ignore_unknown_options": True}


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=PerformanceWarning):  # the report lists them
            yield
    except (CompileError, DeviceError, OSError, SyntaxError, TypeError, ValueError) as error:
        _fail(str(error))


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
        kernel, arguments, constants, space = subject(name, words or [])
        constants.update({key: tuple(values) for key, values in space.items()})
        plan = kernel.compile(*arguments, **constants)
        if ir:
            return typer.echo(plan.ir(ir))
        console.print(*explanation(plan.report()))
        if measured := plan.profile() if profile else None:
            title = (
                f"Measured: {measured.seconds * 1e6:,.1f} µs; with stamps, which add {measured.overhead:.1%}, it waits"
            )
            console.print("", stall_table(title, measured.stalls()))
        if timeline:
            plan.timeline(timeline, measured)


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
        kernel, arguments, constants, space = subject(name, words or [])
        search = Search(kernel, arguments, constants, results)
        best = search.run(space or None, keep)
    console.print(tuning_table(search.outcomes.values()))
    console.print(
        f"Best{'' if search.gpu else ' by the model, for want of a Hopper GPU'}: {described(best.options)}",
        soft_wrap=True,
    )
    if search.results.saved:
        console.print(f"Results are in {search.results.path}", soft_wrap=True)


@app.command()
def bench(
    suites: Annotated[list[Suite] | None, typer.Argument(help="What to time; everything by default.")] = None,
    output: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Write the results here too.")] = None,
) -> None:
    """Time the ops on a Hopper GPU, beside cuBLAS and cuDNN, and FlashQLA and FLA if they are installed."""
    if output and not output.parent.is_dir():
        _fail(f"there is no folder {output.parent} to write {output.name} in")
    try:
        device(0)
    except DeviceError as error:
        _fail(f"bench needs a Hopper GPU: {error}")
    if not importlib.util.find_spec("torch") or not importlib.import_module("torch").cuda.is_available():
        _fail("bench needs a CUDA build of torch, which brings the peers")
    from raddle.cli import bench

    console, measured = _console(), {}
    results: dict[str, Any] = {"version": BENCH_VERSION, **bench.environment()}
    console.print(f"{results['gpu']}, torch {results['torch']}, cuDNN {results['cudnn']}\n")
    for suite in suites or Suite:
        with console.status(f"Timing {suite}"):
            measured[suite.value] = bench.measure(suite)
        console.print(bench.as_table(suite, measured[suite]))
    if output:
        text = json.dumps(results | {"suites": measured}, indent=2)
        try:
            write_whole(output, f"{text}\n".encode())
        except OSError as error:
            typer.echo(text)
            _fail(f"the results are printed above, since they cannot be saved: {error}")
    wrong = [f"{name} {x['case']}" for name in measured for x in measured[name]["cases"] if not x.get("agrees", True)]
    if wrong:
        _fail(f"results differ from the peer's by more than {bench.TOLERANCE:.0%} in {'; '.join(wrong)}")
