"""Native kernels for NVIDIA GPUs: the CUDA C++ in `src/`, compiled for each shape when it is first used."""
