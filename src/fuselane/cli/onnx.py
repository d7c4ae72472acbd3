"""fuselane onnx"""

import typer

from fuselane.cli import onnx_export, onnx_fuse

app = typer.Typer(help="Make ONNX graphs with fused attention. Each is checked first.", no_args_is_help=True)
app.command()(onnx_export.export)
app.command()(onnx_fuse.fuse)
