"""MPI under `aiogpu.mpi` and `aiogpu.halo`: starting it, and awaiting its requests."""
