"""The `raddle` command."""

import enum
import importlib.util
import json
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console

from raddle.demo import demo as run_demo
from raddle.errors import DeviceError
from raddle.runtime.device import device
from raddle.view.tables import speed_table

BENCH_VERSION = 1  # of the JSON that `raddle bench` writes

app = typer.Typer(help="A compiler for tile kernels.", no_args_is_help=True, add_completion=False)


class Suite(enum.StrEnum):
    matmul = "matmul"
    attention = "attention"


def _console() -> Console:
    return Console(markup=False, highlight=False)


def _fail(reason: str) -> NoReturn:
    typer.echo(f"raddle: {reason}", err=True)
    raise typer.Exit(1)


@app.command()
def demo() -> None:
    """Compile attention, show what the compiler chose, run it and check the result."""
    if not run_demo(_console()):
        raise typer.Exit(1)


@app.command()
def bench(
    suites: Annotated[list[Suite] | None, typer.Argument(help="What to time; everything by default.")] = None,
    output: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Write the results here too.")] = None,
) -> None:
    """Time the ops beside cuBLAS and cuDNN on a Hopper GPU."""
    if output and not output.parent.is_dir():
        _fail(f"there is no folder {output.parent} to write {output.name} in")
    try:
        device(0)
    except DeviceError as error:
        _fail(f"bench needs a Hopper GPU: {error}")
    if not importlib.util.find_spec("torch") or not importlib.import_module("torch").cuda.is_available():
        _fail("bench needs a CUDA build of torch, which brings the peers")
    from raddle import bench

    console, measured = _console(), {}
    results: dict[str, Any] = {"version": BENCH_VERSION, **bench.environment()}
    console.print(f"{results['gpu']}, torch {results['torch']}, cuDNN {results['cudnn']}\n")
    for suite in suites or Suite:
        with console.status(f"Timing {suite}"):
            measured[suite.value] = bench.measure(suite)
        console.print(speed_table(suite, measured[suite]))
    if output:
        output.write_text(json.dumps(results | {"suites": measured}, indent=2) + "\n", encoding="utf-8")
