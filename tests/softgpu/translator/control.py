"""Instructions that branch and call, and those in which threads meet."""

from operands import bits, items, name_of, read, write

SHUFFLES = {"up": "UP", "down": "DOWN", "bfly": "BFLY", "idx": "IDX"}
BUILT_IN = {"__assertfail": "t->services->stop(t, ASSERTED);", "vprintf": ""}


def branch_by_index(op, index, table):
    cases = [f"case {n}: goto {name_of(label)};" for n, label in enumerate(op.branch_tables[table])]
    return f"switch ({read(index, 'u32')}) {{ {' '.join(cases)} }}"


def call(op, *operands):
    """The result and the arguments are lists in brackets, and all are passed by address."""
    function = next(word for word in operands if word[0] != "(")
    passed = [name_of(item) for word in operands if word[0] == "(" for item in items(word)]
    return BUILT_IN.get(function, f"{name_of(function)}({', '.join(['t', *passed])});")


def barrier(op, *operands):
    if op.has("warp"):
        return f"t->services->share(t, {bits(operands[0])}, 0);"
    if not op.has("red"):
        return "t->services->barrier(t, 0);"
    vote = read(operands[-1], "pred")
    votes, objections = (f"t->services->barrier(t, {test})" for test in (vote, f"!{vote}"))
    results = {"popc": votes, "or": f"!!{votes}", "and": f"!{objections}"}
    return write(operands[0], "u32", op.choose(results))


def shuffle(op, targets, *operands):
    target, _, valid = targets.replace(" ", "").partition("|")
    value = f"shuffle(t, {op.choose(SHUFFLES)}, {', '.join(map(bits, operands))}, &valid)"
    return f"{{ u64 valid; {write(target, 'u32', value)} {write(valid or '_', 'pred', 'valid')} }}"


def vote(op, target, source, lanes):
    mine = read(source, "pred")
    votes, objections = (f"ballot(t, {bits(lanes)}, {test})" for test in (mine, f"!{mine}"))
    results = {"ballot": votes, "any": f"!!{votes}", "all": f"!{objections}"}
    return write(target, "u32", op.choose(results))


def always(code):
    return lambda op, *operands: code


TRANSLATORS = {
    "activemask": lambda op, target: write(target, "u32", "1u << t->linear % 32"),
    "bar": barrier,
    "barrier": barrier,
    "bra": lambda op, label: f"goto {name_of(label)};",
    "brx": branch_by_index,
    "call": call,
    "exit": always("return;"),
    "fence": always("__sync_synchronize();"),
    "membar": always("__sync_synchronize();"),
    "nanosleep": always("t->services->time();"),
    "ret": always("return;"),
    "shfl": shuffle,
    "trap": always("t->services->stop(t, TRAPPED);"),
    "vote": vote,
}
