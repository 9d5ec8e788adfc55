"""PTX's operands, as C. A `kind` is one of PTX's types, such as "u32", which C's are named for."""

import re

SPECIAL = {
    **{
        f"%{register}.{axis}": f"t->{register}[{n}]"
        for register in ("tid", "ntid", "ctaid", "nctaid")
        for n, axis in enumerate("xyz")
    },
    **dict.fromkeys(("%globaltimer", "%clock", "%clock64"), "t->services->time()"),
    "%laneid": "(t->linear % 32)",
    "%warpid": "(t->linear / 32)",
    "%lanemask_lt": "((1u << t->linear % 32) - 1)",
    "%lanemask_le": "((2u << t->linear % 32) - 1)",
    "%dynamic_smem_size": "t->dynamic_bytes",
    "WARP_SZ": "32",
}


def width(kind):
    return 32 if kind in ("pred", "f16x2") else int(re.search(r"\d+", kind)[0])


def name_of(word):
    return "v" + re.sub(r"\W", "_", word.replace("$", "S"))


def split(text):
    """At the commas that are outside brackets."""
    parts = re.findall(r"(?:\{[^}]*\}|\([^)]*\)|[^,])+", text)
    return [part.strip() for part in parts if part.strip()]


def items(word):
    """Of a vector or a list of arguments."""
    return split(word.strip("{}()"))


def bits(word):
    """An operand's bits, whatever its type."""
    if word in SPECIAL:
        return SPECIAL[word]
    if word.startswith("!"):
        return f"!{bits(word[1:])}"
    if re.fullmatch(r"0[fFdD][0-9a-fA-F]{8,16}", word):
        return f"0x{word[2:]}ull"
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|\d+)U?", word):
        return f"({word.rstrip('U')}ull)"
    if found := re.fullmatch(r"generic\((.*)\)(.*)", word):
        return f"({bits(found[1])}{found[2]})"
    if found := re.fullmatch(r"(.+?)\s*\+\s*(-?\w+)", word):
        return f"({bits(found[1])} + {bits(found[2])})"
    return f"(u64){name_of(word)}"


def read(word, kind):
    if kind == "pred":
        return f"({bits(word)} != 0)"
    if kind[0] != "f":
        return f"(({kind})({bits(word)}))"
    if re.fullmatch(r"-?\d+\.\d*(e.*)?", word):
        return f"(({kind}){word})"
    if literal := {"0f": "f32", "0d": "f64"}.get(word[:2].lower()):
        return f"(({kind})as_{literal}({bits(word)}))"
    return f"as_{kind}({bits(word)})"


def write(word, kind, value):
    if word == "_":
        return f"(void)({value});"
    cast = f"of_{kind}" if kind[0] == "f" else f"({kind})"
    return f"{name_of(word)} = {cast}({value});"
