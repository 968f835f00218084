"""One module for each table of timings, with a `run` function."""
