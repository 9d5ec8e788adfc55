"""Lays out the halos of several fields as one message for each neighbour."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

import aiogpu
from aiogpu.halo._copies import packer
from aiogpu.halo._fields import Kind
from aiogpu.halo._launches import Repeated
from aiogpu.halo._partition import Part, Ranges

_ALIGNMENT = 16  # bytes, of the widest number
_LARGE = 1 << 17  # cells


class Packing:
    """All that a rank sends, or all that it receives. Fields of one kind share a table.

    In the buffer come the neighbours in the order of their ranks, for each of them the kinds, for
    each of those the points, and for each point the fields and their components.
    """

    def __init__(
        self, part: Part, kinds: Sequence[Kind], sent: tuple[bool, ...], out: bool
    ) -> None:
        # A GPU wants an item for each point. The CPU copies large faces quicker row by row.
        self._by_rows = aiogpu.backend() == "cpu" and math.prod(map(len, part.cells)) >= _LARGE
        self._kernel = packer(len(part.axes), out, self._by_rows)
        self._kinds: defaultdict[Kind, list[int]] = defaultdict(list)  # the fields' positions
        for position, kind in enumerate(kinds):
            self._kinds[kind].append(position)
        boxes: defaultdict[int, defaultdict[Kind, list[Ranges]]]
        boxes = defaultdict(lambda: defaultdict(list))
        for kind in self._kinds:
            for rank, *_, box in (part.outgoing if out else part.incoming)(kind.stagger, sent):
                boxes[rank][kind].append(box)

        self.nbytes = 0
        self.messages: dict[int, slice] = {}  # the bytes for each rank
        # Where the halo has no width, a kind may have no points at all.
        nowhere = np.empty((len(part.axes) + 1 + 2 * self._by_rows, 0), int)
        columns = {kind: [nowhere] for kind in self._kinds}
        for rank in sorted(boxes):
            start = self.nbytes
            for kind, its_boxes in boxes[rank].items():
                columns[kind] += [self._place(kind, box) for box in its_boxes]
            self.messages[rank] = slice(start, self.nbytes)
        wide = max(self.nbytes, *part.shape(part.centred)) >= 2**31 - 1
        self._tables = {
            kind: aiogpu.xp.asarray(np.concatenate(some, 1, dtype="i8" if wide else "i4"))
            for kind, some in columns.items()
        }

    def bind(self, buffer: Any) -> Repeated:
        """Gives a function that queues the copy between some fields and `buffer`."""

        def arguments(fields: Sequence[Any], batch: range) -> tuple[Any]:
            groups = []
            for kind, positions in self._kinds.items():
                if some := [n for n in positions if n in batch]:
                    start = positions.index(some[0]) * math.prod(kind.components)
                    view = buffer.view(kind.dtype)[start:]
                    groups.append((view, self._tables[kind], tuple(fields[n] for n in some)))
            return (tuple(groups),)

        items = max(table.shape[1] for table in self._tables.values())
        return Repeated(self._kernel, items or 1, arguments)

    def _place(self, kind: Kind, box: Ranges) -> Any:
        """Make room for a box, and return its columns of the table."""
        length = len(box[-1]) if self._by_rows else 1
        axes = (np.arange(r.start, r.stop, r.step) for r in (*box[:-1], box[-1][::length]))
        points = np.reshape(np.meshgrid(*axes, indexing="ij", copy=False), (len(box), -1))
        step, size = len(self._kinds[kind]) * math.prod(kind.components), kind.dtype.itemsize
        places = self.nbytes // size + step * length * np.arange(points.shape[1])
        self.nbytes += -(-places.size * length * step * size // _ALIGNMENT) * _ALIGNMENT
        rows = [np.full_like(places, n) for n in (length, step) if self._by_rows]
        return np.vstack([points, places, *rows])
