"""Facts about a device."""

import psutil
import torch

from fuselane.ops import cgroups


def free_memory(device: torch.device | str) -> int:
    """Bytes that new tensors can still take. Blocks that torch holds for reuse count as free."""
    device = torch.device(device)
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min([psutil.virtual_memory().available, *cgroups.headrooms()])
