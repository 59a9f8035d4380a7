"""Gemma's families."""

ROWS = []
