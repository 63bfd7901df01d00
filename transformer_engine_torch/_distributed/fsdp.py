"""Recognising what FSDP2 has done to a module."""

import sys

from torch import nn


def is_fully_sharded(cls: type) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # Slow to import, and loaded if anything is sharded.
    return fsdp is not None and issubclass(cls, getattr(fsdp, "FSDPModule", ()))


def is_fsdp_hook(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp.")


def gathered_modules(model: nn.Module) -> set[int]:
    """Ids of those whose weights FSDP2 gathers for as long as they run."""
    sharded = [module for module in model.modules() if is_fully_sharded(type(module))]
    return {id(inner) for module in sharded for inner in module.modules()}
