// A row's whitening, less what its sources of error explain. `sources.py` states the least squares.
#pragma once

#include "row_whitening.cuh"
#include "warp_whitening.cuh"

// A whitened vector has an entry for each feature, and then one for each source.
constexpr int kWhitenedLength = kFeatures + kSources;

// Vectors in shared memory need no unrolled loops, which would only fill the registers.
#define BJ_EACH_ENTRY(j, count) BJ_UNROLL_BY(kRowsAreShared ? 8 : (count)) for (int j = 0; j < (count); j++)

using Basis = float[Max(kSources, 1)][kWhitenedLength];

template <Slot kSlot>
using RowVector = typename Either<kRowsAreShared, SharedVector<kSlot>, Features>::Type;

template <Slot kSlot>
struct Whitened {
  RowVector<kSlot> features;
  float sources[Max(kSources, 1)];

  BJ_DEVICE float& operator[](int j) { return j < kFeatures ? features[j] : sources[Max(j - kFeatures, 0)]; }
};

template <Slot kFirst, Slot kSecond>
BJ_DEVICE float Dot(Whitened<kFirst>& first, Whitened<kSecond>& second) {
  float sum = 0;
  BJ_EACH_ENTRY(j, kWhitenedLength) sum = fmaf(first[j], second[j], sum);
  return sum;
}

class Whitening {
  using OneThread = Either<has::errors, NoisyWhitening, GapWhitening>::Type;
  using Factored = Either<kRowsAreShared, WarpWhitening<>, OneThread>::Type;
  using Diagonal = Either<kRowsAreShared, SharedDiagonalWhitening<>, DiagonalWhitening>::Type;
  // A small basis stays in the registers. A larger one is left to the cache.
  static constexpr int kUnrolledSources = kSources * kWhitenedLength <= 64 ? Max(kSources, 1) : 1;

 public:
  BJ_DEVICE Whitening(const Operands& operands, const Observation& row, Basis& basis)
      : operands_(operands),
        plain_(operands, row),
        lengths_(operands.sources + (kSources > 0 ? RowToRead(operands, PlaceInBlock(0)) * (2 * kSources + 1) : 0)),
        visible_(row.visible),
        basis_(basis) {}

  // How many directions an infinite error hides.
  BJ_DEVICE int LostDirections() const {
    int count = 0;
    for (int s = 0; s < kSources; s++) count += Slack(s) == 0;
    return count;
  }

  // `form` is 0 if the matrices are tied. The basis comes from modified Gram-Schmidt.
  BJ_DEVICE void Prepare(const Observation& row, int form, Floats matrices, float whole_log_det) {
    plain_.Prepare(row, form, matrices, whole_log_det);
    if constexpr (kSources > 0) {
      log_term_ = lengths_[2 * kSources];
      BJ_UNROLL_BY(kUnrolledSources) for (int s = 0; s < kSources; s++) {
        Whitened<kWork> rest;
        BJ_UNROLL for (int j = 0; j < kFeatures; j++) rest[j] = Direction(s, j);
        plain_.Apply(rest.features);
        BJ_UNROLL for (int k = 0; k < kSources; k++) rest.sources[k] = k == s ? Slack(s) : 0;
        TakeOut(s, rest);
        const float height = sqrtf(Dot(rest, rest)), inverse = height > 0 ? 1 / height : 0;
        BJ_UNROLL for (int j = 0; j < kWhitenedLength; j++) basis_[s][j] = rest[j] * inverse;
        log_term_ -= logf(height);
      }
    }
  }

  // The features must be 0 where they are hidden.
  BJ_DEVICE void Apply(Whitened<kWork>& vector) {
    plain_.Apply(vector.features);
    BJ_UNROLL for (int s = 0; s < kSources; s++) vector.sources[s] = 0;
    TakeOut(kSources, vector);
  }

  // It is -½ ln |Σ| of what was seen, and is known once a vector has been whitened.
  BJ_DEVICE float LogDet() const { return kSources > 0 ? plain_.log_det + log_term_ : plain_.log_det; }

  // An entry of the covariance of the sources whose errors are finite.
  BJ_DEVICE float SourceNoise(int i, int j) const {
    float sum = 0;
    BJ_LOOP for (int s = 0; s < kSources; s++) {
      if (Slack(s) > 0) sum = fmaf(Direction(s, i) / Slack(s), Direction(s, j) / Slack(s), sum);
    }
    return sum;
  }

 private:
  BJ_DEVICE float Slack(int s) const { return lengths_[kSources + s]; }
  BJ_DEVICE float Direction(int s, int j) const {
    return Contains(visible_, j) ? lengths_[s] * operands_.mixing[s * kFeatures + j] : 0;
  }

  BJ_DEVICE void TakeOut(int count, Whitened<kWork>& vector) const {
    BJ_UNROLL_BY(kUnrolledSources) for (int s = 0; s < kSources; s++) {
      if (s >= count) break;
      float part = 0;
      BJ_UNROLL for (int j = 0; j < kWhitenedLength; j++) part = fmaf(vector[j], basis_[s][j], part);
      BJ_UNROLL for (int j = 0; j < kWhitenedLength; j++) vector[j] = fmaf(-part, basis_[s][j], vector[j]);
    }
  }

  const Operands& operands_;
  Either<kDense || kCorrelated, Factored, Diagonal>::Type plain_;
  // The row's lengths, then its slacks, and then a term of the log-determinant.
  const float* lengths_;
  const FeatureSet visible_;
  float log_term_;
  // The owner keeps it, since an array with a running index takes all of its object out of the registers.
  Basis& basis_;
};
