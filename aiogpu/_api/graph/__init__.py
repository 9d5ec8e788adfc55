"""`@aiogpu.graph`: a tree of tasks, captured once and replayed.

A capture is a rehearsal. `watcher` sees each line before it runs, and `reads` finds what that line
can reach, which it keeps in `holders`. Afterwards `writes` compares, and everything is put back.
What is left is a script: it checks that a call would read the same, and redoes the writes.
"""
