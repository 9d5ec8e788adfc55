"""A module of PTX as C: its variables, its functions and its table of symbols."""

import re

from instructions import Instruction
from operands import bits, name_of, read, split, width

IGNORED = re.compile(
    r"//.*|/\*[\s\S]*?\*/|^\s*\.(version|target|address_size|file|loc)\b.*|\.pragma[^;]*;",
    re.MULTILINE,
)
FUNCTION = re.compile(
    r"""(?:\.(?:visible|weak|extern)\s+)* \.(?P<role>entry|func) \s*
    (?:\((?P<result>[^)]*)\))? \s* (?P<name>[\w$]+) \s* (?:\((?P<parameters>[^)]*)\))?
    [^{;]* (?P<opening>[{;])""",
    re.VERBOSE,
)
VARIABLE = re.compile(
    r"""(?:\.(?:visible|weak|common)\s+)? (?P<extern>\.extern\s+)?
    \.(?P<space>global|const|shared|local|param) \s+ (?:\.attribute\(.*?\)\s+)?
    (?:\.align\s+\d+\s+)? \.(?P<kind>\w+) \s+ (?:\.ptr\s+(?:\.\w+\s+)?\.align\s+\d+\s+)?
    (?P<name>[\w$]+) (?:\[(?P<length>\d*)\])? (?:\s*=\s*(?P<initial>[^;]*))? \s*;?""",
    re.VERBOSE,
)
STATEMENT = re.compile(r"\s*([{}]|[\w$]+\s*:(?!:)|[^;]+;)")
BRANCH_TABLE = re.compile(r"([\w$]+)\s*:\s*\.branchtargets([^;]*);")
SPACE = re.compile(r"\s*")
ALIGNED = "__attribute__((aligned(16)))"


def size_of(variable):
    return width(variable["kind"]) // 8 * int(variable["length"] or 1)


def registers(declared):
    """`%r<2>` declares %r0 and %r1."""
    for word in split(declared):
        many = re.fullmatch(r"(.*)<(\d+)>", word)
        yield from (f"{many[1]}{n}" for n in range(int(many[2]))) if many else [word]


class Module:
    def __init__(self, ptx):
        self.text = text = IGNORED.sub("", ptx)
        self.cooperates = bool(re.search(r"\b(bar|barrier|shfl|vote)\.", text))
        self.keeps_time = "%globaltimer" in text
        self.branch_tables = {name: split(labels) for name, labels in BRANCH_TABLE.findall(text)}
        self.shared_bytes, self.lines, self.symbols = 0, [], []
        self.kernels_bytes = [0]  # of the shared memory that each kernel declares for itself
        self.in_kernel = False
        at = 0
        while (at := SPACE.match(text, at).end()) < len(text):
            if found := FUNCTION.match(text, at):
                self.in_kernel = found["role"] == "entry"
                self.kernels_bytes.append(0)
                at = self.add_function(found)
                self.in_kernel = False
            elif found := VARIABLE.match(text, at):
                self.lines.append(self.variable(found))
                at = found.end()
            else:
                raise NotImplementedError(f"softgpu cannot read {text[at : at + 80]!r}")

    def source(self):
        head = ['#include "intrinsics.h"', f"#define COMMON_BYTES {self.shared_bytes}"]
        head.append(f"#define SHARED_BYTES {self.shared_bytes + max(self.kernels_bytes)}")
        symbols = [f"{{{symbol}}}," for symbol in self.symbols]
        return "\n".join([*head, *self.lines, "const Symbol symbols[] = {", *symbols, "{0}};"])

    def variable(self, found):
        name, size, unit = name_of(found["name"]), size_of(found), width(found["kind"])
        if found["space"] == "shared" and found["extern"]:
            return f"enum {{ {name} = SHARED_BYTES }};"  # dynamic memory follows all the rest
        if found["space"] == "shared" and self.in_kernel:
            offset = self.kernels_bytes[-1]
            self.kernels_bytes[-1] += -(-size // 16) * 16
            return f"enum {{ {name} = COMMON_BYTES + {offset} }};"
        if found["space"] == "shared":
            offset = self.shared_bytes
            self.shared_bytes += -(-size // 16) * 16
            return f"enum {{ {name} = {offset} }};"
        if found["space"] in ("local", "param"):
            return f"char {name}[{size}] {ALIGNED};"
        self.symbols.append(f'"{found["name"]}", 0, {name}, sizeof {name}')
        values = ", ".join(map(bits, split((found["initial"] or "0").strip("{} "))))
        return f"static u{unit} {name}[{size * 8 // unit}] {ALIGNED} = {{{values}}};"

    def add_function(self, found):
        """Returns where the function ends."""
        name, is_kernel = name_of(found["name"]), found["role"] == "entry"
        declared = split(found["result"] or "") + split(found["parameters"] or "")
        parameters = [VARIABLE.match(parameter) for parameter in declared]
        pointers = [f"char* {name_of(parameter['name'])}" for parameter in parameters]
        signature = ["Thread* t", *(["char* const* all"] if is_kernel else pointers)]
        self.lines.append(f"static void {name}({', '.join(signature)}) {found['opening']}")
        if found["opening"] == ";":
            return found.end()
        self.lines.append("u64 carry = 0;")
        if is_kernel:
            self.lines += [f"{pointer} = all[{n}];" for n, pointer in enumerate(pointers)]
            sizes = "".join(f"{size_of(parameter)}, " for parameter in parameters)
            self.symbols.append(
                f'"{found["name"]}", {name}, 0, SHARED_BYTES, {self.cooperates:d}, '
                f"{self.keeps_time:d}, {len(parameters)}, (int[]){{{sizes}0}}"
            )
        return self.add_body(found.end())

    def add_body(self, at):
        depth = 1
        while depth:
            found = STATEMENT.match(self.text, at)
            at, line = found.end(), found[1].rstrip(";").strip()
            depth += (line == "{") - (line == "}")
            self.lines.append(self.statement(line))
        return at

    def statement(self, line):
        if line in ("{", "}", ""):
            return line
        if line.startswith(".branchtargets"):
            return ""
        if line.endswith(":"):
            return f"{name_of(line[:-1].strip())}:;"
        if found := re.match(r"\.reg\s*\.\w+\s+(.*)", line, flags=re.DOTALL):
            return f"u64 {', '.join(map(name_of, registers(found[1])))};"
        if found := VARIABLE.match(line):
            return self.variable(found)
        if found := re.match(r"@(\S+)\s+(.*)", line, flags=re.DOTALL):
            return f"if ({read(found[1], 'pred')}) {{ {self.statement(found[2])} }}"
        return Instruction(line, self.branch_tables).to_c()
