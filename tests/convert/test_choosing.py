"""`skip`, tied weights, and that `convert` changes a model wholly or not at all."""

import copy
import warnings

import pytest
import torch
from stacks import NOT_CALLED_YET, WIDTH, Mlp, convert, converted_names, reasons, stack
from torch import nn

import transformer_engine_torch as te
from transformer_engine_torch._convert import table

LINEAR = next(rule for rule in table.LAYER_RULES if rule.kind == "linear")


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        return x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt() * self.weight


def blocks(device="cpu"):
    return nn.Sequential(*[nn.Sequential(Norm(), Mlp()) for _ in range(2)]).to(device)


def state_of(model):
    return [(type(each), {name: id(value) for name, value in vars(each).items()}) for each in model.modules()]


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ("0", ["1.1.w1", "1.1.w2", "1.1.w3"]),
        ("*.w[12]", ["0.1.w3", "1.1.w3"]),
        (["1.1", "*.w3"], ["0.1.w1", "0.1.w2"]),
        ({"?.1.w1", "0"}, ["1.1.w2", "1.1.w3"]),
    ],
)
@pytest.mark.parametrize("converts_first", [False, True])
@pytest.mark.parametrize("filter_fn", [None, lambda module, name: True])
def test_skip_leaves_or_reverts_what_it_matches(skip, left, converts_first, filter_fn):
    model = convert(blocks()) if converts_first else blocks()
    assert converted_names(convert(model, skip=skip, filter_fn=filter_fn)) == left
    assert all(("matches skip=" in why) == (name not in left) for name, why in reasons(model).items())


@pytest.mark.parametrize("converts_first", [False, True])
def test_a_skipped_block_is_the_original(device, converts_first):
    original, x = blocks(device), torch.randn(5, WIDTH, device=device)
    model = copy.deepcopy(original)
    convert(convert(model) if converts_first else model, skip=iter(["0"]))
    assert [type(each) for each in model[0].modules()] == [type(each) for each in original[0].modules()]
    assert torch.equal(model[0](x), original[0](x))
    assert not torch.equal(model[1](x), original[1](x))


def test_skip_adds_to_the_default_rules_and_takes_any_name_of_a_layer():
    shared = nn.Linear(4, 4)
    model = nn.ModuleDict({"a": shared, "b": shared, "lm_head": nn.Linear(4, 4), "c": nn.Linear(4, 4)})
    assert reasons(convert(model, skip="b")) == {
        "a": "matches skip='b'",
        "lm_head": "output head",
        "c": NOT_CALLED_YET,
    }


def test_a_pattern_need_not_name_torchs_wrappers():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = convert(nn.Sequential(checkpoint_wrapper(Mlp())), skip="0.w1")
    assert [each.converted for each in te.report(model)] == [False, True, True]


def test_a_pattern_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match=r"match no module.*\['w1'\]"):
        assert len(converted_names(convert(stack(), skip=["w1", "0"]))) == 4


@pytest.mark.parametrize("skip", [None, 3, [3], b"0", [["0"]]])
def test_skip_must_hold_strings(skip):
    with pytest.raises(TypeError, match="skip is"):
        convert(stack(), skip=skip)


@pytest.mark.parametrize("rule", [LINEAR, table.FUSION_RULES["parent"], table.FUSION_RULES["norm"]], ids=type)
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("converts_first", [False, True])
def test_a_failure_midway_changes_nothing(monkeypatch, rule, error, converts_first):
    model = convert(blocks(), te.DelayedScaling()) if converts_first else blocks()
    model(torch.randn(3, WIDTH)).sum().backward()
    before, apply = state_of(model), rule.apply

    def apply_and_fail(*arguments):
        apply(*arguments)
        raise error

    monkeypatch.setattr(rule, "apply", apply_and_fail)
    with pytest.raises(error):
        convert(model, te.Float8RowScaling(), skip="0")
    assert state_of(model) == before


def test_a_warning_that_is_an_error_changes_nothing():
    model = blocks()
    before = state_of(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning):
            convert(model, skip="absent")
    assert state_of(model) == before


@pytest.mark.parametrize("tie", ["parameter", "memory", "meta"])
def test_a_layer_that_is_tied_to_an_embedding_is_skipped(tie):
    with torch.device("meta" if tie == "meta" else "cpu"):
        model = nn.ModuleDict(
            {"table": nn.Embedding(8, 8), "body": nn.Linear(8, 8), "output": nn.Linear(8, 8)}
        )
    model.output.weight = nn.Parameter(model.table.weight.data) if tie == "memory" else model.table.weight
    assert reasons(convert(model)) == {"body": NOT_CALLED_YET, "output": "tied to an embedding"}
    assert converted_names(convert(model, filter_fn=lambda module, name: True)) == ["body", "output"]
