// For each class, the sum over rows of its cotangent times each term. That is the backward pass of any linear score.
//
// The first `kValueTerms` are a column's value less an offset. The next are 1 where a column equals its offset, and the
// last is 1. A block takes some rows, classes and terms. Each thread sums a square of 4 by 4, over some of those rows.
#pragma once

#include "basics.cuh"

constexpr int kTileRows = 64;
constexpr int kSquares = kClassQuads * kTermQuads, kGroups = kThreads / kSquares;
constexpr int kClassTiles = (kClasses + 4 * kClassQuads - 1) / (4 * kClassQuads);
constexpr int kTermTiles = (kTerms + 4 * kTermQuads - 1) / (4 * kTermQuads);

struct SharedMemory {
  Quad cotangents[kTileRows][kClassQuads], terms[kTileRows][kTermQuads];
};

static_assert(sizeof(SharedMemory) <= kSharedBytes && kGroups > 0);

BJ_DEVICE float Term(const Operands& operands, long long row, int term) {
  if (term >= kTerms - 1) return 1;
  const float value = Widen(operands.x[row * kFeatures + operands.columns[term]]), offset = operands.offsets[term];
  return term < kValueTerms ? (IsUsable(value) ? value - offset : 0) : float(value == offset);
}

extern "C" __global__ void __launch_bounds__(kThreads) bayes_jax_kernel(const Operands operands) {
  __shared__ SharedMemory shared;
  const int tile = int(blockIdx.x % (kClassTiles * kTermTiles));
  const int first_class = tile / kTermTiles * 4 * kClassQuads, first_term = tile % kTermTiles * 4 * kTermQuads;
  const long long part = blockIdx.x / (kClassTiles * kTermTiles), parts = gridDim.x / (kClassTiles * kTermTiles);
  const long long share = (operands.rows + parts - 1) / parts, end = Min(operands.rows, (part + 1) * share);
  const int group = int(threadIdx.x) / kSquares, square = int(threadIdx.x) % kSquares;
  const int top = square / kTermQuads, left = square % kTermQuads;
  float sums[4][4] = {};
  BJ_LOOP for (long long start = part * share; start < end; start += kTileRows) {
    const int rows = int(Min<long long>(end - start, kTileRows));
    __syncthreads();
    BJ_SPREAD(at, rows * 4 * kClassQuads) {
      const int row = at / (4 * kClassQuads), c = at % (4 * kClassQuads);
      const bool is_class = first_class + c < kClasses;
      shared.cotangents[row][c / 4].at[c % 4] =
          is_class ? operands.of_scores[(start + row) * kClasses + first_class + c] : 0;
    }
    BJ_SPREAD(at, rows * 4 * kTermQuads) {
      const int row = at / (4 * kTermQuads), term = at % (4 * kTermQuads);
      shared.terms[row][term / 4].at[term % 4] = Term(operands, start + row, first_term + term);
    }
    __syncthreads();
    for (int row = group; group < kGroups && row < rows; row += kGroups) {
      const Quad cotangents = shared.cotangents[row][top], terms = shared.terms[row][left];
      BJ_UNROLL for (int at = 0; at < 16; at++) {
        sums[at / 4][at % 4] = fmaf(cotangents.at[at / 4], terms.at[at % 4], sums[at / 4][at % 4]);
      }
    }
  }
  BJ_UNROLL for (int at = 0; at < 16; at++) {
    const int c = first_class + 4 * top + at / 4, term = first_term + 4 * left + at % 4;
    if (group < kGroups && c < kClasses && term < kTerms) {
      operands.totals[((part * kGroups + group) * kClasses + c) * kTerms + term] = sums[at / 4][at % 4];
    }
  }
}
