"""The entry point of `python -m benchmarks.scrape`."""

from benchmarks.fleet.scrape import main

if __name__ == "__main__":
    main()
