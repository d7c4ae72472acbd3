"""Gluon kernels for Hopper: TMA, wgmma and warp specialization."""
