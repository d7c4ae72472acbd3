"""fuselane info"""

import platform

import fuselane


def info() -> None:
    """Show versions, devices, and the kernels that each device will use."""
    from importlib import metadata

    import torch

    from fuselane.ops import backends
    from fuselane.ops.device import free_memory

    print(f"fuselane {fuselane.__version__}")
    print(f"python {platform.python_version()}")
    print(f"torch {torch.__version__}")
    distributions = metadata.packages_distributions()  # ROCm's Triton is installed under another name
    for package in ("triton", "transformers"):
        print(package, next(map(metadata.version, distributions.get(package, [])), "is not installed"))

    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in [*gpus, torch.device("cpu")]:
        name = torch.cuda.get_device_name(device) if device in gpus else platform.machine()
        print(f"\n{device}: {name}, {free_memory(device) / 1e9:.1f} GB free")
        for backend, refusal in backends.describe(device).items():
            print(f"  {backend:9}", "yes" if refusal is None else f"no: {refusal}")
