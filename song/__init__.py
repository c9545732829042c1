"""Requests, songs and their files. No torch."""
