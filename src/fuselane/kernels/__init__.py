"""GPU kernels. Importing this package, or `problems`, does not import Triton."""
