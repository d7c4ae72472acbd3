"""fuselane compile"""

import sys
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from fuselane.cli.console import report
from fuselane.errors import UnsupportedError
from fuselane.progress import progress

if TYPE_CHECKING:
    from fuselane.kernels.survey import Finding, Job

_TARGET = "Such as sm80, sm90 or gfx942, or all. May be repeated."


def compile_kernels(
    target: Annotated[list[str], Option(help=_TARGET, show_default=False)],
    full: Annotated[bool, Option("--full", help="Every head size, fp32 and the largest calls too. Slower.")] = False,
) -> None:
    """Compile kernels for a GPU that need not be present, and show what they use.

    Fails if a kernel does not fit the GPU, or multiplies without its matrix instructions.
    """
    try:
        from fuselane.kernels import samples, survey
    except ImportError as error:
        raise UnsupportedError(f"compiling needs Triton, which cannot be imported ({error}); install triton") from None

    jobs = survey.plan(target, samples.complete() if full else samples.representative())
    rows: list[tuple[Job, Finding]] = []
    try:
        with progress("Compiling", len(jobs)) as advance:
            for job, findings in zip(jobs, survey.examine_all(jobs), strict=True):
                rows += [(job, finding) for finding in findings]
                advance(1)
    finally:
        for name, of_target in groupby(rows, lambda row: row[0].target):
            _print(name, list(of_target))
    if faulty := [(job, finding) for job, finding in rows if finding.fault]:
        for job, finding in faulty:
            report(
                "error",
                f"{job.target}, {job.backend}, {job.sample.name}: {finding.kernel or 'a kernel'} {finding.fault}",
            )
        raise Exit(1)


def _print(target: str, rows: "list[tuple[Job, Finding]]") -> None:
    import triton
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from fuselane.kernels.targets import TARGETS

    figures = (Column(name, justify="right") for name in ("registers", "spilled B", "shared KB", "matrix"))
    table = Table(
        *(Column(name, overflow="fold") for name in ("backend", "call", "kernel")), *figures, box=box.SIMPLE_HEAD
    )
    for job, (kernel, used, _) in rows:
        cells = ["failed"]
        if used is not None:
            matrix = f"{used.matrix_instructions} {used.matrix_kind}" if used.matrix_instructions else "-"
            cells = [kernel, str(used.registers), str(used.spilled_bytes), f"{used.shared_bytes / 1024:.1f}", matrix]
        table.add_row(job.backend, job.sample.name, *cells)
    print(f"{target}: {TARGETS[target].shared_bytes // 1024} KB of shared memory, Triton {triton.__version__}")
    Console(width=None if sys.stdout.isatty() else 160).print(table)
