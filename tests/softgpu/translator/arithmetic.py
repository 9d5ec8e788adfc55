"""Instructions that compute, compare and convert."""

from operands import bits, read, width, write

ROUNDING = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}
TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
ORDERED = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
UNORDERED = {f"{name}u": operator for name, operator in ORDERED.items()}
UNSIGNED = {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
LOGIC = {"and": "&", "or": "|", "xor": "^"}
CLASSES = {
    "finite": "isfinite",
    "infinite": "isinf",
    "number": "!isnan",
    "notanumber": "isnan",
    "normal": "isnormal",
}

# Instructions that are one expression of their operands. {f} is the suffix of C's functions.
FLOAT = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "fma": "fma{f}({0}, {1}, {2})",
    "mad": "fma{f}({0}, {1}, {2})",
    "abs": "fabs({0})",
    "min": "fmin({0}, {1})",
    "max": "fmax({0}, {1})",
    "sqrt": "sqrt{f}({0})",
    "rsqrt": "1 / sqrt({0})",
    "rcp": "1 / {0}",
    "ex2": "exp2({0})",
    "lg2": "log2({0})",
    "sin": "sin({0})",
    "cos": "cos({0})",
    "tanh": "tanh({0})",
    "copysign": "copysign({1}, {0})",
}
INTEGER = {
    "add": "(u64){0} + {1}",
    "sub": "(u64){0} - {1}",
    "neg": "-(u64){0}",
    "abs": "{0} < 0 ? -(u64){0} : {0}",
    # The host traps on a division by zero, or of the least integer by -1, and a GPU does not.
    "div": "!{1} ? -1 : {1} + 1 == 0 && {1} < 0 ? -(u64){0} : {0} / {1}",
    "rem": "!{1} ? {0} : {1} + 1 == 0 && {1} < 0 ? 0 : {0} % {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "cnot": "!{0}",
    "shl": "{1} >= {width} ? 0 : (u64){0} << {1}",
    "shr": "{1} >= {width} ? -({0} < 0) : {0} >> {1}",
    "bfe": "extract_field({0}, {1}, {2}, {width}, {signed:d})",
    "bfi": "insert_field({0}, {1}, {2}, {3})",
    "brev": "reverse_bits({0}, {width})",
    "popc": "__builtin_popcountll({0})",
    "clz": "{0} ? __builtin_clzll({0}) - 64 + {width} : {width}",
    "prmt": "permute({0}, {1}, {2})",
    "lop3": "look_up({0}, {1}, {2}, {3})",
}


def compute(op, target, *sources):
    if op.kind[0] == "f":
        return write(target, op.kind, float_value(op, sources))
    if op.name in ("mul", "mad", "madc", "addc", "subc") or op.has("cc"):
        return wide_integer(op, target, *sources)
    return write(target, op.kind, integer_value(op, sources))


def rounded(op, kind, template, operands):
    mode = op.choose(ROUNDING)
    operands = [f"FRESH({x})" for x in operands] if mode else operands
    value = template.format(*operands, f="f" if kind == "f32" else "")
    value = f"ROUNDED({mode}, {kind}, {value})" if mode else f"({kind})({value})"
    return f"fmin(fmax({value}, 0), 1)" if op.has("sat") else value


def float_value(op, sources):
    operands = [read(word, op.kind) for word in sources]
    value = rounded(op, op.kind, FLOAT[op.name], operands)
    return f"isunordered({', '.join(operands)}) ? NAN : {value}" if op.has("NaN") else value


def integer_value(op, sources):
    operands = [read(word, op.kind) for word in sources]
    if op.name in ("shl", "shr"):
        operands[1] = read(sources[1], "u32")
    name = "cnot" if (op.name, op.kind) == ("not", "pred") else op.name
    return INTEGER[name].format(*operands, width=width(op.kind), signed=op.kind[0] == "s")


def wide_integer(op, target, first, second, addend=None):
    """Products, of which either half may be wanted, and sums with carries."""
    kind, size = op.kind, width(op.kind)
    a, b = read(first, kind), read(second, kind)
    if op.name in ("mul", "mad", "madc"):
        exact = "u64" if op.has("lo") else "s128" if kind[0] == "s" else "u128"
        product = f"({exact}){a} * {b}"
        if op.has("wide"):
            kind, size = f"{kind[0]}{2 * size}", 2 * size
        a = f"({product}) >> {size}" if op.has("hi") else product
        b = read(addend, kind) if addend else "0"
    sign = "-" if op.name.startswith("sub") else "+"
    carry_in = f" {sign} carry" if op.name.endswith("c") else ""
    if not (carry_in or op.has("cc")):
        return write(target, kind, f"(u64)({a}) + {b}")
    total = f"u128 total = (u128)(u{size})({a}) {sign} (u{size})({b}){carry_in};"
    carry_out = f"carry = total >> {size} & 1;" if op.has("cc") else ""
    return f"{{ {total} {carry_out} {write(target, kind, 'total')} }}"


