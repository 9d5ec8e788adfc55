"""A grid that is split over MPI ranks, whose halo exchange hides behind computation."""

from aiogpu.halo._grid import Grid

__all__ = ["Grid"]
