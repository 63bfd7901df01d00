"""Putting a model and the random generators back as they were."""

import contextlib
import itertools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._base.checks import PLAIN
from .._convert.candidates import check_model
from .._convert.rollback import restore_attributes
from .._distributed.fsdp import is_fully_sharded
from .._distributed.tensor_parallel import local


def check_step(model: nn.Module, step: object) -> None:
    check_model(model)
    if not callable(step):
        raise TypeError(f"step is a {type(step).__name__}; it must be a function that returns the loss")
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} is lazy, and step would create it; run the model once first")


def keep_random_state(stack: contextlib.ExitStack, tensors: list[Tensor]) -> None:
    stack.callback(random.setstate, random.getstate())
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    stack.callback(np.random.set_state, np.random.get_state(legacy=False))
    current = {torch.cuda.current_device()} if torch.cuda.is_initialized() else set()
    for index in current | {tensor.device.index for tensor in tensors if tensor.is_cuda}:
        stack.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(index), index)


def keep_values(stack: contextlib.ExitStack, tensor: Tensor) -> None:
    """Restores it from a host copy, but only if it has changed: a tensor may be expanded or read-only."""
    tensor = local(tensor)
    if type(tensor) not in PLAIN or tensor.is_meta or tensor.is_quantized or tensor.layout != torch.strided:
        return
    memory, values = tensor.data, tensor.data.to("cpu", copy=True)

    def restore() -> None:
        if tensor.device != memory.device or not tensor.is_set_to(memory):
            tensor.data = memory
        if not torch.equal(memory.cpu(), values):
            memory.copy_(values)

    stack.callback(restore)


def _keep_buffers(stack: contextlib.ExitStack, module: nn.Module) -> None:
    """Also restores the module's attributes, which may describe a buffer, like a rotary table's length."""
    before = dict(module.named_buffers(recurse=False, remove_duplicate=False))
    attributes, known = dict(vars(module)), set(dir(module))

    def restore() -> None:
        now = dict(module.named_buffers(recurse=False, remove_duplicate=False))
        for name in before.keys() | now.keys():
            if name not in known:
                delattr(module, name)
            elif now.get(name) is not before.get(name):
                setattr(module, name, before.get(name))
        if before or now:
            restore_attributes(module, attributes)
        module.training = attributes["training"]

    stack.callback(restore)


@contextlib.contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Restores tensors and random state on exit. In the body, the parameters start with no `.grad`."""
    sharded: list[Any] = [module for module in model.modules() if is_fully_sharded(type(module))]
    for module in sharded:
        module.reshard()  # Backward would free the memory of a weight that is gathered now.
    parameters = list(model.parameters())
    gradients = [weight.grad for weight in parameters if weight.grad is not None]
    tensors = [*parameters, *gradients, *model.buffers()]
    with contextlib.ExitStack() as stack:
        keep_random_state(stack, tensors)
        for parameter in parameters:
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        for tensor in tensors:
            keep_values(stack, tensor)
        for module in model.modules():
            _keep_buffers(stack, module)
        yield
