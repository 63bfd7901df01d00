"""A causal language model that computes its training loss without storing the logits.

Its own `forward` runs. Its head then gives lazy logits, and its `loss_function` takes them to the kernel.
"""

import contextlib
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .._base.checks import FLOATS, PLAIN
from .._base.layer_checks import autocast_dtype
from .._base.torch_internals import constant_when_compiled, forward_hooks, forward_pre_hooks, is_hooked
from .._convert.class_swap import Subclass, forward_runs, kind_of, own_class
from .._convert.conventions import is_defined_as, is_hooked_beyond_moves, is_whole_model, only_moves_inputs
from .._convert.rule import FusionRule
from .._distributed.fsdp import is_fsdp_hook
from .._distributed.tensor_parallel import is_distributed
from .._functional.embedding import TiedWeight
from .._functional.loss import checked_form
from .._fuse.choices import on_device
from .._modules.linear import STOCK_FORWARD, TORCH_LINEAR, Linear
from .._weights.frozen import FrozenWeight
from .._weights.scaled import ScaledWeight
from ..recipe import DelayedScaling, Recipe
from .lazy_logits import HeadCall, LazyLogits, autograd_state, computed
from .padding import calls, state
from .padding.host import upload
from .padding.labels import LOSS_RECIPE, labels_in
from .padding.rule import Signature, run_unfused
from .wrapping import LAST_CALL, StandIn, wrapping_subclass

_CROSS_ENTROPY, _LINEAR = functional.cross_entropy, functional.linear  # Before anyone patches them.
_LOSS_MODULE = "transformers.loss.loss_utils"
_KNOWN_PARAMETERS = {"logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels"}
_KNOWN_PARAMETERS |= {"source", "target"}
_READS_LOGITS = "the loss is not fused, or the model reads its logits too"
_NOT_KNOWN = "whether the loss is fused is not known until a training call with labels"


