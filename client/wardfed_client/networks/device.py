"""Where networks run: on the device that WARDFED_DEVICE names, or else on a GPU if there is one."""

import os
from functools import cache

import torch

from wardfed_common.errors import WardfedError
from wardfed_common.logs import log


def device() -> torch.device:
    """A GPU is set up at each call, as a factory may have changed its settings since the last."""
    chosen = _named(os.environ.get("WARDFED_DEVICE", "").strip().lower())
    if chosen.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.cuda.set_device(chosen)  # for a factory's own `.cuda()`; each thread has its own
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.allow_tf32 = False  # its ten bits would part `predict` from an export
        torch.use_deterministic_algorithms(True, warn_only=True)
    return chosen


@cache
def _named(name: str) -> torch.device:
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    present = ["cpu", *(f"cuda:{index}" for index in range(count))]
    full = {"": "cuda:0" if count else "cpu", "cuda": "cuda:0"}.get(name, name)
    if full not in present:
        raise WardfedError(
            f"WARDFED_DEVICE is {name!r}, and PyTorch {torch.__version__} finds only "
            f"{', '.join(present)} here. Name one of those, or leave it unset"
        )
    chosen = torch.device(full)
    where = f"{full} ({torch.cuda.get_device_name(chosen)})" if chosen.index is not None else full
    log.info(f"networks run on {where}")
    return chosen
