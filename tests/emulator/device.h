// CUDA's own names, for a host compiler. It is included before a kernel's source.
#pragma once

#include <math.h>

#include "machine.h"

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
// The driver finds shared memory by its section, and fills it with NaN before each block.
#define __shared__ __attribute__((section("shared"))) static

extern "C" Machine machine;
extern "C" char __start_shared[] __attribute__((visibility("hidden")));
extern "C" char __stop_shared[] __attribute__((visibility("hidden")));

// A kernel may have no shared memory of its own, and the section must still be there.
__attribute__((used)) __shared__ char nothing_shared[16];

#define threadIdx machine.thread
#define blockIdx machine.block
#define gridDim machine.grid
#define dynamic_shared machine.dynamic_memory

inline void __syncthreads() { machine.meet(Meeting::kBlock); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline float cospif(float value) { return cos(M_PI * value); }

inline float erfinvf(float value) {
  double low = -6, high = 6;
  while (high - low > 1e-10) (erf((low + high) / 2) < value ? low : high) = (low + high) / 2;
  return low;
}

#include "warp.h"

// This follows the kernel's source.
#define DEFINE_MACHINE                                                                                     \
  static void Enter(const void* parameter) { bayes_jax_kernel(*static_cast<const Operands*>(parameter)); } \
  Machine machine = {Enter, __start_shared, __stop_shared, nullptr, {}, {}, {}, nullptr, 0};
