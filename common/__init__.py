"""Files, checks, errors and optional imports. No torch, and nothing from the rest of the package."""
