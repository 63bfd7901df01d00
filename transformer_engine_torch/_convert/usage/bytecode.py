"""Following objects through one function's bytecode, which needs no source.

Only loads, stores, items and calls are understood. Whatever any other instruction consumes is handed on to
code unknown, so an unfamiliar version of Python errs towards "it may be called".
"""

import dis
import heapq
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

Value = tuple[Any, ...]  # The objects that it may be, or may hold if the code has packed them.

UNKNOWN = object()
ANYTHING: Value = (UNKNOWN,)
_NULL: Value = (object(),)  # What Python pushes beside a callee.

_IDLE = ("NOP", "RESUME", "EXTENDED_ARG", "PRECALL", "TO_BOOL", "NOT_TAKEN", "MAKE_CELL", "COPY_FREE_VARS")
_KEEPS_TOP = ("GET_ITER", "LIST_TO_TUPLE", "CALL_INTRINSIC_1")
_PACKS = ("BUILD_TUPLE", "BUILD_LIST", "LIST_EXTEND", "LIST_APPEND")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION", "CALL_METHOD", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_LEAPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD_NO_INTERRUPT")

_decoded: weakref.WeakKeyDictionary[FunctionType, dict[CodeType, list[dis.Instruction]]]
_decoded = weakref.WeakKeyDictionary()


def either(values: Iterable[Value]) -> Value:
    return tuple({id(each): each for value in values for each in value}.values()) or ANYTHING


class Follower(ABC):
    """Gives the instructions their meaning."""

    @abstractmethod
    def attribute(self, owner: Any, name: str) -> Value: ...

    @abstractmethod
    def items(self, container: Any, index: Value = ANYTHING) -> Value: ...

    @abstractmethod
    def call(self, callee: Any, args: list[Value], keywords: dict[str, Value]) -> Value: ...

    @abstractmethod
    def hand_on(self, value: Value, is_product: bool = False) -> None: ...

    @abstractmethod
    def compare(self, value: Value) -> None:
        """It is tested with `is`."""

    @abstractmethod
    def parent_of(self, cls: Value, instance: Value) -> Value:
        """What `super` gives."""


def _effect(step: dis.Instruction, jump: bool | None = None) -> int:
    return dis.stack_effect(step.opcode, step.arg, jump=jump)


