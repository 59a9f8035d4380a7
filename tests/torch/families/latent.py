"""Families with latent attention."""

ROWS = []
