#!/usr/bin/env python3
"""`packplan inspect` as a script: python scripts/inspect_plan.py lengths.npy --max-length 2048"""

import sys

from packing.cli import main

if __name__ == "__main__":
    sys.exit(main(["inspect", *sys.argv[1:]]))
