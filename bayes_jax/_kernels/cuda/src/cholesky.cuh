// The Cholesky factor of a small matrix, which one thread finds by itself.
#pragma once

#include "basics.cuh"

using Features = float[kFeatures];

BJ_DEVICE float SumOfSquares(const Features& values) {
  float sum = 0;
  BJ_UNROLL for (int j = 0; j < kFeatures; j++) sum = fmaf(values[j], values[j], sum);
  return sum;
}

// Bit j stands for feature j.
using FeatureSet = Either<(kFeatures > 32), unsigned long long, unsigned>::Type;

constexpr FeatureSet kAllFeatures = ~FeatureSet{0} >> (8 * sizeof(FeatureSet) - kFeatures);

BJ_DEVICE int CountOf(FeatureSet set) { return kFeatures > 32 ? __popcll(set) : __popc(unsigned(set)); }

BJ_DEVICE bool Contains(FeatureSet set, int j) { return (set >> j) & 1U; }

// It factors the block of the features that are kept. The others get an inverse pivot of 0, which clears their
// columns and their solutions. So all threads run the same instructions, whatever their rows hide.
class Cholesky {
 public:
  // `entry(i, j)` gives the lower triangle, and must be finite also outside the block. The result is -½ ln |block|,
  // or NaN if the block is not positive definite.
  template <class Entry>
  BJ_DEVICE float Factor(Entry entry, FeatureSet kept) {
    LogProduct determinant;
    BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
      BJ_UNROLL for (int j = 0; j <= i; j++) {
        float rest = entry(i, j);
        BJ_UNROLL for (int k = 0; k < j; k++) rest = fmaf(-lower_[Packed(i, k)], lower_[Packed(j, k)], rest);
        if (j < i) {
          lower_[Packed(i, j)] = rest * InversePivot(j);
        } else {
          const float inverse = rsqrtf(Contains(kept, i) ? rest : 1);
          determinant.Times(inverse);
          lower_[Packed(i, i)] = Contains(kept, i) ? inverse : 0;
        }
      }
    }
    return determinant.Value();
  }

  // Multiplies by L⁻¹.
  BJ_DEVICE void Forward(Features& vector) const {
    BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
      BJ_UNROLL for (int j = 0; j < i; j++) vector[i] = fmaf(-lower_[Packed(i, j)], vector[j], vector[i]);
      vector[i] *= InversePivot(i);
    }
  }

  // Multiplies by L⁻ᵀ.
  BJ_DEVICE void Backward(Features& vector) const {
    BJ_UNROLL for (int i = kFeatures - 1; i >= 0; i--) {
      vector[i] *= InversePivot(i);
      BJ_UNROLL for (int j = 0; j < i; j++) vector[j] = fmaf(-lower_[Packed(i, j)], vector[i], vector[j]);
    }
  }

  // An entry on the diagonal of the block's inverse.
  BJ_DEVICE float InverseDiagonal(int j) const {
    Features column;
    float sum = 0;
    BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
      if (i < j) continue;
      float rest = i == j;
      BJ_UNROLL for (int k = 0; k < i; k++) {
        if (k >= j) rest = fmaf(-lower_[Packed(i, k)], column[k], rest);
      }
      column[i] = rest * InversePivot(i);
      sum = fmaf(column[i], column[i], sum);
    }
    return sum;
  }

  // Replaces the factor by the lower triangle of Y' Y, where Y is L⁻¹ times a lower triangle. `Below` then reads that.
  BJ_DEVICE void BecomeGramOfSolved(Floats triangle) {
    BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
      BJ_UNROLL for (int j = 0; j <= i; j++) {
        float rest = triangle[Packed(i, j)];
        BJ_UNROLL for (int k = j; k < i; k++) rest = fmaf(-lower_[Packed(i, k)], lower_[Packed(k, j)], rest);
        lower_[Packed(i, j)] = rest * InversePivot(i);
      }
    }
    BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
      BJ_UNROLL for (int j = 0; j <= i; j++) {
        float sum = 0;
        BJ_UNROLL for (int k = i; k < kFeatures; k++) sum = fmaf(lower_[Packed(k, i)], lower_[Packed(k, j)], sum);
        lower_[Packed(i, j)] = sum;
      }
    }
  }

  BJ_DEVICE float InversePivot(int j) const { return lower_[Packed(j, j)]; }
  BJ_DEVICE float Below(int i, int j) const { return lower_[Packed(i, j)]; }

 private:
  float lower_[Packed(kFeatures, 0)];
};
