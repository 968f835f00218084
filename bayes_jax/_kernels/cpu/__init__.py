"""Native kernels for CPUs: the C++ in `src/`, which XLA calls through its foreign function interface."""
