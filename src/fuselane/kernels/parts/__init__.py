"""Pieces that compile inside both Triton and Gluon kernels.

A part only transforms the tensors it is given. Kernels create them, because Gluon wants a layout for each.
"""
