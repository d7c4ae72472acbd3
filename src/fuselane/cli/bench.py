"""fuselane bench"""

import typer

from fuselane.cli import bench_attention, bench_e2e, bench_linear, options

app = typer.Typer(help="Time fuselane beside its peers. Each result is checked.", no_args_is_help=True)
app.callback()(options.check_torchrun)
app.command()(bench_attention.attention)
app.command()(bench_e2e.e2e)
app.command()(bench_linear.linear)