class Frame:
    """One call. Each instruction is visited once, and a variable may be anything that was stored in it."""

    def __init__(
        self, follower: Follower, function: FunctionType, code: CodeType, variables: dict[str, Value]
    ) -> None:
        self.follower, self.function, self.code, self.variables = follower, function, code, variables
        known = _decoded.setdefault(function, {})
        self.steps = known.get(code) or known.setdefault(code, list(dis.get_instructions(code)))
        self.stack: list[Value] = []
        self.keywords: tuple[str, ...] = ()
        self.results: list[Value] = []

    def run(self) -> Value:
        """What the function may return. Its inner functions count as called."""
        places = {step.offset: index for index, step in enumerate(self.steps)}
        pending = [0, *(index for index, step in enumerate(self.steps) if step.opname == "PUSH_EXC_INFO")]
        stacks: dict[int, list[Value]] = {index: [] for index in pending}
        while pending:
            index = heapq.heappop(pending)
            self.stack = list(stacks[index])
            for place, stack in self._successors(index, places):
                if place not in stacks:
                    heapq.heappush(pending, place)
                elif len(stack) == len(stacks[place]):
                    stack = [
                        a if a is b else either((a, b)) for a, b in zip(stack, stacks[place], strict=True)
                    ]
                stacks[place] = stack
        for inner in self.code.co_consts:
            if isinstance(inner, CodeType):
                cells = {name: self.variables.get(name, ANYTHING) for name in inner.co_freevars}
                self.follower.hand_on(Frame(self.follower, self.function, inner, cells).run())
        return either(self.results)

    def _pop(self, count: int) -> list[Value]:
        return [self.stack.pop() if self.stack else ANYTHING for _ in range(count)][::-1]

    def _successors(self, index: int, places: dict[int, int]) -> list[tuple[int, list[Value]]]:
        step = self.steps[index]
        if step.opname in _ENDS:
            self.results += self._pop(1) if step.opname == "RETURN_VALUE" else [ANYTHING]
            return []
        if step.opcode not in dis.hasjrel and step.opcode not in dis.hasjabs:
            self._perform(step, self.steps[index - 1])
            return [(index + 1, self.stack)] if index + 1 < len(self.steps) else []
        top, ways = self.stack[-1] if self.stack else ANYTHING, [True, False]
        if step.opname in _LEAPS:
            ways = [True]
        elif step.opname.endswith(("IF_TRUE", "IF_FALSE")) and len(top) == 1 and isinstance(top[0], bool):
            ways = [top[0] == step.opname.endswith("TRUE")]
        pushed = either(map(self.follower.items, top)) if step.opname == "FOR_ITER" else ANYTHING
        return [
            (places[step.argval] if jumps else index + 1, self._resized(_effect(step, jumps), pushed))
            for jumps in ways
        ]

    def _resized(self, effect: int, pushed: Value) -> list[Value]:
        return self.stack[: max(0, len(self.stack) + effect)] + [pushed] * effect

    def _perform(self, step: dis.Instruction, previous: dis.Instruction) -> None:
        name, follower = step.opname, self.follower
        if name in _IDLE or name in _KEEPS_TOP:
            return
        effect = _effect(step) + (_effect(previous) if previous.opname == "PRECALL" else 0)
        if name.startswith(("LOAD_FAST", "STORE_FAST", "LOAD_DEREF", "STORE_DEREF")):
            self._move_variables(step)
        elif name.startswith("LOAD_") or name == "PUSH_NULL":
            value = self._loaded(step)
            self.stack += [_NULL, value] if self._loads_callee(step, effect) else [value]
        elif name == "KW_NAMES":
            self.keywords = self.code.co_consts[step.arg or 0]
        elif name in _CALLS:
            self.stack.append(self._call(name, [each for each in self._pop(1 - effect) if each is not _NULL]))
        elif name == "BINARY_SUBSCR" or (name, step.argrepr) == ("BINARY_OP", "[]"):
            containers, index = self._pop(2)
            self.stack.append(either(follower.items(each, index) for each in containers))
        elif name in _PACKS:
            self.stack.append(either(self._pop(1 - effect)))
        elif name == "UNPACK_SEQUENCE":
            self.stack += [either(map(follower.items, self._pop(1)[0]))] * (1 + effect)
        elif name == "IS_OP":
            follower.compare(either(self._pop(2)))
            self.stack.append(ANYTHING)
        elif name in ("POP_TOP", "END_FOR", "POP_ITER"):
            self._pop(-effect)
        elif name.startswith(("FORMAT_", "CONVERT_VALUE")):
            self._pop(1 - effect)
            self.stack.append(ANYTHING)
        elif name in ("COPY", "SWAP") and len(self.stack) >= step.argval:
            chosen, top = self.stack[-step.argval], self.stack[-1]
            self.stack[-step.argval], self.stack[-1] = (top, chosen) if name == "SWAP" else (chosen, top)
            self.stack += [chosen] * effect
        else:
            is_product = name == "BINARY_MATRIX_MULTIPLY" or step.argrepr == "@"
            follower.hand_on(either(self._pop(max(1 - effect, 0))), is_product)
            self.stack += [ANYTHING] * max(effect, 1)

    def _move_variables(self, step: dis.Instruction) -> None:
        """Newer Pythons join two of these in one instruction."""
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        verbs = [word for word in step.opname.split("_") if word in ("LOAD", "STORE")]
        for verb, name in zip(verbs, names, strict=True):
            if verb == "LOAD":
                self.stack.append(self.variables.get(name, ANYTHING))
            else:
                self.variables[name] = either([self.variables.get(name, ANYTHING), *self._pop(1)])

    def _loads_callee(self, step: dis.Instruction, effect: int) -> bool:
        consumed = {"LOAD_ATTR": 1, "LOAD_METHOD": 1, "LOAD_SUPER_ATTR": 3, "LOAD_SPECIAL": 1}
        return effect + consumed.get(step.opname, 0) == 2

    def _loaded(self, step: dis.Instruction) -> Value:
        if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            return (step.argval,)
        if step.opname == "LOAD_GLOBAL":
            scopes = self.function.__globals__, self.function.__builtins__  # type: ignore[attr-defined]
            return (next((each[step.argval] for each in scopes if step.argval in each), UNKNOWN),)
        if step.opname == "LOAD_SUPER_ATTR":
            owners = self.follower.parent_of(*self._pop(3)[1:])
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SPECIAL"):
            owners = self._pop(1)[0]
        else:
            return _NULL if step.opname == "PUSH_NULL" else ANYTHING
        return either(self.follower.attribute(each, str(step.argval)) for each in owners)

    def _call(self, name: str, operands: list[Value]) -> Value:
        callees, *args = operands or [ANYTHING]
        names, self.keywords = self.keywords, ()
        if name.endswith("_KW"):
            names = args.pop()[0]
        elif name == "CALL_FUNCTION_EX":  # Its arguments are packed. A module among them is mostly the first.
            self.follower.hand_on(either(args))
            args = args[:1]
        if callees[0] is super:
            own = [self.variables.get(each, ANYTHING) for each in ("__class__", *self.code.co_varnames[:1])]
            return self.follower.parent_of(*[*args, *own, ANYTHING][:2])
        names = names if isinstance(names, tuple) and len(names) <= len(args) else ()
        count = len(args) - len(names)
        keywords = dict(zip(names, args[count:], strict=True))
        return either(self.follower.call(each, args[:count], keywords) for each in callees)
