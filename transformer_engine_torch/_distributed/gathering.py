"""FSDP2's all-gather in FP8. Each rank quantizes its shard, to the bytes that the whole weight would get."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from .._base.formats import E8M0, Cast, block_count
from .._base.torch_internals import ShardedParameter, backward_pass
from .._ops.quantize import quantize_into, scale_layout
from .._weights.scaled import SIDE, ScaledWeight, shared_cast

_HOOKS = ("fsdp_pre_all_gather", "fsdp_post_all_gather")


def recipe_skip_reason(casts: Sequence[Cast]) -> str:
    """Why a weight's codes cannot serve both of its GEMMs under these casts, or ""."""
    cast = casts[3]
    is_square = cast.rows == cast.columns and cast.rows in (0, SIDE)
    fits = cast.dtype is not None and shared_cast(casts) is not None and is_square and cast.kind != E8M0
    return "" if fits else "its recipe has neither one scale nor 128x128 blocks for the weight"


def shard_skip_reason(parameter: ShardedParameter, shape: torch.Size, ranks: int, cast: Cast) -> str:
    """Why a rank cannot quantize its shard and send the scales with it, or ""."""
    if why := parameter.skip_reason():
        return f"its weight {why}"
    if len(shape) == 3:  # FSDP2 can pad only tensors of the shard's own shape.
        return f"{shape[0]} experts do not divide among {ranks} ranks" if shape[0] % ranks else ""
    if cast.rows and shape[0] % (ranks * cast.rows):
        return f"{shape[0]} rows do not divide among {ranks} ranks in whole blocks"
    return ""


@dataclass(eq=False)
class Member:
    """A weight that is gathered in FP8. Those of one `team` are one GEMM, and share one scale."""

    parameter: ShardedParameter
    recipe: Any
    team: int
    gathering: "Gathering"
    # Set unless it is gathered with the codes. Never freed: one stream writes it, and another reads it.
    scale: Tensor | None = None

    @property
    def cast(self) -> Cast:
        return self.recipe._casts[3]

    @property
    def has_one_scale(self) -> bool:
        return not self.cast.rows and self.parameter.local().dim() == 2

    def local_amax(self) -> Tensor:
        shard = self.parameter.local()
        amax = torch.linalg.vector_norm(shard, torch.inf) if shard.numel() else shard.new_zeros(())
        return amax.to(self.parameter.gathered_dtype()).float()

    def fsdp_pre_all_gather(
        self, mesh: Any, shape: torch.Size, strides: Any, module: Any, policy: Any
    ) -> Any:
        if self.parameter.module.recipe != self.recipe:
            raise RuntimeError("a layer's recipe has changed since te.gather_in_fp8; call that again")
        shard = self.parameter.local().to(self.parameter.gathered_dtype())
        if missing := block_count(shape[0], mesh.size()) - len(shard):
            shard = functional.pad(shard, (0, 0, 0, missing))
        codes = shard.new_empty(shard.shape, dtype=self.cast.dtype)
        scale = self._new_scale(shard) if self.scale is None else self.scale
        amax = self.gathering.amax_of(self, mesh) if self.has_one_scale else None
        quantize_into(codes, self._unpadded(scale, shape), shard, self.cast, amax)
        if self.has_one_scale or mesh.size() == 1:  # On one rank, torch 2.11 passes on only the first tensor.
            self.scale = scale
            return (codes.view(torch.uint8),), shape
        return (codes.view(torch.uint8), scale), shape

    def _new_scale(self, shard: Tensor) -> Tensor:
        down, across = (block_count(size, self.cast.rows) for size in shard.shape[-2:])
        _, pitch = scale_layout(across, self.cast.rows, self.cast.columns)
        return shard.new_zeros((*shard.shape[:-2], down, pitch), dtype=torch.float32)

    def _unpadded(self, scale: Tensor, shape: torch.Size) -> Tensor:
        return scale[..., : block_count(shape[-1], self.cast.columns)]

    def fsdp_post_all_gather(
        self, gathered: Any, shape: torch.Size, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        """FSDP2 refills the same memory each time."""
        if out is not None:
            return None
        codes = gathered[0][: shape[0]].view(self.cast.dtype)
        scale = self._unpadded(gathered[1] if self.scale is None else self.scale, shape)
        return ScaledWeight(codes, scale, dtype, (*self.cast, self.team)), ()


@dataclass(eq=False)
class Gathering:
    """Those of the parameters in one all-gather that travel in FP8, in its order."""

    owner: Any  # A module that was given to `fully_shard`.
    members: list[Member] = field(default_factory=list)
    _amaxes: dict[int, Tensor] = field(default_factory=dict)  # By team.

    def amax_of(self, member: Member, mesh: Any) -> Tensor:
        """Measured for each gather, so never stale. Backward has forward's weights, and takes its amaxes."""
        is_first = member is next(other for other in self.members if other.has_one_scale)
        if is_first and (backward_pass() < 0 or not self._amaxes):
            self._measure(mesh)
        return self._amaxes[member.team]

    def _measure(self, mesh: Any) -> None:
        teams: dict[int, list[Tensor]] = {}
        for member in self.members:
            if member.has_one_scale:
                teams.setdefault(member.team, []).append(member.local_amax())
        amaxes = torch.stack(
            [torch.stack(team).max() if len(team) > 1 else team[0] for team in teams.values()]
        ).abs()
        # As integers, magnitudes keep their order, and a NaN wins on every back end.
        distributed.all_reduce(amaxes.view(torch.int32), distributed.ReduceOp.MAX, mesh.get_group())
        self._amaxes = dict(zip(teams, amaxes.split(1), strict=True))

    def check_at_rest(self) -> None:
        if any(member.parameter.holds_gradient() for member in self.members):
            raise RuntimeError(
                "FSDP2 holds gradients that it has not reduced; finish accumulating them first"
            )

    def start(self) -> None:
        self.owner.reshard()
        for member in self.members:
            member.parameter.gather_with({name: getattr(member, name) for name in _HOOKS})

    def stop(self) -> None:
        self.owner.reshard()
        for member in self.members:
            member.parameter.gather_with({})