@constant_when_compiled
def _is_stock_loss(function: Any) -> bool:
    """Whether `_Step.score` computes the same. An argument that it does not know might change the meaning."""
    if not is_defined_as(function, _LOSS_MODULE, "ForCausalLMLoss"):
        return False
    helper = function.__globals__.get("fixed_cross_entropy")
    if not is_defined_as(helper, _LOSS_MODULE, "fixed_cross_entropy"):
        return False
    codes = function.__code__, helper.__code__  # Their signatures are too slow to make on each step.
    names = {name for code in codes for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
    return names <= _KNOWN_PARAMETERS and functional.cross_entropy is _CROSS_ENTROPY


def _head_skip_reason(head: Any, will_be_gathered: bool) -> str:
    """Why the head must be called for its logits, or ""."""
    if own_class(head) not in (nn.Linear, Linear) or "parametrizations" in dict(head.named_children()):
        return "is wrapped, subclassed or parametrized"
    is_converted = isinstance(head, Linear)
    is_stock = type(head).forward is (STOCK_FORWARD if is_converted else TORCH_LINEAR.forward)
    if not is_stock or not TORCH_LINEAR.is_current() or functional.linear is not _LINEAR:
        return "is patched"
    if is_hooked_beyond_moves(head):
        hooks = forward_pre_hooks(head) + forward_hooks(head)
        if is_converted or not hooks or not all(map(is_fsdp_hook, hooks)) or is_hooked(head, False, False):
            return "is hooked"
        will_be_gathered = True
    if is_converted and (head.fuse_wgrad_accumulation or isinstance(head.recipe, DelayedScaling)):
        return "has fuse_wgrad_accumulation" if head.fuse_wgrad_accumulation else "is under DelayedScaling"
    for tensor in [head.weight] if head.bias is None else [head.weight, head.bias]:
        if type(tensor) not in (*PLAIN, FrozenWeight, ScaledWeight):
            if not is_distributed(tensor):
                return f"has a parameter that is a {type(tensor).__name__}"
            if not will_be_gathered:
                return "is sharded"
        if tensor.dtype not in FLOATS:
            return f"is {tensor.dtype}"
    return ""


def _skip_reason(model: Any, will_be_gathered: bool) -> str:
    """What shows without a call."""
    if not isinstance(type(model).loss_function, property) or not _is_stock_loss(model.loss_function):
        return "the model has its own loss function"
    reason = _head_skip_reason(model.get_output_embeddings(), will_be_gathered)
    return reason and f"the head {reason}"


def _kernel_takes(head: Any, x: object) -> bool:
    if type(x) is not Tensor or x.is_nested or x.dim() < 2 or x.dtype not in FLOATS:
        return False
    casts = autocast_dtype(x) is not None or is_hooked_beyond_moves(head)
    fits = x.device.type in ("cpu", "cuda") and x.shape[-1] == head.weight.shape[-1]
    return fits and (casts or x.dtype == head.weight.dtype)


def _scored_rows(labels: Tensor, ignore_index: int, device: torch.device) -> Tensor | None:
    """The indices of the tokens to score, if the host knows them and they are some but not nearly all."""
    call = None if torch.compiler.is_compiling() else state.running.call
    known = None if call is None else call.labels
    if call is None or known is None or known.values is not labels or known.ignore_index != ignore_index:
        return None
    scored = known.scored(call.copies)
    if scored is None or not 0 < scored.sum() < scored.size - len(scored):
        return None
    return upload(np.flatnonzero(scored), device)


class _LazyHead(StandIn):
    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        head, step = self._te_module, self._te_owner
        if step.autograd_state != autograd_state() or _running.step is not self._te_owner:
            step.skip_reason = "the model calls its head under a checkpoint or no_grad"
        elif kwargs or len(args) != 1 or not _kernel_takes(head, args[0]):
            step.skip_reason = "the kernel does not take the head's input"
        else:
            x = args[0].to(head._hf_hook.execution_device) if only_moves_inputs(head) else args[0]
            call = HeadCall(head, x, step.tied)
            step.head_calls.append(call)
            return call.logits(call.first)
        return head(*args, **kwargs)


class _Step:
    """One training call of a model, with labels."""

    def __init__(self, model: Any) -> None:
        self.model, self.head, self.stock_loss = model, model.get_output_embeddings(), model.loss_function
        self.recipe = self.head.recipe if isinstance(self.head, Linear) else getattr(model, LOSS_RECIPE)
        self.head_calls: list[HeadCall] = []
        self.autograd_state, self.is_fused, self.skip_reason = autograd_state(), False, ""
        self.tied: TiedWeight | None = None
        if not torch.compiler.is_compiling() and (call := state.running.call) is not None:
            self.tied = call.head_weight = TiedWeight(self.head)

    def score(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """In place of transformers' `ForCausalLMLoss`."""
        if isinstance(logits, LazyLogits) and logits.head_call.is_pending():
            call, divisor, target = logits.head_call, num_items_in_batch, shift_labels
            if target is None:
                target = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
            if vocab_size == call.shape[-1] and target.numel() * call.x.shape[-1] == call.x.numel():
                form = checked_form(ignore_index, "mean" if divisor is None else "sum", 0.0, None)
                rows = _scored_rows(
                    labels if shift_labels is None else shift_labels, ignore_index, call.x.device
                )
                if type(self.head.weight) is not ScaledWeight:
                    self.recipe = on_device(self.recipe, call.x.device)
                loss = call.cross_entropy(
                    logits.formula, target.reshape(-1).to(call.x.device), rows, form, self.recipe
                )
                self.is_fused = True
                divisor = divisor.to(loss.device) if isinstance(divisor, Tensor) else divisor
                return loss if divisor is None else loss / divisor
            self.skip_reason = "the labels or vocab_size do not match the head's output"
        logits = computed(logits, "loss_function")
        return self.stock_loss(
            logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs
        )

    def without_logits(self, output: Any, wants_tuple: bool) -> Any:
        """The model's output, less the logits that only the loss has used."""

        def is_spare(value: object) -> bool:
            return self.is_fused and isinstance(value, LazyLogits) and not value.head_call.used_by

        if isinstance(output, sys.modules["transformers.utils"].ModelOutput):
            items = {key: value for key, value in output.items() if key != "logits" or not is_spare(value)}
            has_lazy = any(isinstance(value, LazyLogits) for value in output.values())
            return type(output)(**computed(items, "return")) if has_lazy else output
        if wants_tuple and type(output) is tuple:
            output = tuple([value for value in output if not is_spare(value)])
        return computed(output, "return")

    def note(self) -> str:
        uses = [call.used_by for call in self.head_calls if call.used_by]
        use = f"the model's forward needs its logits ({uses[0]})" if uses else ""
        if self.is_fused:
            is_emulated = self.recipe._choice == "emulated"
            precision = "in high precision" if is_emulated else f"under {type(self.recipe).__name__}"
            fused = f"fused: the loss, with gradients {precision}"
            return f"{fused}, but {use}" if use else fused
        return f"unfused: {self.skip_reason or use or 'the model computes its loss in its own way'}"


class _Running(threading.local):
    def __init__(self) -> None:
        self.step: _Step | None = None  # Dynamo guards wrongly on a default in the class.
        self.is_loss_only = False


_running = _Running()
_logit_readers: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # The models whose last step needed logits.


@contextlib.contextmanager
def only_the_loss(is_promised: bool) -> Iterator[None]:
    """Meanwhile the caller promises to read no logits, so the loss is fused in eval mode too."""
    outer, _running.is_loss_only = _running.is_loss_only, is_promised
    try:
        yield
    finally:
        _running.is_loss_only = outer


def _run_training(model: Any, original: Any, signature: Signature, args: Any, kwargs: dict[str, Any]) -> Any:
    """A training call with labels."""
    reason, is_compiling = _skip_reason(model, False), torch.compiler.is_compiling()
    if is_compiling and not original.forward.__module__.startswith("transformers."):
        reason = "under torch.compile, lazy logits serve only a forward of transformers' own"
    if reason:
        setattr(model, LAST_CALL, f"unfused: {reason}")
        return _run_plain(model, original, signature, args, kwargs)
    if is_compiling:
        return _run_step(model, original, args, kwargs)
    # Whether only the loss reads the logits shows when the call ends. If not, it must have had its padding.
    while True:
        arguments, had_reader = signature.bind(args, kwargs), model in _logit_readers
        reader = _READS_LOGITS if had_reader or not signature.calls_loss_function else ""
        labels = labels_in(arguments, signature.shifts(model), reader)
        step = functools.partial(_run_step, model, original, args, kwargs)
        output, is_flat = calls.run_outer(model, labels, arguments, step)
        if not is_flat or getattr(model, state.UNPAD, None) or model not in _logit_readers:
            return output
        del output


def _run_plain(model: Any, original: Any, signature: Signature, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or not getattr(model, state.UNPAD, None):
        return original.forward(model, *args, **kwargs)
    return run_unfused(model, original, signature, args, kwargs)


def _run_step(model: Any, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outer, step = _running.step, _Step(model)
    _running.step = step
    try:
        output = original.forward(model, *args, **kwargs)
    finally:
        _running.step = outer
    output = step.without_logits(output, kwargs.get("return_dict") is False or not model.config.return_dict)
    for call in step.head_calls:
        call.compute_if_kept()
    setattr(model, LAST_CALL, step.note())
    if not torch.compiler.is_compiling():
        is_read = not step.is_fused or any(call.used_by for call in step.head_calls)
        (_logit_readers.add if is_read else _logit_readers.discard)(model)
    return output


def is_scored_by_trl(model: Any) -> bool:
    """TRL's trainers wrap `forward`, and in training call only the model's backbone."""

    def is_trls(function: Any) -> bool:
        return getattr(function, "__globals__", {}).get("__name__", "").startswith("trl.")

    return is_trls(inspect.unwrap(model.forward, stop=is_trls))


def _is_causal_model(module: Any) -> bool:
    if not is_whole_model(module) or not module.can_generate():
        return False
    is_decoder = not getattr(module.config, "is_encoder_decoder", False)
    return is_decoder and isinstance(module.get_output_embeddings(), nn.Module)


class LossRule(FusionRule):
    kind = "loss"

    def models_in(self, model: nn.Module) -> list[Any]:
        return list(filter(_is_causal_model, model.modules()))

    def subclass(self, original: Any) -> Subclass:
        signature = Signature(original)
        labels_at = signature.names.index("labels") if "labels" in signature.names else sys.maxsize

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            labels = args[labels_at] if len(args) > labels_at else kwargs.get("labels")
            if (
                labels is None
                or not (self.training or _running.is_loss_only)
                or not hasattr(self, LOSS_RECIPE)
            ):
                return _run_plain(self, original, signature, args, kwargs)
            return _run_training(self, original, signature, args, kwargs)

        def child(self: Any, name: str) -> Any:
            value, step = original.__getattr__(self, name), _running.step
            is_head = step is not None and step.model is self and value is step.head
            return _LazyHead(value, step) if is_head else value

        def loss_function(self: Any) -> Any:
            function, step = stock.fget(self), _running.step
            return step.score if step is not None and function is step.stock_loss else function

        stock = original.loss_function
        getter = {"loss_function": stock.getter(loss_function)} if isinstance(stock, property) else {}
        return wrapping_subclass(original, forward, __getattr__=child, **getter)

    def is_applied(self, module: Any) -> bool:
        return LOSS_RECIPE in vars(module)

    def fuse(self, model: Any, recipe: Recipe) -> None:
        """A model that cannot be subclassed is only marked, so that `report` says why."""
        vars(model)[LOSS_RECIPE] = recipe
        if not self.skip_reason(model):
            self.apply(model, True)

    def undo(self, model: Any) -> bool:
        del vars(model)[LOSS_RECIPE]
        vars(model).pop(LAST_CALL, None)
        return super().undo(model) if kind_of(model) == self.kind else True

    def note(self, model: Any, will_be_gathered: bool) -> str:
        """How a model that the rule `is_applied` to computes its loss."""
        if is_scored_by_trl(model):
            reason = "TRL computes the loss itself"
        elif kind_of(model) != self.kind:
            reason = f"the model {self.skip_reason(model) or 'was not fused when it was converted'}"
        elif not forward_runs(model):
            reason = "the model's forward is patched"
        else:
            reason = _skip_reason(model, will_be_gathered)
        return f"unfused: {reason}" if reason else getattr(model, LAST_CALL) or _NOT_KNOWN
