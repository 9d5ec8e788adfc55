"""From a function's syntax tree to the IR."""
