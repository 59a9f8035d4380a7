"""Decoders inside models with towers, given only text."""

ROWS = []
