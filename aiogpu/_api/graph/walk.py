"""What has been found of a function's objects so far, and how it leads to more."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from aiogpu._api.graph.addresses import Addresses
from aiogpu._api.graph.holders import ABSENT, Class, Dict, Holder
from aiogpu._api.graph.inputs import Inputs
from aiogpu._api.graph.kinds import VALUES
from aiogpu._api.graph.names import Chain, Names
from aiogpu._runtime.script import Script

_FEW = 64  # values in one container. More are compared at once, and cannot be traced


class Walk:
    """A value comes with its `source` in the script, and its `subject` as the user would say it."""

    def __init__(self, script: Script, inputs: Inputs) -> None:
        self.script = script
        self.inputs = inputs
        self.attributes = Names()
        self.addresses = Addresses(script)
        self.holders: dict[object, Holder] = {}
        self.sources: dict[int, str] = {}  # of the objects that were there before, by id
        self.distinct: dict[object, list[str]] = defaultdict(list)  # those that could be one
        self._given: dict[int, tuple[Any, Any]] = {}  # each object, and what stands in for it

    def identify(self, value: Any, source: str, subject: str, replaceable: bool) -> Any:
        """Check what a value is. Returns what stands in for it."""
        raise NotImplementedError

    def open(self, value: Any, chain: tuple[str, ...]) -> None:
        """Look inside a container or a library's module, as far as the chain of attributes asks."""
        raise NotImplementedError

    def visit(self, value: Any, source: str, subject: str, replaceable: bool = False) -> Any:
        """Check a value that the function may do anything with. Returns what stands in for it."""
        given = self.identify(value, source, subject, replaceable)
        self.open(value, ())
        return given

    def use_global(self, names: dict[str, Any], name: str, chain: Chain) -> None:
        self.use(self.dict_of(names, None, ""), name, chain)

    def use(self, holder: Holder, key: Any, chain: Chain) -> None:
        if chain is None:
            holder.stored.add(key)
            if not (type(holder) is Class and hasattr(type(holder.before.get(key)), "__set__")):
                return
        self._read(holder, key, holder.takes_stand_ins)
        if key in holder.given:
            self.open(holder.before[key], chain or ())

    def _read(self, holder: Holder, key: Any, replaceable: bool) -> None:
        old = holder.before.get(key, ABSENT)
        if key in holder.given:
            return
        if key in holder.stored and holder.entries().get(key, ABSENT) is not old:
            return  # it has been overwritten, so what it was does not matter
        if old is ABSENT:
            holder.missed.add(key)
            return
        holder.given[key] = old
        subject = holder.subject_of(key)
        source = holder.variables[key] = self.script.assign(holder.getting(key), subject)
        self.give(holder, key, self.identify(old, source, subject, replaceable))

    def give(self, holder: Holder, key: Any, given: Any) -> None:
        holder.given[key] = given
        if given is not holder.before[key]:
            holder.put(holder.target, key, given)

    def note(self, value: Any, given: Any, source: str, subject: str) -> None:
        self.addresses.add(value, given, source, subject)
        self._given[id(value)] = value, given
        self.sources[id(value)] = self.sources[id(given)] = source

    def dict_of(self, target: Any, source: str | None, subject: str) -> Dict:
        """Without a source it is a module's, and so the same at every call."""
        if id(target) not in self.holders:
            source = source or self.script.constant(target)
            self.holders[id(target)] = Dict(target, self.script, source, subject)
            self.note(target, target, source, subject)
        holder: Dict = self.holders[id(target)]  # type: ignore[assignment]
        return holder

    def open_dict(self, holder: Dict) -> None:
        if holder.whole:
            return
        holder.whole, keys, script = True, tuple(holder.before), self.script
        if all(type(key) is str for key in keys):
            script.require(f"{holder.listing()} == {script.constant(keys)}", holder.subject)
        else:
            self.unpack(keys, holder.listing(), [f"{holder.subject}[...]"] * len(keys), False)
            holder.key_sources = {
                key: self.sources[id(key)] for key in keys if id(key) in self.sources
            }
        for key in keys:
            self.use(holder, key, ())

    def unpack(
        self,
        items: Sequence[Any],
        source: str,
        subjects: Sequence[str],
        replaceable: bool,
        variables: dict[Any, str] | None = None,
    ) -> list[Any]:
        script, subject = self.script, subjects[0].rpartition("[")[0] if subjects else ""
        if len(items) > _FEW and VALUES.issuperset(map(type, items)):
            script.require_value(script.assign(f"(*{source},)", subject), tuple(items), subject)
            return list(items)
        names = [f"v{len(script.lines)}_{n}" for n in range(len(items))]
        script.add(f"[{', '.join(names)}] = {source}", subject or "the number of items")
        if variables is not None:
            variables.update(enumerate(names))
        return [
            self.visit(item, name, its_subject, replaceable)
            for item, name, its_subject in zip(items, names, subjects, strict=True)
        ]
