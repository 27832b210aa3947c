"""The entry point of `python -m benchmarks.soak`."""

import sys

from benchmarks.faults.soak import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
