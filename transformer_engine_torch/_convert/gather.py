"""Choosing the weights that FSDP2 gathers in FP8; docs/distributed.md describes it."""

import contextlib
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch import nn

from .._base.torch_internals import ShardedParameter, fsdp_groups
from .._distributed.fsdp import is_fully_sharded
from .._distributed.gathering import Gathering, Member, recipe_skip_reason, shard_skip_reason
from .blocks import hooked_part
from .candidates import (
    Candidate,
    candidates,
    check_model,
    count_holders,
    fp8_skip_reason,
    memory_of,
    parent_of,
    sibling_groups,
    training_recipe,
)
from .conventions import ADAPTER_SUFFIX, may_read_weight
from .frozen_state import is_frozen
from .last_call import last_runs

Model = TypeVar("Model", bound=nn.Module)
Teams = dict[int, tuple[int, ...]]

_STATE = "_te_gathered"  # On a layer: its `Member`s, or why it has none.
_OUTPUT_NAME = re.compile(
    rf"(^|\.)(w?o|w2|fc2|dense|(c_)?proj|(o|down|(to_)?out)(put)?(_\w+)?)({ADAPTER_SUFFIX})?$"
)


def _may_merge(candidate: Candidate) -> bool:
    parent = parent_of(candidate)
    return not (candidate.rule.fusion_skip_reason(candidate.layer) or parent is None or hooked_part(parent))


def _expected_teams(layers: list[Candidate]) -> Teams:
    """Before a call: siblings, less those whose name says that they take another's output."""
    teams: Teams = {}
    for group in sibling_groups(filter(_may_merge, layers)):
        team = tuple(id(sibling.layer) for sibling in group if not _OUTPUT_NAME.search(sibling.names[0]))
        teams.update(dict.fromkeys(team, team))
    return teams


def _teams(model: nn.Module, layers: list[Candidate]) -> Teams:
    """By layer id, the layers that are one GEMM with it."""
    teams = _expected_teams(layers)
    for key, run in last_runs(layers).items():
        if run.note is not None and run.note.is_called:
            teams[key] = tuple(map(id, run.merged_layers(model))) or (key,)
    return teams


def _weights_by_layer(
    group: list[ShardedParameter], layers: dict[int, Candidate]
) -> dict[int, list[ShardedParameter]]:
    found: dict[int, list[ShardedParameter]] = {}
    for parameter in group:
        if id(parameter.module) in layers and parameter.name in layers[id(parameter.module)].matrix_names():
            found.setdefault(id(parameter.module), []).append(parameter)
    return found


def _skip_reasons(
    candidate: Candidate, parameters: list[ShardedParameter], holders: Counter[object]
) -> Iterator[str]:
    layer: Any = candidate.layer
    is_read = any(chain and may_read_weight(chain[-1]) for chain in candidate.ancestors)
    if is_read or not candidate.rule.takes_codes:
        yield "its weight is read outside its GEMMs"
    yield "it has fuse_wgrad_accumulation" if getattr(layer, "fuse_wgrad_accumulation", False) else ""
    yield recipe_skip_reason(training_recipe(candidate)._casts)
    for parameter in parameters:
        weight = getattr(layer, parameter.name)
        yield "its weight is tied" if holders[memory_of(weight)] > 1 else ""
        yield shard_skip_reason(parameter, weight.shape, weight.device_mesh.size(-1), layer.recipe._casts[3])


