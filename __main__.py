"""`python -m yue2_hf` is the `yue2-hf` command."""

import sys

from .app.cli import main

if __name__ == "__main__":
    sys.exit(main())
