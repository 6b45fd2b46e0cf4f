"""The commands."""

import json
import os
import sys
import traceback
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from lrplan import __version__, tools
from lrplan._cli import checkpoints
from lrplan._cli.chart import chart
from lrplan._errors import PlanError, printable
from lrplan._run import Units
from lrplan.tools._show import as_data

app = typer.Typer(
    help="See which learning rate each layer gets.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_MODEL_HELP = "A file of weights, a folder, a Hugging Face name, or package.module:factory."
_KEY_HELP = "Which plan in a config, or which optimizer or model in a checkpoint. May be repeated."
_AT_HELP = 'The update, or a length like 50% or "3 epochs".'
_CLOSED_PIPE = 141  # as a shell reports it; 1 would mean a difference
Key = Annotated[list[str] | None, typer.Option(help=_KEY_HELP)]
_SET_HELP = "Set a value in the plan, as in lr=3e-4 or rules.head.lr_mult=10. May be repeated."
Set = Annotated[list[str] | None, typer.Option("--set", metavar="PATH=VALUE", help=_SET_HELP)]
Model = Annotated[str | None, typer.Option(help=_MODEL_HELP)]
Total = Annotated[str | None, typer.Option(help='The whole run: updates, or like "3 epochs".')]
PerEpoch = Annotated[float | None, typer.Option(help="For lengths in epochs.")]
Samples = Annotated[float | None, typer.Option(help="For lengths in samples.")]
Tokens = Annotated[float | None, typer.Option(help="For lengths in tokens.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _lengths(total: str | None, *sizes: float | None) -> dict[str, Any]:
    return {"total": total, **Units.of(*sizes)._written()}


def _print(text: str | bytes) -> None:
    try:
        typer.echo(text, color=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        raise typer.Exit(_CLOSED_PIPE) from None


def _print_version(is_asked: bool) -> None:
    if is_asked:
        _print(f"lrplan {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def show(
    plan: Path,
    model: Model = None,
    at: Annotated[str, typer.Option(metavar="LENGTH", help=_AT_HELP)] = "0",
    explain: Annotated[
        str | None, typer.Option(metavar="NAME", help="How one rate is made.")
    ] = None,
    as_json: Json = False,
    key: Key = None,
    overrides: Set = None,
    total: Total = None,
    updates_per_epoch: PerEpoch = None,
    samples_per_update: Samples = None,
    tokens_per_update: Tokens = None,
) -> None:
    """Check a plan, and print what each layer gets."""
    if explain is not None and (model is None or as_json):
        raise PlanError("--explain needs --model, and does not go with --json")
    lengths = _lengths(total, updates_per_epoch, samples_per_update, tokens_per_update)
    run = tools.show(plan, model, at=at, key=key, overrides=overrides, **lengths)
    if explain is not None:
        _print(run.explain(explain))
    elif as_json:
        _print(json.dumps(as_data(run, with_parameters=model is not None), indent=2))
    else:
        console = Console()
        with console.capture() as table:
            console.print(run)
        _print(f"{table.get()}\n{chart(run, console.width, console.options.ascii_only)}")


@app.command()
def plot(
    sources: Annotated[list[Path], typer.Argument(metavar="PLAN_OR_CHECKPOINT...")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .png, .svg or .pdf file.")],
    model: Model = None,
    key: Key = None,
    overrides: Set = None,
    total: Total = None,
    updates_per_epoch: PerEpoch = None,
    samples_per_update: Samples = None,
    tokens_per_update: Tokens = None,
) -> None:
    """Draw each group's curve, and a map of layers by updates."""
    lengths = _lengths(total, updates_per_epoch, samples_per_update, tokens_per_update)
    tools.plot(*sources, model=model, output=output, key=key, overrides=overrides, **lengths)


@app.command()
def diff(
    a: Annotated[Path, typer.Argument(help="A plan or a checkpoint.")],
    b: Annotated[Path, typer.Argument(help="The plan that would take over.")],
    model: Model = None,
    at: Annotated[str | None, typer.Option(metavar="LENGTH", help=_AT_HELP)] = None,
    optimizer: Annotated[int | None, typer.Option(help="Which of a checkpoint's, from 1.")] = None,
    key: Key = None,
    overrides: Set = None,
    total: Total = None,
    updates_per_epoch: PerEpoch = None,
    samples_per_update: Samples = None,
    tokens_per_update: Tokens = None,
) -> None:
    """Print what a resume would change. Exit with 1 if anything, 0 if not."""
    lengths = _lengths(total, updates_per_epoch, samples_per_update, tokens_per_update)
    difference = tools.diff(
        a, b, model, at=at, optimizer=optimizer, key=key, overrides=overrides, **lengths
    )
    _print(str(difference))
    raise typer.Exit(1 if difference else 0)


@app.command()
def inspect(checkpoint: Path, as_json: Json = False, key: Key = None) -> None:
    """Print a checkpoint's step, plan, rates and history."""
    found = tools.inspect(checkpoint, key=key)
    if as_json:
        first, *others = map(checkpoints.as_data, found)
        _print(json.dumps({**first, "others": others}, indent=2))
    else:
        _print("\n\n".join(checkpoints.as_text(each, len(found) > 1) for each in found))


@app.command()
def init(model: Annotated[str, typer.Option(help=_MODEL_HELP)], key: Key = None) -> None:
    """Print a commented plan to begin from, in the model's own names."""
    _print(tools.init(model, key=key).rstrip().encode())  # a plan is UTF-8 in any locale


@app.command()
def schema() -> None:
    """Print the JSON Schema of plan files, for completion in editors."""
    _print(json.dumps(tools.schema(), indent=2))


def _say(text: str) -> None:
    print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr)


def _show_warning(message: Any, *details: Any, **more: Any) -> None:
    _say(f"note: {message}")


def main() -> None:
    warnings.showwarning = _show_warning
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")  # a name that the terminal cannot spell is no error
    try:
        app(prog_name="lrplan")
    except (PlanError, ModuleNotFoundError, OSError) as mistake:
        _say(f"error: {mistake}")
        sys.exit(2)
    except Exception:  # Python would exit with 1, which means a difference
        _say(traceback.format_exc())
        sys.exit(2)
