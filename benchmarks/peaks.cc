// One thread's share of the measurements in floor.py. It is compiled for the machine that runs it.
#include <cstdint>
#include <cstring>

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
typedef float Vector __attribute__((vector_size(kBytes)));

// Twelve independent chains keep every multiply-add unit busy. It returns the operations done.
extern "C" double multiply_add(int64_t steps, float factor, float* sink) {
  constexpr int kChains = 12;
  Vector chains[kChains];
  for (int i = 0; i < kChains; i++) chains[i] = Vector{} + sink[i];
  for (int64_t step = 0; step < steps; step++) {
#pragma GCC unroll 12
    for (int i = 0; i < kChains; i++) chains[i] = chains[i] * factor + factor;
  }
  for (int i = 0; i < kChains; i++) sink[i] = chains[i][0] + chains[i][kBytes / 4 - 1];
  return 2.0 * kChains * (kBytes / 4) * double(steps);
}

// Several streams at once keep more reads in flight than one does. It returns the bytes read.
extern "C" double read_all(const char* from, int64_t bytes, float* sink) {
  constexpr int kStreams = 4;
  const int64_t length = bytes / kStreams / kBytes * kBytes;
  Vector sums[kStreams] = {};
  for (int64_t at = 0; at < length; at += kBytes) {
#pragma GCC unroll 4
    for (int i = 0; i < kStreams; i++) {
      Vector values;
      std::memcpy(&values, from + i * length + at, kBytes);
      sums[i] += values;
    }
  }
  for (int i = 0; i < kStreams; i++) std::memcpy(sink + i * kBytes / 4, &sums[i], kBytes);
  return double(kStreams * length);
}
