"""The commands."""

import json
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from lrplan import tools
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

_MODEL_HELP = (
    "A safetensors or torch file, a folder, a Hugging Face name, or package.module:factory."
)
Model = Annotated[str | None, typer.Option(help=_MODEL_HELP)]
Total = Annotated[str | None, typer.Option(help='The whole run: updates, or like "3 epochs".')]
PerEpoch = Annotated[float | None, typer.Option(help="For lengths in epochs.")]
Samples = Annotated[float | None, typer.Option(help="For lengths in samples.")]
Tokens = Annotated[float | None, typer.Option(help="For lengths in tokens.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _lengths(total: str | None, *sizes: float | None) -> dict[str, Any]:
    return {"total": total, **Units.of(*sizes)._written()}


@app.command()
def show(
    plan: Path,
    model: Model = None,
    at: Annotated[int, typer.Option(metavar="STEP", help="The update to show.")] = 0,
    explain: Annotated[
        str | None, typer.Option(metavar="NAME", help="How one rate is made.")
    ] = None,
    as_json: Json = False,
    total: Total = None,
    updates_per_epoch: PerEpoch = None,
    samples_per_update: Samples = None,
    tokens_per_update: Tokens = None,
) -> None:
    """Check a plan, and print what each layer gets."""
    if explain is not None and (model is None or as_json):
        raise PlanError("--explain needs --model, and does not go with --json")
    lengths = _lengths(total, updates_per_epoch, samples_per_update, tokens_per_update)
    run = tools.show(plan, model, at=at, **lengths)
    if explain is not None:
        print(run.explain(explain))
    elif as_json:
        print(json.dumps(as_data(run, with_parameters=model is not None), indent=2))
    else:
        console = Console()
        console.print(run)
        print(f"\n{chart(run, console.width, console.options.ascii_only)}")


@app.command()
def plot(
    sources: Annotated[list[Path], typer.Argument(metavar="PLAN_OR_CHECKPOINT...")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .png, .svg or .pdf file.")],
    model: Model = None,
    total: Total = None,
    updates_per_epoch: PerEpoch = None,
    samples_per_update: Samples = None,
    tokens_per_update: Tokens = None,
) -> None:
    """Draw each group's curve, and a map of layers by updates."""
    lengths = _lengths(total, updates_per_epoch, samples_per_update, tokens_per_update)
    tools.plot(*sources, model=model, output=output, **lengths)


@app.command()
def diff(
    a: Annotated[Path, typer.Argument(help="A plan or a checkpoint.")],
    b: Annotated[Path, typer.Argument(help="The plan that would take over.")],
    model: Model = None,
    at: Annotated[int | None, typer.Option(metavar="STEP", help="The update to compare.")] = None,
    optimizer: Annotated[int | None, typer.Option(help="Which of a checkpoint's, from 1.")] = None,
    total: Total = None,
    updates_per_epoch: PerEpoch = None,
    samples_per_update: Samples = None,
    tokens_per_update: Tokens = None,
) -> None:
    """Print what a resume would change. Exit with 1 if anything, 0 if not."""
    lengths = _lengths(total, updates_per_epoch, samples_per_update, tokens_per_update)
    difference = tools.diff(a, b, model, at=at, optimizer=optimizer, **lengths)
    print(difference)
    raise typer.Exit(1 if difference else 0)


@app.command()
def inspect(checkpoint: Path, as_json: Json = False) -> None:
    """Print a checkpoint's step, plan, rates and history."""
    found = tools.inspect(checkpoint)
    if as_json:
        first, *others = map(checkpoints.as_data, found)
        print(json.dumps({**first, "others": others}, indent=2))
    else:
        print("\n\n".join(checkpoints.as_text(each, len(found) > 1) for each in found))


@app.command()
def init(model: Annotated[str, typer.Option(help=_MODEL_HELP)]) -> None:
    """Print a commented plan to begin from, in the model's own names."""
    print(tools.init(model), end="")


@app.command()
def schema() -> None:
    """Print the JSON Schema of plan files, for completion in editors."""
    print(json.dumps(tools.schema(), indent=2))


def _show_warning(message: Any, *details: Any, **more: Any) -> None:
    print(f"note: {message}", file=sys.stderr)


def main() -> None:
    warnings.showwarning = _show_warning
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")  # a name that the terminal cannot spell is no error
    try:
        app(prog_name="lrplan")
    except (PlanError, ModuleNotFoundError, OSError) as mistake:
        print(*map(printable, f"error: {mistake}".split("\n")), sep="\n", file=sys.stderr)
        sys.exit(2)
