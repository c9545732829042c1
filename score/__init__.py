"""Notation: read, write, check, edit and convert scores. No torch."""
