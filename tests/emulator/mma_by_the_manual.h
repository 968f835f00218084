// Multiplies A by B with one `Mma`. Its indices are spelled out case by case, as "Matrix Fragments for mma.m16n8k16"
// in NVIDIA's PTX manual gives them, so that they check those of `fragments.cuh`.
#pragma once

extern "C" void bayes_jax_kernel(const Operands operands) {
  const int group = Lane() >> 2, place = Lane() % 4;
  const auto a = [&](int i) {
    const int row = i == 0 || i == 1 || i == 4 || i == 5 ? group : group + 8;
    return operands.a[16 * row + place * 2 + (i & 1) + (i >= 4 ? 8 : 0)];
  };
  const auto b = [&](int i) { return operands.b[8 * (place * 2 + (i & 1) + (i >= 2 ? 8 : 0)) + group]; };
  const unsigned pairs[] = {NarrowPair(a(0), a(1)), NarrowPair(a(2), a(3)), NarrowPair(a(4), a(5)),
                            NarrowPair(a(6), a(7))};
  float c[4] = {};
  Mma(c, pairs, NarrowPair(b(0), b(1)), NarrowPair(b(2), b(3)));
  for (int i = 0; i < 4; i++) operands.c[8 * (i < 2 ? group : group + 8) + place * 2 + (i & 1)] = c[i];
}
