"""The entry point of `python -m benchmarks.diagnosis`."""

import sys

from benchmarks.fleet.diagnosis import main

if __name__ == "__main__":
    sys.exit(main())
