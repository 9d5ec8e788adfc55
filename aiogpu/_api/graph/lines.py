"""The names on each line of a function, from its bytecode."""

import dis
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import Literal, NamedTuple, TypeAlias

from aiogpu._errors import Unreplayable

Scope: TypeAlias = Literal["global", "cell", "attribute"]

_SCOPES: dict[str, Scope] = {
    **dict.fromkeys(("GLOBAL", "NAME", "FROM_DICT_OR_GLOBALS"), "global"),
    **dict.fromkeys(("DEREF", "CLASSDEREF", "FROM_DICT_OR_DEREF"), "cell"),
    **dict.fromkeys(("ATTR", "METHOD", "SUPER_ATTR"), "attribute"),
}
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


class Load(NamedTuple):
    """A name, and the attributes that are taken from it at once, as in `np.linalg.norm`."""

    scope: Scope
    name: str
    attributes: tuple[str, ...]
    called: bool  # whether the last of them is. False where the bytecode does not say


@dataclass
class Line:
    loads: list[Load] = field(default_factory=list)
    stores: list[tuple[Scope, str]] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)
    strings: list[str] = field(default_factory=list)  # constants that could name an attribute
    identities: list[tuple[str, ...]] = field(default_factory=list)
    """What follows each `is`, as a name and its attributes. Empty if it is anything else."""
    matches_class: bool = False
    matches_container: bool = False
    compares: bool = False  # something that is not a constant
    formats: bool = False


def lines_of(code: CodeType) -> dict[int, Line]:
    lines: dict[int, Line] = defaultdict(Line)
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    number, chained = code.co_firstlineno, 0
    for position, instruction in enumerate(instructions):
        number = (instruction.positions and instruction.positions.lineno) or number
        line, name = lines[number], instruction.argval
        previous = instructions[position - 1]
        action, _, target = instruction.opname.partition("_")
        if position < chained:
            continue
        if action in ("LOAD", "STORE", "DELETE") and (scope := _SCOPES.get(target)):
            if action != "LOAD":
                line.stores.append((scope, name))
            if action != "STORE":
                attributes = _attributes_after(instructions, position) if action == "LOAD" else ()
                chained = position + 1 + len(attributes)
                last, following = instructions[chained - 1 : chained + 1]
                called = _is_called(previous, instruction, last, following)
                line.loads.append(Load(scope, name, attributes, called))
        elif instruction.opname == "IMPORT_NAME":
            line.imports.append(name)
        elif instruction.opname == "IMPORT_FROM":
            line.loads.append(Load("attribute", name, (), False))
        elif instruction.opname == "MATCH_CLASS":
            line.matches_class = True
        elif instruction.opname == "IS_OP":
            if not _is_a_singleton(previous):
                line.identities.append(_name_before(instructions, position))
        elif instruction.opname in ("MATCH_SEQUENCE", "MATCH_MAPPING"):
            line.matches_container = True
        elif instruction.opname.startswith("FORMAT_"):
            line.formats = True
        elif _compares(instruction, previous):
            line.compares = True
        elif instruction.opname == "LOAD_CONST":
            constants = name if type(name) is tuple else (name,)
            line.strings += [text for text in constants if type(text) is str]
            line.formats |= any("%" in text for text in line.strings)
        elif instruction.opcode in dis.hasname:
            raise Unreplayable(f"this Python's {instruction.opname} is new to aiogpu")
    return lines


def _compares(instruction: dis.Instruction, previous: dis.Instruction) -> bool:
    is_equality = instruction.opname == "COMPARE_OP" and instruction.argval in ("==", "!=")
    is_constant = previous.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
    return (is_equality or instruction.opname == "CONTAINS_OP") and not is_constant


def _is_a_singleton(load: dis.Instruction) -> bool:
    is_constant = load.opname in ("LOAD_CONST", "LOAD_COMMON_CONSTANT")
    return is_constant and type(load.argval) not in (int, float, complex, str)


def _name_before(instructions: list[dis.Instruction], position: int) -> tuple[str, ...]:
    start = position - 1
    while instructions[start].opname in _ATTRIBUTES:
        start -= 1
    first = instructions[start]
    if not any(f"LOAD_{scope}" in first.opname for scope in ("FAST", "GLOBAL", "DEREF")):
        return ()
    name = first.argval[-1] if type(first.argval) is tuple else first.argval  # two loads in one
    return name, *(instruction.argval for instruction in instructions[start + 1 : position])


def _attributes_after(instructions: list[dis.Instruction], position: int) -> tuple[str, ...]:
    """The chain ends where a jump joins it, as in `(a or b).c`."""
    end = position + 1
    while instructions[end].opname in _ATTRIBUTES and not instructions[end].is_jump_target:
        end += 1
    return tuple(instruction.argval for instruction in instructions[position + 1 : end])


def _is_called(
    previous: dis.Instruction,
    first: dis.Instruction,
    last: dis.Instruction,
    following: dis.Instruction,
) -> bool:
    """Python pushes a null, or a method's object, beside whatever it is about to call."""
    if first.opname == "LOAD_GLOBAL" and (first.arg or 0) & 1:
        return True
    if sys.version_info < (3, 13) and previous.opname == "PUSH_NULL":
        return True
    if sys.version_info < (3, 12):
        return last.opname == "LOAD_METHOD"
    if last.opname == "LOAD_ATTR" and (last.arg or 0) & 1:
        return True
    return sys.version_info >= (3, 13) and following.opname == "PUSH_NULL"
