"""Families whose layers keep a recurrent state."""

ROWS = []
