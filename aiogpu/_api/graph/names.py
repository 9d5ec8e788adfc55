"""Matches the names that lines use with the things that may have them."""

from collections.abc import Callable
from typing import TypeAlias

Chain: TypeAlias = tuple[str, ...] | None
"""The attributes that are taken from a name as it is loaded, or None if it is assigned to."""
Owner: TypeAlias = Callable[[str, Chain], None]


class Names:
    """Each use meets each owner once, whichever of them comes first."""

    def __init__(self) -> None:
        self._uses: dict[tuple[str, Chain], None] = {}
        self._owners: list[Owner] = []

    def use(self, name: str, chain: Chain) -> None:
        if (name, chain) not in self._uses:
            self._uses[name, chain] = None
            for owner in list(self._owners):
                owner(name, chain)

    def add(self, owner: Owner) -> None:
        self._owners.append(owner)
        for name, chain in list(self._uses):
            owner(name, chain)
