"""The command line: parse, call, print. Commands import torch only once they run, so that help is quick."""

import sys
import warnings
from typing import Annotated

import typer

from fuselane import __version__
from fuselane.cli import bench, calibrate, chat, compile, eval, generate, info, onnx, options, quantize
from fuselane.cli.console import report, results
from fuselane.errors import FuselaneError

app = typer.Typer(
    help="Fused flash attention, and a LLaMA engine built on it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fuselane {__version__}")
        raise typer.Exit


@app.callback()
def _before_any(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    options.check_torchrun(context)


app.command()(generate.generate)
app.command()(chat.chat)
app.command()(quantize.quantize)
app.command()(calibrate.calibrate)
app.command("eval")(eval.evaluate)
app.command()(info.info)
app.command("compile")(compile.compile_kernels)
app.add_typer(onnx.app, name="onnx")
app.add_typer(bench.app, name="bench")


def main(arguments: list[str] | None = None) -> None:
    try:
        with results(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: report("warning", message)
            app(arguments, prog_name="fuselane")
    except (FuselaneError, MemoryError, OSError) as error:
        report("error", str(error) or "out of memory")
        sys.exit(1)
