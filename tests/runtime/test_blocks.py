"""The tracker alone, against a model that compares every pair of uses."""

import numpy as np
import pytest

from aiogpu._runtime import hazards
from aiogpu._runtime.blocks import Block, Parts, Segment, any_overlap
from aiogpu._runtime.layouts import region_of


class Point:
    """An event that knows every operation that it comes after."""

    def __init__(self, follows, finished):
        self.follows = follows
        self.pending = lambda: max(follows) not in finished


@pytest.mark.parametrize("seed", range(20))
def test_each_use_follows_all_that_conflict_with_it_and_no_others(seed):
    rng, memory, block = np.random.default_rng(seed), np.empty((12, 12)), Block()
    streams = {object(): frozenset() for _ in range(4)}
    earlier, finished = [], set()
    for number in range(200):
        starts, steps = rng.integers(0, 12, 2), rng.choice([-3, -1, 1, 2], 2)
        view = memory[starts[0] :: steps[0], starts[1] :: steps[1]][: rng.integers(1, 3), :2]
        view = memory if rng.random() < 0.03 else view
        write, stream = rng.random() < 0.4, list(streams)[rng.integers(4)]
        segment, waits = Segment(stream, None), []
        hazards.order(segment, [(block, None if view is memory else region_of(view), write)], waits)

        conflicting = {
            n for n, other, wrote in earlier if (write or wrote) and np.shares_memory(view, other)
        }
        follows = streams[stream] = streams[stream].union({number}, *(e.follows for e in waits))
        assert conflicting <= follows | finished
        assert {max(event.follows) for event in waits} <= conflicting
        segment.event = Point(follows, finished)
        earlier.append((number, view, write))
        finished.add(number - 60)


def test_past_its_limit_interleaved_regions_count_as_overlapping():
    parts, column = Parts(), lambda n: (n, (2,), (999,), 1)
    for n in range(257):
        assert parts.overlapping(column(300)) == []
        parts.usage(column(n)).writer = Segment(None, None)
    assert parts.overlapping(column(300)) is None


def test_which_uses_overlap():
    a, b, low, high = Block(), Block(), (0, (4,), (8,), 8), (32, (4,), (8,), 8)
    assert not any_overlap([(a, low, True), (a, high, True), (b, None, True)])
    for regions in ([low, low], [None, low], [high, None]):
        assert any_overlap([(a, region, False) for region in regions])
