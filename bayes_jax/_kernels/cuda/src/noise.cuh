// The noise shapes of `sampling/shapes.py`, with the very draws that `jax.random` gives for a key.
#pragma once

#include "basics.cuh"

enum Family { kGaussianNoise, kLaplaceNoise, kUniformNoise, kStudentNoise };

// Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
struct Key {
  unsigned words[2];

  // This is `jax.random.split(key, n)[index]`, whatever n is.
  BJ_DEVICE Key Split(unsigned index) const {
    constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
    const unsigned schedule[] = {words[0], words[1], words[0] ^ words[1] ^ 0x1bd11bdaU};
    unsigned a = schedule[0], b = schedule[1] + index;
    BJ_UNROLL for (int round = 0; round < 20; round++) {
      a += b;
      b = (b << kRotations[round % 8] | b >> (32 - kRotations[round % 8])) ^ a;
      if (round % 4 < 3) continue;
      const int injection = round / 4 + 1;
      a += schedule[injection % 3];
      b += schedule[(injection + 1) % 3] + injection;
    }
    return {{a, b}};
  }

  // This is the value at a flat `index` of `jax.random.uniform(key, shape)`.
  BJ_DEVICE float Uniform(int index) const {
    const Key bits = Split(index);
    return __uint_as_float((bits.words[0] ^ bits.words[1]) >> 9 | 0x3f800000U) - 1;
  }
};

// The value at `index` of an array of `count` Student-t draws.
BJ_DEVICE float DrawStudent(Key key, int index, int count, float df) {
  constexpr float kHalfLogOfLargest = 44.361419F;
  const float exponent = fminf(-2 / df * log1pf(-key.Uniform(index)), kHalfLogOfLargest);
  return sqrtf(df * expm1f(exponent)) * cospif(2 * key.Uniform(count + index));
}

BJ_DEVICE float DrawNoise(Key key, int index, int count, float df) {
  if constexpr (kFamily == kStudentNoise) return DrawStudent(key, index, count, df);
  const float twice = 2 * key.Uniform(index);
  if constexpr (kFamily == kUniformNoise) return twice - 1;
  const float inside = twice + (kEpsilon / 2 - 1);
  if constexpr (kFamily == kGaussianNoise) return 1.41421356F * erfinvf(inside);
  return copysignf(log1pf(-fabsf(inside)), -inside);
}

// The log-density, less its value at 0.
BJ_DEVICE float LogNoise(float u, float df) {
  if constexpr (kFamily == kGaussianNoise) return -0.5F * u * u;
  if constexpr (kFamily == kLaplaceNoise) return -fabsf(u);
  if constexpr (kFamily == kUniformNoise) return fabsf(u) <= 1 ? 0 : -Infinity();
  return -(df + 1) / 2 * log1pf(u * u / df);
}

// The Gaussian factor that stands in for one feature's noise.
struct Site {
  float precision, shift;
};

// Expectation propagation: match the moments of the rest of the posterior, cut to the box.
BJ_DEVICE Site RefineUniform(Site site, float mean, float variance) {
  constexpr int kPoints = 24;
  const float precision = fmaxf(1 / variance - site.precision, 1e-6F / variance);
  const float mode = fminf(fmaxf(mean + (mean * site.precision - site.shift) / precision, -1), 1);
  const float slope = (mean - mode) * precision + mean * site.precision - site.shift;
  const float reach = fminf(4.5F / sqrtf(precision), 10 / fabsf(slope));
  const float low = fmaxf(-1 - mode, -reach), high = fminf(1 - mode, reach);
  const auto step = [&](int k) { return low + (high - low) * ((float(k) + 0.5F) / kPoints); };
  float weights[kPoints], top = -Infinity(), total = 0, offset = 0, spread = 0;
  BJ_UNROLL for (int k = 0; k < kPoints; k++) {
    weights[k] = step(k) * (slope - precision * step(k) / 2);
    top = fmaxf(top, weights[k]);
  }
  BJ_UNROLL for (int k = 0; k < kPoints; k++) {
    weights[k] = expf(weights[k] - top);
    total += weights[k];
    offset = fmaf(weights[k], step(k), offset);
  }
  offset /= total;
  BJ_UNROLL for (int k = 0; k < kPoints; k++) spread += weights[k] * (step(k) - offset) * (step(k) - offset);
  const float refined = fmaxf(total / spread - precision, 1e-3F);
  return {refined, refined * (mode + offset) + precision * offset - slope};
}

// A better stand-in, given the posterior moments that the last one led to.
BJ_DEVICE Site Refine(Site site, float mean, float variance, float df) {
  if constexpr (kFamily == kUniformNoise) return RefineUniform(site, mean, variance);
  const float square = fmaf(mean, mean, variance);
  return {kFamily == kLaplaceNoise ? rsqrtf(1 + square) : (df + 1) / (df + 1 + square), site.shift};
}
