"""The fused loss in place of the chunked one of TRL's `SFTTrainer`, with the same metrics.

TRL's own `forward` still runs. So it shifts the labels, finds the logits' scale and cap, gathers a sharded
head and adds the routers' loss. Only the function that it hands the head's operands to has a stand-in, which
calls the original except inside the `compute_loss` of a prepared trainer.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.checks import FLOATS, PLAIN
from ..._base.layer_checks import autocast_dtype
from ..._functional.loss import checked_form, run_loss
from ..._fuse.choices import on_device
from ..causal_loss import fused_note, trl_forward, trl_notes
from ..padding.labels import IGNORED, LOSS_RECIPE

# The functions are private to TRL, so only releases that are known get a stand-in.
OLDEST, NEWEST = (1, 4), (1, 21)
_FIRST_WITH_LOG_PROBS = (1, 15)
_TRAINER, _UTILS = "trl.trainer.sft_trainer", "trl.trainer.utils"
_OUTPUTS = {"log_probs", "entropy", "is_top1"}


class _Running(threading.local):
    def __init__(self) -> None:
        self.model: nn.Module | None = None  # Whose loss to fuse.


_running = _Running()


def _release() -> tuple[int, ...]:
    return tuple(map(int, sys.modules["trl"].__version__.split(".")[:2]))


def is_sft_trainer(trainer: Any) -> bool:
    return _TRAINER in sys.modules and isinstance(trainer, sys.modules[_TRAINER].SFTTrainer)


def skip_reason(trainer: Any) -> str:
    """Why an `SFTTrainer` must keep TRL's loss, or "". Ours needs each token to weigh the same."""
    from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

    method, settings = trainer.compute_loss, trainer.args
    method = method.args[-1] if getattr(method, "func", None) is compute_loss else method
    if not OLDEST <= _release() <= NEWEST:
        return f"TRL {sys.modules['trl'].__version__} is not known to this release of the library"
    if getattr(method, "__globals__", None) is not vars(sys.modules[_TRAINER]):
        return f"{type(trainer).__name__} has its own compute_loss"
    if settings.loss_type not in ("nll", "chunked_nll"):
        return f"loss_type is {settings.loss_type!r}"
    if trainer.compute_loss_func is not None or trainer.label_smoother is not None:
        return "label smoothing or compute_loss_func reads the logits"
    if is_deepspeed_zero3_enabled():
        return "ZeRO-3 partitions the head"
    if settings.activation_offloading:
        return "activation offloading would move the head's gradient to the host"
    return ""


def _note(model: nn.Module, note: str) -> None:
    if function := trl_forward(model):
        trl_notes[function] = note


def _decline(model: nn.Module, reason: str) -> None:
    _note(model, f"unfused: TRL computes the loss itself, since {reason}")


def _kernel_takes(model: nn.Module, *operands: Tensor | None) -> bool:
    for tensor in operands:
        if tensor is None:
            continue
        if type(tensor) not in PLAIN or tensor.dtype not in FLOATS or not (tensor.is_cpu or tensor.is_cuda):
            _decline(model, f"an operand is a {type(tensor).__name__} of {tensor.dtype} on {tensor.device}")
            return False
    return True


def _score(
    model: nn.Module, x: Tensor, weight: Any, bias: Any, target: Tensor, scale: float, softcap: float | None
) -> tuple[Tensor, ...]:
    """The sum of the losses; and without a gradient each token's loss, entropy and argmax hit."""
    if autocast_dtype(x) is None:
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    recipe = on_device(getattr(model, LOSS_RECIPE), x.device)
    form = checked_form(IGNORED, "sum", 0.0, softcap)._replace(scale=float(scale))
    total, metrics = run_loss(x, weight, bias, target, form, recipe, fp8_logits=False, with_metrics=True)
    _note(model, fused_note("TRL's loss and metrics", recipe))
    return total, *metrics.unbind(1)


