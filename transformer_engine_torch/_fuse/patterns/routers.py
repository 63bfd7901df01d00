"""Recognising a router or a narrow gate: few outputs, each of which decides much about its token."""

from torch.fx import Node

from ..graphs import cast_source, is_same, name_of, value_of, walk

_CHOOSING = {"topk", "argmax", "sort", "argsort"}
_SQUASHING = {"sigmoid", "softplus", "softmax", "log_softmax", "logsigmoid", "log_sigmoid", "exp"}
_ARITHMETIC = {"add", "sub", "mul", "div"}
_PASSING = _SQUASHING | {"neg", "tanh", "sqrt", "masked_fill", "clone", "detach", "contiguous", "transpose"}
_PASSING |= {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "getitem", "chunk", "split"}
_INPUTS_OF_A_GATE = 16  # At the least, for each of its outputs. It has about one output for each head.


def _passes_on(node: Node, user: Node) -> bool:
    """Whether the user keeps these values apart, and does not spread them over a larger tensor."""
    if name_of(user) in _ARITHMETIC:
        return is_same(value_of(user).numel(), value_of(node).numel())
    return name_of(user) in _PASSING or cast_source(user) is not None


def is_gate(mark: Node) -> bool:
    """Whether a narrowing layer's outputs are ranked, or a far narrower one's are squashed."""
    outputs, inputs = map(int, value_of(mark.args[1]).shape)
    if outputs >= inputs:
        return False
    reached = walk([mark], lambda node: [user for user in node.users if _passes_on(node, user)])
    uses = {name_of(user) for node in reached for user in node.users}
    return bool(uses & _CHOOSING or (uses & _SQUASHING and _INPUTS_OF_A_GATE * outputs <= inputs))