def funnel_shift(op, target, low, high, amount):
    count = read(amount, "u32")
    count = f"({count} & 31)" if op.has("wrap") else f"({count} > 32 ? 32 : {count})"
    both = f"({bits(high)} << 32 | {read(low, 'u32')})"
    value = f"{both} << {count} >> 32" if op.has("l") else f"{both} >> {count}"
    return write(target, "u32", value)


def find_highest_bit(op, target, source):
    x = read(source, op.kind)
    x = f"(u64)({x} < 0 ? ~{x} : {x})"
    place = f"(63 - __builtin_clzll({x}))"
    place = f"{width(op.kind) - 1} - {place}" if op.has("shiftamt") else place
    return write(target, "u32", f"{x} ? {place} : -1")


def convert(op, target, operand):
    to, source = op.kinds
    if source == "bf16":
        return write(target, to, f"as_f32({bits(operand)} << 16)")
    x = read(operand, source)
    if to == "bf16":
        to_even = f"(of_f32({x}) + 0x7fff + (of_f32({x}) >> 16 & 1)) >> 16"
        return write(target, "u16", f"{x} != {x} ? 0x7fff : {to_even}")
    if whole := op.choose(TO_WHOLE):
        x = f"{whole}({x})"
    if to[0] == "f":
        return write(target, to, rounded(op, to, "{0}", [x]))
    if source[0] == "f" or op.has("sat"):
        half = 1 << width(to) - 1
        low, high = (-half, half - 1) if to[0] == "s" else (0, 2 * half - 1)
        nan = half if source == "f64" or width(to) == 64 else 0
        x = f"saturate({x}, {low}.0L, {high}.0L, {nan}ull)"
    return write(target, to, x)


def comparison(op, first, second):
    a, b = read(first, op.kind), read(second, op.kind)
    either_nan = f"({a} != {a} || {b} != {b})" if op.kind[0] == "f" else "0"
    if op.has("nan", "num"):
        return either_nan if op.has("nan") else f"!{either_nan}"
    if operator := op.choose(UNORDERED):
        return f"{either_nan} || {a} {operator} {b}"
    return f"!{either_nan} && {a} {op.choose(ORDERED | UNSIGNED)} {b}"


def compare(op, targets, first, second, other=None):
    test = comparison(op, first, second)
    combined = f" {op.choose(LOGIC)} {read(other, 'pred')}" if other else ""
    true, false = f"(!!({test}){combined})", f"(!({test}){combined})"
    if op.name == "set":
        return write(targets, op.kinds[0], true if op.kinds[0][0] == "f" else f"-{true}")
    target, _, opposite = targets.replace(" ", "").partition("|")
    return write(target, "pred", true) + (write(opposite, "pred", false) if opposite else "")


def select(op, target, first, second, test):
    value = f"{read(test, 'pred')} ? {read(first, op.kind)} : {read(second, op.kind)}"
    return write(target, op.kind, value)


def classify(op, target, source):
    return write(target, "pred", f"!!({op.choose(CLASSES)}({read(source, op.kind)}))")


def dot_product(op, target, first, second, addend):
    """Of the bytes or halves of one word with as many bytes of another."""
    count, (a_kind, b_kind) = int(op.name[2]), op.kinds
    size, skipped = 32 // count, 2 * op.has("hi")
    products = (
        f"(s64)({a_kind[0]}{size})({bits(first)} >> {size * n})"
        f" * ({b_kind[0]}8)({bits(second)} >> {8 * (skipped + n)})"
        for n in range(count)
    )
    return write(target, "u32", " + ".join([read(addend, "u32"), *products]))


TRANSLATORS = {
    **dict.fromkeys([*FLOAT, *INTEGER, "addc", "subc", "madc"], compute),
    "bfind": find_highest_bit,
    "cvt": convert,
    "dp2a": dot_product,
    "dp4a": dot_product,
    "selp": select,
    "set": compare,
    "setp": compare,
    "shf": funnel_shift,
    "testp": classify,
}
