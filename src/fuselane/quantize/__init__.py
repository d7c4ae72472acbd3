"""Making INT4 checkpoints, and calibrating attention for FP8."""

from fuselane.quantize.attention import convert, measure
from fuselane.quantize.calibration import Calibration
from fuselane.quantize.llama import CalibrationReport, calibrate
from fuselane.quantize.weights import Report, quantize_checkpoint

__all__ = ["Calibration", "CalibrationReport", "Report", "calibrate", "convert", "measure", "quantize_checkpoint"]