def _summed_loss(model: nn.Module, given: dict[str, Any]) -> tuple[Tensor, ...] | None:
    """For `_chunked_cross_entropy_loss`. Like that, it waits once, for the count of scored tokens."""
    x, weight, bias = given["hidden_states"], given["lm_head_weight"], given["lm_head_bias"]
    if not _kernel_takes(model, x, weight, bias):
        return None
    target, divisor = given["shift_labels"], given["num_items_in_batch"]
    if target is None:
        target = nn.functional.pad(given["labels"][..., 1:], (0, 1), value=IGNORED)
    target = target.flatten().to(x.device)
    rows = (target != IGNORED).nonzero()[:, 0]
    form = given["logit_scale"], given["final_logit_softcapping"]
    scored = x.flatten(0, -2).index_select(0, rows)
    total, _, entropy, is_top1 = _score(model, scored, weight, bias, target[rows], *form)
    divisor = divisor.to(x.device) if isinstance(divisor, Tensor) else divisor
    loss = total / (max(len(rows), 1) if divisor is None else divisor)
    return loss, is_top1.sum(), entropy.sum(), rows.new_full((), len(rows))


def _log_probs(model: nn.Module, given: dict[str, Any]) -> tuple[Tensor | None, ...] | None:
    """For `ChunkedLogProbFunction`. The gradient is right only for a caller that weighs all tokens alike."""
    x, weight, bias = given["hidden"], given["weight"], given["bias"]
    has_ids = given.get("support_ids") is not None or given.get("score_ids") is not None
    if has_ids or given["temperature"] != 1 or not set(given["outputs"]) <= _OUTPUTS:
        _decline(model, "the head is asked for more than SFTTrainer asks")
        return None
    if not _kernel_takes(model, x, weight, bias):
        return None
    if (words := given.get("vocab_size")) is not None:
        weight, bias = weight[:words], None if bias is None else bias[:words]
    form = given["logit_scale"], given["final_logit_softcapping"]
    total, losses, entropy, is_top1 = _score(model, x, weight, bias, given["targets"], *form)
    log_probs = (total.detach() - total) / max(len(x), 1) - losses
    return log_probs, entropy, None, None, is_top1 == 1, *[None] * ("score_ids" in given)


def _stand_in(stock: Any, signature: inspect.Signature, fused: Callable[..., Any]) -> Callable[..., Any]:
    """`fused` gets the model and the arguments by name, and returns None to leave the call to `stock`."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def try_fused(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return fused(_running.model, bound.arguments)

    def call(*args: Any, **kwargs: Any) -> Any:
        results = None if _running.model is None else try_fused(*args, **kwargs)
        return stock(*args, **kwargs) if results is None else results

    return call


@functools.cache
def _install() -> None:
    if _release() < _FIRST_WITH_LOG_PROBS:
        home = vars(sys.modules[_TRAINER])
        stock = home["_chunked_cross_entropy_loss"]
        home["_chunked_cross_entropy_loss"] = _stand_in(stock, inspect.signature(stock), _summed_loss)
        return
    home = vars(sys.modules[_UTILS])
    stock = home["_ChunkedLogProbFunction"]
    apply = _stand_in(stock.apply, inspect.signature(functools.partial(stock.forward, None)), _log_probs)
    home["_ChunkedLogProbFunction"] = type(stock.__name__, (), {"apply": staticmethod(apply)})
    if drops_ignored := home.get("_use_triton"):  # Without Triton, TRL scores them too, with a weight of 0.
        home["_use_triton"] = lambda device: _running.model is not None or drops_ignored(device)


def compute_loss(
    trainer: Any, model: nn.Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """In place of the trainer's method, which is `stock`. `model` is the one that has TRL's `forward`."""
    if not hasattr(model, LOSS_RECIPE):
        return stock(*args, **kwargs)
    if reason := skip_reason(trainer):
        _decline(model, reason)
        return stock(*args, **kwargs)
    _install()
    outer, _running.model = _running.model, model
    try:
        return stock(*args, **kwargs)
    finally:
        _running.model = outer
