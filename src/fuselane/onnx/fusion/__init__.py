"""Fused attention for graphs that others exported."""

from fuselane.onnx.fusion.pipeline import fuse
from fuselane.onnx.fusion.report import Comparison, Outcome, Report

__all__ = ["Comparison", "Outcome", "Report", "fuse"]
