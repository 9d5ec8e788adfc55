"""From the IR to each target's source."""
