"""AdamW as a `torch.optim.Optimizer`."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._base.extension import extension
from .._base.torch_internals import UnscalingOptimizer, never_compiled
from .._distributed.local_shards import Locator
from .._distributed.tensor_parallel import local
from .._ops import adamw as ops
from . import checks
from .step import Step, moved

# The other keys of torch.optim.AdamW's groups, which a distributed checkpoint of it must have. With `fused`,
# torch loads the step counts onto the parameters' device.
TORCH_OPTIONS = {
    "amsgrad": False,
    "maximize": False,
    "foreach": None,
    "capturable": False,
    "differentiable": False,
    "fused": True,
    "decoupled_weight_decay": True,
}


class AdamW(UnscalingOptimizer):
    """`torch.optim.AdamW`, with gradient clipping in the same step and stochastic rounding for bfloat16.

    `max_grad_norm` clips by the 2-norm over all groups, and leaves `.grad` as it was. A step whose norm is
    not finite changes nothing.

    Attributes:
        grad_norm: the last step's norm, unscaled and before clipping, or None without `max_grad_norm`.
        skipped_steps: how many steps were skipped, for their norm or by a `GradScaler`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, **TORCH_OPTIONS}
        checks.checked_options(defaults | {"lr": lr.cpu() if isinstance(lr, Tensor) else lr})
        self.max_grad_norm = checks.checked_max_norm(max_grad_norm)
        super().__init__(params, defaults)
        self.grad_norm: Tensor | None = None
        trained = (weight for weight in self._weights() if weight.requires_grad and not weight.is_meta)
        device = next((local(weight).device for weight in trained), "cpu")
        self.skipped_steps = torch.zeros((), dtype=torch.int64, device=device)

    def _weights(self) -> list[Tensor]:
        return list(itertools.chain.from_iterable([group["params"] for group in self.param_groups]))

    @functools.cached_property
    def _locator(self) -> Locator:
        return Locator()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            checks.checked_options(param_group)
            seen = set()
            for weight in param_group["params"]:
                if weight in seen:
                    raise ValueError(f"{checks.name_of(self.param_groups, weight)} is in its group twice")
                seen.add(weight)
                if weight.requires_grad:
                    checks.check_trainable(self.param_groups, weight, local(weight))
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("max_grad_norm", "grad_norm", "skipped_steps")}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` ends here too, so this takes the state of any of torch's AdamWs."""
        groups = state["param_groups"]
        for group in groups:
            checks.checked_options(group)
            group.update(TORCH_OPTIONS)
            for weight in group["params"]:
                if loaded := state["state"].get(weight):
                    checks.check_state(groups, weight, loaded)
                    step = torch.as_tensor(loaded["step"]).reshape(())
                    loaded["step"] = step.to(local(weight).device, torch.float32, copy=True)
        super().__setstate__(state)

    def _start_states(self, weights: list[Tensor]) -> None:
        checks.check_dense(self.param_groups)
        for weight in weights:
            checks.check_trainable(self.param_groups, weight, local(weight))
            if not (weight.is_cpu or weight.is_cuda):
                name = checks.name_of(self.param_groups, weight)
                raise ValueError(f"{name} is on {weight.device}; it must be on the CPU or a CUDA device")
        if any(weight.is_cuda for weight in weights) and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a CUDA graph of the first step would zero the moments at every replay; take a step before "
                "capturing one"
            )
        for weight in weights:
            step = torch.zeros((), dtype=torch.float32, device=local(weight).device)
            self.state[weight].update(step=step, **{key: torch.zeros_like(weight) for key in checks.MOMENTS})

    def _with_gradients(self) -> ops.Parameters:
        """The parameters that have gradients. Each gets its state at its first step."""
        parameters, stateless = ops.gather(self._weights(), self.state)
        if not stateless:
            return parameters
        self._start_states(stateless)
        return self._with_gradients()

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. Returns what `closure`, which runs first, returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            with torch.no_grad():
                self._update()
        except RuntimeError:  # The core cannot read a sparse gradient, and this names it.
            checks.check_dense(self.param_groups)
            raise
        return loss

    def _update(self) -> None:
        groups = [checks.checked_options(group) for group in self.param_groups]
        max_norm = checks.checked_max_norm(self.max_grad_norm)
        sizes = [len(group["params"]) for group in self.param_groups]
        step = Step(self._with_gradients(), self._locator)
        settings = sizes, groups, max_norm, self._scaling()
        if not step.shardings:  # Ranks that have begun to sum their norms cannot begin again.
            with contextlib.suppress(extension.MixedDevices):  # Raised before anything is written.
                self.grad_norm = step.run(*settings, self.skipped_steps)
                return
        step.sort_by_device()
        if step.by_device and self.skipped_steps.device not in step.by_device:  # The model has moved.
            self.skipped_steps = moved(self.skipped_steps, next(iter(step.by_device)))
        self.grad_norm = step.run(*settings, self.skipped_steps)
