// The squared length of whitened residuals, for all of a thread's rows at once.
#pragma once

#include "forms.cuh"

using Sums = float[kRowsPerThread][kBand];
using RowValues = float[kRowsPerThread][kFeatures];

// Adds one square of W, times its residuals, and gives the terms that follow. Its means come first, and then its
// columns. On the diagonal, only its lower triangle is stored.
template <bool kIsDiagonal>
BJ_DEVICE Floats AddSquare(Floats means, const RowValues& x, int first, Sums& sums) {
  const Floats entries = means.After(kBand);
  BJ_UNROLL for (int j = 0; j < kBand; j++) {
    if (first + j >= kFeatures) break;
    float residuals[kRowsPerThread];
    BJ_EACH_ROW(r) residuals[r] = x[r][first + j] - means[j];
    BJ_UNROLL for (int i = kIsDiagonal ? j : 0; i < kBand; i++) {
      const float entry = entries[j * kBand + i - (kIsDiagonal ? Packed(j, 0) : 0)];
      BJ_EACH_ROW(r) sums[r][i] = fmaf(entry, residuals[r], sums[r][i]);
    }
  }
  return entries.After(kIsDiagonal ? Packed(kBand, 0) : kBand * kBand);
}

// Adds |W (x - mean) + corrections|² to `squared`. `packing.py` stores the terms in the order in which they are read.
//
// A dense W is taken `kBand` rows at a time, so that only as many sums are in registers. The residuals are found
// again for each band, which costs less than the registers to keep them.
BJ_DEVICE void AddWhitenedSquares(Floats terms, const RowValues& x, float (&squared)[kRowsPerThread]) {
  if constexpr (!kDense) {
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
      BJ_EACH_ROW(r) {
        const float whitened = fmaf(x[r][j] - terms[3 * j], terms[3 * j + 1], terms[3 * j + 2]);
        squared[r] = fmaf(whitened, whitened, squared[r]);
      }
    }
  } else {
    BJ_LOOP for (int band = 0; band < kFeatures; band += kBand) {
      Sums sums;
      BJ_UNROLL for (int i = 0; i < kBand; i++) BJ_EACH_ROW(r) sums[r][i] = terms[i];
      terms = terms.After(kBand);
      BJ_UNROLL for (int first = 0; first < kFeatures; first += kBand) {
        if (first == band) terms = AddSquare<true>(terms, x, first, sums);
        if (first < band && first + kBand < kFeatures) terms = AddSquare<false>(terms, x, first, sums);
      }
      BJ_UNROLL for (int i = 0; i < kBand; i++) BJ_EACH_ROW(r) squared[r] = fmaf(sums[r][i], sums[r][i], squared[r]);
    }
  }
}
