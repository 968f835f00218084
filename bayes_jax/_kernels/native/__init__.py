"""Builds and loads the C++ libraries that XLA calls: the CPU kernels, and the launcher of the GPU kernels."""
