"""Decides which of the ranks' waiting collective calls belong together. It sends nothing."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from aiogpu._mpi.twins import Path, common_paths

Key: TypeAlias = Path | int
"""Whose call it is: a task's, or that of the earlier call with this number, which it continues."""


class Note(NamedTuple):
    """What a rank tells the others about one call."""

    name: str
    detail: Any
    problem: tuple[type[Exception], str] | None


class Offer(NamedTuple):
    """Where one rank stands."""

    ready: dict[Key, Note]  # the calls that it could begin now, the oldest first
    queued: list[Key]  # also those that still wait for the device
    living: list[Path]  # its tasks
    exited: bool


def matches(offers: Sequence[Offer]) -> list[list[Key]]:
    """The calls that can begin, each as its key on every rank. All ranks find the same."""
    common = common_paths([_paths(offer) for offer in offers])
    own = [{new: old for old, new in paths.items()} for paths in common]
    return [
        [
            paths[key] if isinstance(key, tuple) else key
            for paths, key in zip(own, keys, strict=True)
        ]
        for keys in _matches(list(map(_renamed, offers, common)))
    ]


def _renamed(offer: Offer, paths: dict[Path, Path]) -> Offer:
    def new(key: Key) -> Key:
        return paths[key] if isinstance(key, tuple) else key

    ready = {new(key): note for key, note in offer.ready.items()}
    return Offer(
        ready, list(map(new, offer.queued)), [paths[p] for p in offer.living], offer.exited
    )


def _paths(offer: Offer) -> list[Path]:
    return [*offer.living, *(key for key in offer.queued if isinstance(key, tuple))]


def _matches(offers: Sequence[Offer]) -> list[list[Key]]:
    if twins := [key for key in offers[0].ready if all(key in offer.ready for offer in offers)]:
        return [[key] * len(offers) for key in twins]
    # Where ranks run different code, as a manager and its workers do, there are no twins to
    # wait for. Such calls meet in the order in which they began, as they do in MPI.
    oldest = [next((key for key in offer.ready if type(key) is tuple), None) for offer in offers]
    paths = [path for path in oldest if type(path) is tuple]
    if len(paths) < len(offers):
        return []
    distinct = set(paths)
    for offer, own in zip(offers, paths, strict=True):
        if any(_may_follow(offer, own, other) for other in distinct - {own}):
            return []
    return [[*paths]]


def _may_follow(offer: Offer, own: Path, other: Path) -> bool:
    """Whether a rank that waits in `own` may yet make the call of another rank's `other`.

    Look at the task where the two paths part. If it does the same on both ranks, then the rank
    that took the later branch has also taken the earlier one.
    """
    shared = 0
    while shared < len(other) and own[: shared + 1] == other[: shared + 1]:
        shared += 1
    if shared == len(other):
        return other in offer.queued
    branch = other[: shared + 1]
    return any(path[: shared + 1] == branch for path in _paths(offer))