def _plan(
    owner: nn.Module,
    group: list[ShardedParameter],
    layers: dict[int, Candidate],
    teams: Teams,
    holders: Counter[object],
) -> dict[int, list[Member] | str]:
    """By layer id. The layers of one GEMM travel alike, or they could not stay one."""
    weights, gathering = _weights_by_layer(group, layers), Gathering(owner)
    reasons = {
        key: next(filter(None, _skip_reasons(layers[key], parameters, holders)), "")
        for key, parameters in weights.items()
    }
    numbers = {key: number for number, key in enumerate(weights)}
    planned: dict[int, list[Member] | str] = {}
    for key, parameters in weights.items():
        team = teams.get(key, (key,))
        if reasons[key] or any(reasons.get(other, True) for other in team):
            planned[key] = reasons[key] or "a weight that is merged with it is not"
            continue
        planned[key] = [
            Member(weight, layers[key].layer.recipe, numbers[team[0]], gathering) for weight in parameters
        ]
        gathering.members += planned[key]  # type: ignore[arg-type]
    return planned


def _members(layer: nn.Module) -> list[Member]:
    state = vars(layer).get(_STATE, "")
    return [] if isinstance(state, str) else state


def _at_rest(modules: Iterable[nn.Module]) -> list[Gathering]:
    """The gatherings that these modules are in. It raises unless all can be stopped."""
    found = list(dict.fromkeys(member.gathering for module in modules for member in _members(module)))
    for gathering in found:
        gathering.check_at_rest()
    return found


def _end(gatherings: list[Gathering], modules: Iterable[nn.Module]) -> None:
    for gathering in gatherings:
        gathering.stop()
    layers = [member.parameter.module for gathering in gatherings for member in gathering.members]
    for module in (*modules, *layers):
        vars(module).pop(_STATE, None)


@contextlib.contextmanager
def ending_gathering(model: nn.Module, warns: bool) -> Iterator[None]:
    """Stops gathering in FP8 once the body has succeeded: the bytes depend on recipes and fusions."""
    running = _at_rest(model.modules())
    yield
    _end(running, model.modules())
    if running and warns:
        warnings.warn("weights are no longer gathered in FP8; call te.gather_in_fp8 again", stacklevel=4)


@contextlib.contextmanager
def paused_gathering(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for gathering in _at_rest(model.modules()):
            gathering.stop()
            stack.callback(gathering.start)
        yield


def is_gathered(layer: nn.Module) -> bool:
    return bool(_members(layer))


def gathering_note(layer: nn.Module) -> str:
    state = vars(layer).get(_STATE, "")
    if isinstance(state, str):
        return state and f"not gathered in FP8: {state}"
    return "gathered in FP8"


def gather_in_fp8(model: Model) -> Model:
    """Makes FSDP2 gather the weights of converted layers as FP8 with their scales, in place.

    Call it after `convert` and `fully_shard`, on every rank. Parameters, gradients and checkpoints are as
    without it, and so are results, except that token scaling gives a gathered weight one scale. `report` says
    which layers are gathered in FP8, and why others are not.
    """
    check_model(model)
    owners: list[Any] = [module for module in model.modules() if is_fully_sharded(type(module))]
    if not owners:
        raise ValueError(f"nothing in the {type(model).__name__} is sharded; call fully_shard first")
    running = _at_rest(model.modules())
    for owner in owners:
        owner.reshard()
    converted = [layer for layer in candidates(model) if layer.converted and not fp8_skip_reason(layer)]
    layers = {id(layer.layer): layer for layer in converted if not is_frozen(layer.layer)}
    teams, holders = _teams(model, converted), count_holders(model)
    planned: dict[int, list[Member] | str] = dict.fromkeys(
        layers, "its weight is tied, parametrized or not sharded"
    )
    for owner in owners:
        for group in fsdp_groups(owner):
            planned.update(_plan(owner, group, layers, teams, holders))
    starting = list(
        dict.fromkeys(members[0].gathering for members in planned.values() if not isinstance(members, str))
    )
    for started in starting:
        started.check_at_rest()
    _end(running, model.modules())
    for key, state in planned.items():
        vars(layers[key].layer)[_STATE] = state
    for started in starting:
        started.start()
    if not starting and (layers or not converted):
        warnings.warn(
            "te.gather_in_fp8 found no weight to gather in FP8; print(te.report(model)) says why",
            stacklevel=2,
        )
    return model
