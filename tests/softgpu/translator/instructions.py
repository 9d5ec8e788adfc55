"""Reads an instruction, and finds the function that writes its C."""

import re

import arithmetic
import control
import movement
from operands import split

KIND = re.compile(r"[usbf](8|16|32|64)|pred|f16x2|bf16")
TRANSLATORS = arithmetic.TRANSLATORS | control.TRANSLATORS | movement.TRANSLATORS


class Instruction:
    """`add.rn.f32 a, b, c` has the name "add", the flags "rn" and "f32", and the kind "f32"."""

    def __init__(self, text, branch_tables):
        self.head, _, rest = re.sub(r"\s+", " ", text).partition(" ")
        self.name, *self.flags = re.sub(r"::\w+", "", self.head).split(".")
        self.kinds = [flag for flag in self.flags if KIND.fullmatch(flag)]
        self.kind = self.kinds[-1] if self.kinds else ""
        self.operands = split(rest)
        self.branch_tables = branch_tables

    def has(self, *flags):
        return any(flag in self.flags for flag in flags)

    def choose(self, table):
        """The table's entry for the first flag that it has, if any."""
        return next((table[flag] for flag in self.flags if flag in table), None)

    def to_c(self):
        if self.name not in TRANSLATORS or self.kind == "f16x2":
            raise NotImplementedError(f"softgpu does not have the PTX instruction {self.head}")
        return TRANSLATORS[self.name](self, *self.operands)
