"""The vocabulary and the prompts. Remote code: nothing here may import from outside this folder."""
