"""The operations tuned for XLA's compilers: the back end of whoever gets no native kernel.

A `Plan` holds the tuning for one platform. The code looks as it does because of these findings on a CPU:

- XLA fuses a tile into the update of the output, as a scalar loop on one thread. `Plan.fence` ends each loop.
- A loop that threads split unevenly is not vectorized, so tiles have an even number of blocks.
- LLVM stops vectorizing at about 200 loads in a loop, so long sums are cut into several loops.
- Written-out sums beat matmuls up to 32 features at least, but compile slowly, so they stop at 26.
- A fence that flattens its array can stop the loop before it from vectorizing, so only transposes get one.
- The factors are triangular, so matmuls go in up to six bands that skip the zeros.
"""
