"""What a function's code can read from outside itself."""

import dis
import functools
import inspect
import itertools
from types import CodeType
from typing import Any, NamedTuple

_BY_NAME = frozenset({"getattr", "hasattr", "setattr", "delattr", "attrgetter"})
_JOINING = ("FORMAT", "BINARY_OP", "LOAD_METHOD")
_ALL_AT_ONCE = frozenset({"vars", "__dict__", "asdict", "astuple"})


class Chain(NamedTuple):
    """A variable, and the attributes and constant subscripts that follow it: `self.config["scale"]`."""

    scope: str  # "global", "cell" or "argument"
    name: str
    steps: tuple[tuple[bool, Any], ...]  # whether each is an attribute, and its name or key
    reflected: bool = False  # any attribute of the object at its end may be read


class Reads(NamedTuple):
    chains: tuple[Chain, ...]
    attributes: frozenset[str]  # read from something that no chain names, such as a local variable
    methods: frozenset[str]  # the same, but called at once
    optional: frozenset[str]  # attributes that it looks for, and may not find
    strings: frozenset[str]
    imports: frozenset[str]  # with leading dots if they are relative
    compares: bool  # whether it asks which object something is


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
    imports: set[str] = set()
    reflects = not _ALL_AT_ONCE.isdisjoint(code.co_names) or any(each.opname == "MATCH_CLASS" for each in instructions)
    place = 0
    while place < len(instructions):
        instruction, place = instructions[place], place + 1
        opname = instruction.opname
        if opname.endswith(("_ATTR", "_METHOD")):
            calls = opname.endswith("_METHOD") or "NULL" in instruction.argrepr
            (methods if calls else attributes).add(instruction.argval)
        elif opname == "IMPORT_FROM":
            attributes.add(instruction.argval)
        elif opname == "IMPORT_NAME":
            dots = "." * (instructions[place - 3].argval or 0)
            imports.update([dots + instruction.argval, dots + instruction.argval.partition(".")[0]])
        elif opname.endswith(("_GLOBAL", "_DEREF")) or "LOAD_FAST" in opname:
            names, before = _names(instruction), instructions[place - 2]
            by_name = before.opname == "LOAD_GLOBAL" and before.argval in _BY_NAME
            for position, name in enumerate(names, 1):
                if scope := "global" if opname.endswith("_GLOBAL") else scopes.get(name):
                    steps: list[tuple[bool, Any]] = []
                    if position == len(names) and name not in rebound:
                        place = _follow(instructions, place, steps)
                    computed = by_name and (position < len(names) or not _is_literal_name(instructions, place))
                    chains[Chain(scope, name, tuple(steps), reflects or computed)] = None
    constants = [each for constant in code.co_consts for each in (constant if type(constant) is tuple else [constant])]
    strings = frozenset(constant for constant in constants if isinstance(constant, str))
    identifiers = frozenset(filter(str.isidentifier, strings))
    optional = frozenset() if _BY_NAME.isdisjoint(code.co_names) else identifiers
    if "AttributeError" in code.co_names:
        optional |= attributes | methods
    if "globals" in code.co_names:
        chains |= {Chain("global", name, ()): None for name in sorted(identifiers)}
    compares = "id" in code.co_names or any(
        each.opname == "IS_OP" and operand.opname != "LOAD_CONST" for operand, each in itertools.pairwise(instructions)
    )
    named = frozenset(attributes), frozenset(methods), optional
    return Reads(tuple(chains), *named, strings, frozenset(imports), compares)


def _is_literal_name(instructions: list[dis.Instruction], place: int) -> bool:
    """Whether the argument that starts at `place` is a constant, rather than a string that is put together."""
    rest = itertools.takewhile(lambda name: "CALL" not in name, (each.opname for each in instructions[place:]))
    return instructions[place].opname == "LOAD_CONST" and not any(name.startswith(_JOINING) for name in rest)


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
