"""Instructions that move data, between registers and to and from memory."""

from operands import bits, items, read, width, write

ATOMIC = {
    "add": "old + x",
    "exch": "x",
    "cas": "old == x ? y : old",
    "min": "x < old ? x : old",
    "max": "x > old ? x : old",
    "and": "old & x",
    "or": "old | x",
    "xor": "old ^ x",
    "inc": "old >= x ? 0 : old + 1",
    "dec": "!old || old > x ? x : old - 1",
}


def pointer(op, place, unit, count, access):
    """Declares `p`. The device checks each access that may be to global memory."""
    address = bits(place.strip("[] "))
    if op.has("shared"):
        address = f"t->shared + (u32)({address})"
    elif not op.has("param", "local", "const"):
        space = "global" if op.has("global") else "generic"
        address = f"{space}(t, {address}, {count * width(unit) // 8}, {access})"
    qualifier = "volatile " if op.has("volatile", "acquire", "relaxed") else ""
    return f"{qualifier}{unit}* p = (void*)({address});"


def load(op, targets, place):
    unit = op.kind if op.kind[0] == "s" else f"u{width(op.kind)}"
    moves = [write(target, unit, f"p[{n}]") for n, target in enumerate(items(targets))]
    return f"{{ {pointer(op, place, unit, len(moves), 'READ')} {' '.join(moves)} }}"


def store(op, place, values):
    unit = f"u{width(op.kind)}"
    moves = [f"p[{n}] = {bits(value)};" for n, value in enumerate(items(values))]
    return f"{{ {pointer(op, place, unit, len(moves), 'WRITE')} {' '.join(moves)} }}"


def atomic(op, target, place, x, y=None):
    kind, unit, new = op.kind, f"u{width(op.kind)}", op.choose(ATOMIC)
    old, new = (f"as_{kind}(seen)", f"of_{kind}({new})") if kind[0] == "f" else ("seen", new)
    order = "__ATOMIC_SEQ_CST"
    return f"""{{
        {pointer(op, place, unit, 1, "ATOMIC")}
        {unit} seen = *p;
        {kind} old, x = {read(x, kind)}, y = {read(y, kind) if y else 0};
        do old = {old}; while (!__atomic_compare_exchange_n(p, &seen, {new}, 0, {order}, {order}));
        {write(target, kind, "old")}
    }}"""


def move(op, target, source):
    if target.startswith("{"):
        size = width(op.kind) // len(items(target))
        parts = [write(v, f"u{size}", f"x >> {n * size}") for n, v in enumerate(items(target))]
        return f"{{ u64 x = {bits(source)}; {' '.join(parts)} }}"
    if source.startswith("{"):
        size = width(op.kind) // len(items(source))
        parts = [f"(u64)(u{size})({bits(v)}) << {n * size}" for n, v in enumerate(items(source))]
        return write(target, "u64", " | ".join(parts))
    return write(target, op.kind, read(source, op.kind))


def convert_address(op, target, source):
    base = f" {'-' if op.has('to') else '+'} (u64)t->shared" if op.has("shared") else ""
    return write(target, "u64", bits(source) + base)


def is_in_space(op, target, source):
    return write(target, "pred", f"is_shared(t, {bits(source)}) == {op.has('shared'):d}")


TRANSLATORS = {
    "atom": atomic,
    "cvta": convert_address,
    "isspacep": is_in_space,
    "ld": load,
    "ldu": load,
    "mov": move,
    "red": lambda op, *operands: atomic(op, "_", *operands),
    "st": store,
}
