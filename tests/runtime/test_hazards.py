"""A repeated read skips the tracker's lock, and must lose nothing by that."""

from types import SimpleNamespace

from aiogpu._runtime import hazards
from aiogpu._runtime.blocks import Block, Segment


def closed(stream, pending=lambda: True):
    return Segment(stream, None, SimpleNamespace(pending=pending))


def waits_of(segment, block, write):
    hazards.order(segment, [(block, None, write)], waits := [])
    return waits


def test_a_write_follows_the_latest_read_and_the_next_read_follows_it():
    block, first, again, writer = Block(), closed("one"), closed("one"), closed("other")
    assert not hazards.read_again(block, first)
    waits_of(first, block, False)
    assert hazards.read_again(block, again)
    assert [id(event) for event in waits_of(writer, block, True)] == [id(again.event)]
    assert not hazards.read_again(block, closed("one"))


def test_no_read_slips_in_while_another_thread_orders_a_write():
    def pending():
        """The writer asks this half-way, where Python may switch threads."""
        slipped.append(hazards.read_again(block, closed("one")))
        return True

    block, slipped, writer = Block(), [], closed("other")
    waits_of(closed("one", pending), block, False)
    waits_of(writer, block, False)  # so it has the mark
    waits_of(writer, block, True)
    assert slipped == [False]
