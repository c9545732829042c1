"""The vocabulary and the prompts."""
