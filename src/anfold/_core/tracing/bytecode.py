"""What a function's code can read from outside itself."""

import dis
import functools
import inspect
from types import CodeType
from typing import Any, NamedTuple


class Chain(NamedTuple):
    """A variable, and the attributes and constant subscripts that follow it: `self.config["scale"]`."""

    scope: str  # "global", "cell" or "argument"
    name: str
    steps: tuple[tuple[bool, Any], ...]  # whether each is an attribute, and its name or key


class Reads(NamedTuple):
    chains: tuple[Chain, ...]
    attributes: frozenset[str]  # read from something that no chain names, such as a local variable
    methods: frozenset[str]  # the same, but called at once
    strings: frozenset[str]
    reflects: bool  # whether it may read all attributes of an object at once


@functools.lru_cache(maxsize=4096)
def reads_of(code: CodeType) -> Reads:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG" or each.is_jump_target]
    count = code.co_argcount + code.co_kwonlyargcount
    count += bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    scopes = dict.fromkeys(code.co_varnames[:count], "argument") | dict.fromkeys(code.co_freevars, "cell")
    rebound = {name for each in instructions if _stores_variable(each) for name in _names(each)}
    chains: dict[Chain, None] = {}
    attributes: set[str] = set()
    methods: set[str] = set()
    place = 0
    while place < len(instructions):
        instruction, place = instructions[place], place + 1
        opname = instruction.opname
        if opname.endswith(("_ATTR", "_METHOD")):
            calls = opname.endswith("_METHOD") or "NULL" in instruction.argrepr
            (methods if calls else attributes).add(instruction.argval)
        elif opname.endswith(("_GLOBAL", "_DEREF")) or "LOAD_FAST" in opname:
            names = _names(instruction)
            for position, name in enumerate(names, 1):
                if scope := "global" if opname.endswith("_GLOBAL") else scopes.get(name):
                    steps: list[tuple[bool, Any]] = []
                    if position == len(names) and name not in rebound:
                        place = _follow(instructions, place, steps)
                    chains[Chain(scope, name, tuple(steps))] = None
    constants = [each for constant in code.co_consts for each in (constant if type(constant) is tuple else [constant])]
    strings = frozenset(constant for constant in constants if isinstance(constant, str))
    if {"getattr", "hasattr"} & set(code.co_names):
        attributes |= strings
    reflects = not {"vars", "__dict__", "asdict", "astuple"}.isdisjoint(code.co_names)
    return Reads(tuple(chains), frozenset(attributes), frozenset(methods), strings, reflects)


def _stores_variable(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith(("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL"))


def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    """Newer interpreters join two loads into one instruction."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _follow(instructions: list[dis.Instruction], place: int, steps: list[tuple[bool, Any]]) -> int:
    """Collect the steps that start at `place`, and say where they end."""
    while not (instruction := instructions[place]).is_jump_target:
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            steps.append((True, instruction.argval))
            place += 1
        elif instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and _is_subscript(instructions[place + 1]):
            steps.append((False, instruction.argval))
            place += 2
        else:
            break
        if instructions[place - 1].opname.startswith("STORE"):
            break
    return place


def _is_subscript(instruction: dis.Instruction) -> bool:
    subscript = instruction.opname in ("BINARY_SUBSCR", "STORE_SUBSCR") or instruction.argrepr == "[]"
    return subscript and not instruction.is_jump_target
