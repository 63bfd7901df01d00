"""Recognising what FSDP2 has done to a module."""

import sys


def is_fully_sharded(cls: type) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # Slow to import, and loaded if anything is sharded.
    return fsdp is not None and issubclass(cls, getattr(fsdp, "FSDPModule", ()))
