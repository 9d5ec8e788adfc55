"""`@aiogpu.graph`: a tree of tasks, captured once and replayed."""
