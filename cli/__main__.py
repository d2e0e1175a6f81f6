"""`python -m rlbus.cli` is the `rlbus` command."""

import sys

from rlbus.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
