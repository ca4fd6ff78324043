"""`python -m packing` is the `packplan` command."""

import sys

from packing.cli import main

if __name__ == "__main__":
    sys.exit(main())
