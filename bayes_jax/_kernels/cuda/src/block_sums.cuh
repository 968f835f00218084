// What the summers of `form_sums.cuh` share.
#pragma once

#include "fields.cuh"

struct Measured {
  float squared;
  // -½ ln |Σ| of the visible features.
  float log_det;
};

// A row's weights under a form, and its terms of two more sums.
struct Weights {
  float density, distance, df, log_likelihood;

  // A row that does not count may have values that are not finite.
  BJ_DEVICE bool Counts() const { return density != 0 || distance != 0; }
};

// The totals start with those of the density's weight, `df` and the log-likelihood.
constexpr int kScalars = 3;

// Adds up a list of terms over a block's threads, a batch at a time. Each group of threads has a copy of the totals.
template <int kTerms>
class TermSums {
  static constexpr int kBatch = 32;

 public:
  static constexpr int kTotals = kThreads / kBatch * kTerms;
  // An odd stride puts the threads of a warp on different banks.
  struct Shared {
    float terms[kThreads][kBatch + 1];
  };

  BJ_DEVICE TermSums(Shared& shared, const Weights& weights, float* totals)
      : shared_(shared), counts_(weights.Counts()), totals_(totals) {
    const float scalars[kScalars] = {weights.density, weights.df, weights.log_likelihood};
    BJ_UNROLL for (int i = 0; i < kScalars; i++) shared_.terms[threadIdx.x][i] = scalars[i];
  }

  // All threads of a block must call it together, for each term after the scalars in turn.
  BJ_DEVICE void Add(int term, float value) {
    shared_.terms[threadIdx.x][term % kBatch] = counts_ ? value : 0;
    if (term % kBatch < kBatch - 1 && term < kTerms - 1) return;
    __syncthreads();
    const int group = int(threadIdx.x) / kBatch, column = int(threadIdx.x) % kBatch;
    if (column <= term % kBatch) {
      float sum = 0;
      for (int row = 0; row < kBatch; row++) sum += shared_.terms[group * kBatch + row][column];
      totals_[group * kTerms + term / kBatch * kBatch + column] += sum;
    }
    __syncthreads();
  }

 private:
  Shared& shared_;
  const bool counts_;
  float* totals_;
};
