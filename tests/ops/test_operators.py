"""The operators against what torch asks of them, and their fake kernels against the real ones."""

import copy
import random

import pytest
import torch
from common import EXACT, RECIPES, STATELESS, bits, leaf
from layer_kinds import KINDS, function_of, operands_of
from lone_nodes import normalize
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import transformer_engine_torch as te
from transformer_engine_torch._ops import plan, registry

PLAN_OPERATORS = {"plan_forward", "plan_backward"}


class Recorder(TorchDispatchMode):
    """Collects one call of each of our operators for each plan and set of optional arguments."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace in ("_te", "_te_native"):
            copies = copy.deepcopy(tree_map_only(torch.Tensor, torch.detach, list(args)))
            self.calls.setdefault(
                (op, *[each is None for each in args], str(args[1:][-3:]) if "plan" in str(op) else ""),
                (op, copies),
            )
        return op(*args, **(kwargs or {}))


@pytest.mark.heavy
@pytest.mark.parametrize("traced", [True, False], ids=["functional", "native"])
def test_every_operator_passes_opcheck(device, traced, monkeypatch):
    """On the arguments that the layers really pass. Routing has its own such test."""
    monkeypatch.setattr(registry, "is_traced", lambda: traced)
    monkeypatch.setattr(plan, "count_dispatch_modes", lambda: traced)
    with Recorder() as recorder:
        for kind, recipe in zip(
            KINDS, ["current", "block", "row", "mxfp8", "block", "current", "row"], strict=True
        ):
            leaves, others = operands_of(kind, 40, device)
            function_of(kind, RECIPES[recipe])(*leaves, *others).sum().backward()
        heads, table = leaf((2, 5, 3, 8), device), torch.rand(5, 8, device=device)
        norm = te.NormSpec(leaf((8,), device))
        sum(te.rotary(heads, heads * 2, table, table, q_norm=norm)).sum().backward()
        normalize(heads, norm, heads.dtype).sum().backward()
        target = torch.arange(5, device=device).expand(2, 3, 5).mT
        for reduction in ("mean", "none"):
            te.linear_cross_entropy(heads, leaf((9, 8), device), target, reduction=reduction).sum().backward()
        ones = te.quantize(torch.ones(4, 4, device=device))
        te.gemm(ones, ones.dequantize())
        layer = te.Linear(8, 8, device=device, recipe=te.DelayedScaling(), fuse_wgrad_accumulation=True)
        layer.weight.main_grad = torch.zeros_like(layer.weight)
        layer(leaf((4, 8), device)).sum().backward()
    monkeypatch.undo()
    # opcheck looks for mutation with allclose, which FP8 tensors lack.
    monkeypatch.setattr(torch, "allclose", lambda a, b, **_: torch.equal(bits(a), bits(b)))
    names = {op._opname for op, _ in recorder.calls.values()} - {"send_sizes"}
    assert names == {
        "quantize",
        "dequantize",
        "gemm",
        "loss_forward",
        "loss_backward",
        "loss_backward_wgrad",
        *PLAN_OPERATORS,
        *["plan_forward_no_gemm", "plan_backward_writing"] * traced,
    }
    for op, arguments in recorder.calls.values():
        # Saved buffers have unwritten gaps, so two runs differ. test_compile.py compares what they mean.
        # A native operator that names a plan by its handle is never traced.
        is_compared = "forward" not in op._opname and (traced or "plan" not in op._opname)
        compares = ("test_aot_dispatch_dynamic",) * is_compared
        torch.library.opcheck(op, tuple(arguments), test_utils=("test_schema", "test_faketensor", *compares))


def layout(tensor):
    """With each symbolic size at the value that it stands for. A stride counts only on an axis that steps."""
    if tensor is None:
        return None
    sizes = [int(size) for size in tensor.shape]
    return (
        tensor.dtype,
        sizes,
        [int(step) for step, size in zip(tensor.stride(), sizes, strict=True) if size > 1],
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_symbolic_sizes_are_the_real_ones(kind, seed):
    """The core's saved sizes must be affine for this to hold."""
    rng = random.Random(seed)
    for recipe in [*STATELESS, "exact"]:
        sizes = {"width": rng.randint(2, 400), "inner": rng.randint(2, 400), "matrices": rng.randint(2, 5)}
        leaves, others = operands_of(kind, rng.randint(7, 400), "cpu", **sizes)
        if recipe == "exact":  # Under autocast it saves the weights' copies.
            leaves = [each.detach().float().requires_grad_() for each in leaves]
        for each in rng.sample(leaves, rng.randrange(len(leaves))):
            each.requires_grad_(False)
        with Recorder() as recorder, torch.autocast("cpu", enabled=recipe == "exact"):
            function_of(kind, RECIPES.get(recipe, EXACT))(*leaves, *others).sum().backward()
        calls = [call for call in recorder.calls.values() if call[0]._opname in PLAN_OPERATORS]
        assert len(calls) == 2
        for op, arguments in calls:
            mode = FakeTensorMode(shape_env=ShapeEnv())
            fakes = tree_map_only(torch.Tensor, mode.from_tensor, arguments)
            assert isinstance(fakes[0][-1].shape[0], torch.SymInt)
            with mode:
                promised = op(*fakes)
            assert list(map(layout, promised)) == list(map(layout, op(*arguments)))
