"""RMS and layer norms over the last axis."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._ops.description import NORM_KINDS
from .probes import agrees, normal

_TORCH_KERNELS = {"rms_norm", "layer_norm"}
_CASTS = {"to", "type", "type_as"}

Parameters = dict[str, Tensor]
Run = Callable[[Tensor, Parameters], Tensor]


class NormForm(NamedTuple):
    gain: str | None  # The module's attributes.
    shift: str | None
    kind: int
    epsilon: float
    offset: float
    width: int | None  # None if it takes any.
    # Its result's dtype where the parameters have another than the input: "input", "promoted" or unknown.
    mixed: str | None = None
    is_one_kernel: bool = False
    ignores_autocast: bool = False


def _formula(form: NormForm, x: Tensor, parameters: Parameters) -> Tensor:
    x = x.double()
    centred = x - x.mean(-1, keepdim=True) if NORM_KINDS[form.kind] == "layer" else x
    y = centred / (centred.square().mean(-1, keepdim=True) + form.epsilon).sqrt()
    y = y if form.gain is None else y * (parameters[form.gain].double() + form.offset)
    return y if form.shift is None else y + parameters[form.shift].double()


def _forms(names: list[str], numbers: set[float], width: int | None) -> Iterator[NormForm]:
    roles = set(itertools.permutations([*names, None, None][:2]))
    epsilons = sorted(each for each in {*numbers, torch.finfo(torch.float32).eps} if 0 < each <= 1)
    for (gain, shift), kind, epsilon in itertools.product(roles, (1, 2), epsilons):
        for offset in (0.0, 1.0) if gain else (0.0,):
            yield NormForm(gain, shift, kind, epsilon, offset, width)


def _rows(width: int) -> Tensor:
    """From far below the root of any epsilon to far above, with a mean."""
    return (normal(14, width) + 0.5) * torch.logspace(-10, 3, 14, dtype=torch.float32)[:, None]


def _result_type(
    run: Run, form: NormForm, parameters: Parameters, *dtypes: torch.dtype
) -> torch.dtype | None:
    """Given those of the input and of the parameters. None if it then computes something else."""
    x = _rows(form.width or 16).to(dtypes[0])
    cast = {name: each.to(dtypes[1]) for name, each in parameters.items()}
    try:
        y = run(x, cast)
    except RuntimeError:
        return None
    return y.dtype if agrees(y, _formula(form, x, cast), 0.1) else None


def _with_types(run: Run, form: NormForm, parameters: Parameters, steps: set[str]) -> NormForm | None:
    narrow, wide = torch.bfloat16, torch.float32
    if _result_type(run, form, parameters, narrow, narrow) != narrow:
        return None
    if steps & _TORCH_KERNELS:
        return form._replace(is_one_kernel=True)
    results = tuple(_result_type(run, form, parameters, *each) for each in ((narrow, wide), (wide, narrow)))
    mixed = "input" if results == (narrow, wide) else "promoted" if results == (wide, wide) else None
    return form._replace(mixed=mixed, ignores_autocast=bool(steps & _CASTS))


def prove_norm(
    run: Run, names: list[str], width: int | None, numbers: set[float], steps: set[str]
) -> NormForm | None:
    """`names` are those of the module's tensors, and one of `numbers` may be the epsilon."""
    parameters = {name: normal(width or 0, seed=1 + index) for index, name in enumerate(names)}
    forms = list(_forms(names, numbers, width)) if len(names) <= 2 else []
    for x in _rows(width or 24), _rows(width or 70).view(1, 2, 7, -1):
        given = x.clone(), {name: each.clone() for name, each in parameters.items()}
        y = run(*given)
        if not torch.equal(given[0], x) or not all(torch.equal(given[1][n], parameters[n]) for n in names):
            return None
        forms = [form for form in forms if agrees(y, _formula(form, x, parameters), 1e-4)]
    return _with_types(run, forms[0], parameters, steps) if forms else None
