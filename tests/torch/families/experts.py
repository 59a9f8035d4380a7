"""Mixtures of experts."""

ROWS = []
