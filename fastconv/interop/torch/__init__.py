"""Runs PyTorch models on fastconv: module by module, or whole as a back end of ``torch.compile``."""

from fastconv._core.extras import needs_extra

with needs_extra("torch"):
    import torch  # noqa: F401

from fastconv.interop.torch._modules import accelerate, restore
from fastconv.interop.torch._report import report

__all__ = ["accelerate", "report", "restore"]
