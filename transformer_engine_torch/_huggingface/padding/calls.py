"""Running one call of a converted transformers model, and giving its results their padded form."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from .labels import Labels, labels_of_trl
from .layouts import FlatLayout
from .masks import Masks
from .notes import note_of
from .ragged import Flat, Restart
from .reasons import Reasons
from .state import UNPAD, Call, State, running, state_of
from .watch import MASK, POSITIONS, SDPA

Forward = Callable[..., Any]


def has_cache(arguments: dict[str, Any]) -> bool:
    return arguments.get("past_key_values") is not None or arguments.get("cache") is not None


def note_cache(model: nn.Module) -> None:
    state_of(model).note = "not skipped: the call was given a key-value cache"


def _restored(output: Any, layout: FlatLayout) -> Any:
    def router_logits(logits: Any) -> Any:
        is_flat = isinstance(logits, Tensor) and logits.dim() == 2 and len(logits) == layout.count
        return layout.pad(logits[None]).flatten(0, 1) if is_flat else hidden_states(logits)

    def hidden_states(x: Any) -> Any:
        return layout.restore(x) if isinstance(x, Tensor) else x

    if not isinstance(output, sys.modules["transformers.utils"].ModelOutput):
        raise Restart("it does not name its results")
    for name, restore in ("hidden_states", hidden_states), ("router_logits", router_logits):
        if output.get(name) is not None:
            output[name] = tuple(map(restore, output[name]))
    if "last_hidden_state" in output:
        output["last_hidden_state"] = layout.restore(output["last_hidden_state"])
    return output


def _run_watched(masks: Masks, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    watch, model = masks.watch, masks.model
    for tensor, origin in (masks.mask, MASK), (masks.positions, POSITIONS):
        if type(tensor) is Tensor:
            watch.follow(tensor, origin)
    watch.start(masks, model.config._attn_implementation == SDPA)
    try:
        output = forward(model, *args, **kwargs)
    finally:
        watch.stop()
    if masks.is_first is not None:
        raise Restart("it looks for packed sequences, but builds no mask of transformers' for them")
    if masks.batch is not None:
        masks.batch.close()
    return output


def _is_ours(error: Exception, masks: Masks) -> bool:
    """Whether a lazy mask or a flat tensor may have caused it. A checkpoint raises to stop early."""
    is_foreign = isinstance(error, torch.OutOfMemoryError) or type(error).__module__ == checkpoint.__name__
    return isinstance(error, Restart) or (masks.batch is not None and not is_foreign)


def _try_ragged(masks: Masks, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    reasons, model = masks.reasons, masks.model
    wants_tuple = kwargs.get("return_dict", model.config.return_dict) is False and masks.mask is not None
    output = _run_watched(masks, forward, args, kwargs | {"return_dict": True} if wants_tuple else kwargs)
    if isinstance(batch := masks.batch, Flat) and batch.ragged_blocks:
        if batch.skip_reason:
            reasons.state.flat_skip_reason = batch.skip_reason
            if reasons.may_restart:
                raise Restart(batch.skip_reason)
        output, reasons.call.flat = _restored(output, batch.layout), batch.layout
        reasons.state.has_run_flat = not batch.skip_reason
    return output.to_tuple() if wants_tuple and hasattr(output, "to_tuple") else output


def _note_call(masks: Masks, arguments: dict[str, Any]) -> None:
    state, model = masks.reasons.state, masks.model
    if masks.mask is None and masks.positions is None:
        use_cache = arguments.get("use_cache")
        makes_cache = getattr(model.config, "use_cache", False) if use_cache is None else use_cache
        state.skips_check = masks.watch.has_answered or (makes_cache and state.skips_check)
        state.makes_ranges = masks.watch.has_answered
    elif not masks.watch.has_seen_builder and masks.mask is not None:
        masks.has_padding = True
        masks.decline(masks.reasons.not_ragged() or "its mask is not built by transformers from a 2-D one")
    state.note = note_of(masks)


def _ones_for_graph(arguments: dict[str, Any], state: State) -> Tensor | None:
    """Given a mask, transformers does not look for packing. While capturing, it would always find some."""
    x = next(
        (arguments[name] for name in ("input_ids", "inputs_embeds") if arguments.get(name) is not None), None
    )
    is_bare = arguments.get("attention_mask") is None and arguments.get("position_ids") is None
    if not (
        is_bare
        and state.makes_ranges
        and x is not None
        and sys.modules["transformers.masking_utils"].is_tracing()
    ):
        return None
    return torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)


def run_backbone(
    model: Any, forward: Forward, arguments: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A call of a model that builds masks for its own blocks. `arguments` has all of them by name."""
    state, call = state_of(model), running.call
    if call is None:
        is_ragged = arguments.get("attention_mask") is not None and model.training
        call = Call(labels_of_trl() if is_ragged else None)
    if model.config._attn_implementation == SDPA:
        call.read(arguments)
    ones = _ones_for_graph(arguments, state) if len(args) <= 1 else None
    given = {} if ones is None else {"attention_mask": ones}
    masks = Masks(model, arguments | given, call.copies, Reasons(model, arguments, call, state))
    masks.ones, reason = ones, None
    if call.copies.pending is not None:
        masks.reasons.look_ahead()
    try:
        output = _try_ragged(masks, forward, args, kwargs | given)
    except Exception as error:
        if not _is_ours(error, masks):
            raise
        reason = str(error) if isinstance(error, Restart) else f"its own code raised {error!r}"
    if reason is not None:  # Outside the handler, which would keep the failed call's tensors alive.
        output = forward(model, *args, **kwargs)
        masks.decline(reason)
        if isinstance(masks.batch, Flat):
            state.flat_skip_reason = reason
        else:
            state.skip_reason = reason
    _note_call(masks, arguments)
    return output


def run_outer(
    model: Any, labels: Labels | None, arguments: dict[str, Any], forward: Callable[[], Any]
) -> tuple[Any, bool]:
    """A call of a model with a head, whose backbone must know its labels; and whether it ran flat."""
    outer, call = running.call, Call(labels)
    if labels is not None and not has_cache(arguments) and (not labels.reader or getattr(model, UNPAD, None)):
        call.read(arguments)
    running.call = call
    try:
        output = forward()
    finally:
        running.call = outer
    if outer is not None:
        outer.flat = call.flat
    return (output, False) if call.flat is None else (_with_zero_logits(model, output, call.flat), True)


def _with_zero_logits(model: Any, output: Any, layout: FlatLayout) -> Any:
    """A head without a bias has made zeros already."""
    if getattr(model.get_output_embeddings(), "bias", True) is None:
        return output

    def restored(value: Any) -> Any:
        return layout.restore(value) if type(value) is Tensor and value.dim() == 3 else value

    if type(output) is tuple:
        return tuple(map(restored, output))
    if isinstance(output, dict) and output.get("logits") is not None:
        output["logits"] = restored(output["logits"])
    return output
