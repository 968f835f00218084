// `quadratic_observed`: gaps and errors give each row covariances of its own. `reference/observed.py` explains it.
//
// Each whitening has `Prepare`, which takes a form's matrices and returns -½ ln |Σ| of the visible block, and
// `Apply`, which whitens residuals that are 0 where hidden.
#pragma once

#include "forms.cuh"
#include "observation.cuh"

// The matrices are the variances.
class DiagonalWhitening {
 public:
  BJ_DEVICE float Prepare(const Observation& row, Floats variances, float /*whole_log_det*/) {
    LogProduct determinant;
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
      scales_[j] = Contains(row.visible, j) ? rsqrtf(row.WithNoise(variances[j], j, j)) : 1;
      determinant.Times(scales_[j]);
    }
    return determinant.Value();
  }

  BJ_DEVICE void Apply(Features& residuals) const {
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) residuals[j] *= scales_[j];
  }

 private:
  Features scales_;
};

// The matrices are the covariance's lower triangle, or its diagonal.
class NoisyWhitening {
 public:
  BJ_DEVICE float Prepare(const Observation& row, Floats covariance, float /*whole_log_det*/) {
    const auto entry = [&](int i, int j) {
      return row.WithNoise(kDense ? covariance[Packed(i, j)] : i == j ? covariance[i] : 0, i, j);
    };
    return root_.Factor(entry, row.visible);
  }

  BJ_DEVICE void Apply(Features& residuals) const { root_.Forward(residuals); }

 private:
  Cholesky root_;
};

// The matrices are the lower triangles of the covariance, the precision and W.
//
// With few features visible, it factors their block of the covariance. With few hidden, it factors their block of
// the precision, fills them in, and whitens the whole row. That keeps the digits of an ill-conditioned covariance.
class GapWhitening {
  static constexpr int kEntries = Packed(kFeatures, 0);

 public:
  BJ_DEVICE float Prepare(const Observation& row, Floats matrices, float whole_log_det) {
    fills_ = 2 * __popc(row.visible) >= kFeatures;
    precision_ = matrices.After(kEntries);
    const Floats block = fills_ ? precision_ : matrices;
    const auto entry = [&](int i, int j) { return block[Packed(i, j)]; };
    return root_.Factor(entry, fills_ ? ~row.visible : row.visible) + (fills_ ? whole_log_det : 0);
  }

  BJ_DEVICE void Apply(Features& residuals) const {
    if (!fills_) return root_.Forward(residuals);
    Features filled = {};
    BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
      BJ_UNROLL for (int j = 0; j <= i; j++) {
        filled[i] = fmaf(precision_[Packed(i, j)], residuals[j], filled[i]);
        if (j < i) filled[j] = fmaf(precision_[Packed(i, j)], residuals[i], filled[j]);
      }
    }
    root_.Forward(filled);
    root_.Backward(filled);
    const Floats factor = precision_.After(kEntries);
    BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
      filled[i] = residuals[i] - filled[i];
      residuals[i] = 0;
      BJ_UNROLL for (int j = 0; j <= i; j++) residuals[i] = fmaf(factor[Packed(i, j)], filled[j], residuals[i]);
    }
  }

 private:
  Cholesky root_;
  Floats precision_;
  bool fills_;
};

// After its fields, a record has the mean, the mean's remainder and, unless they are tied, the matrices.
template <class Whitening>
class ObservedDistances {
 public:
  using Shared = Observation::Shared;
  struct Local {};

  BJ_DEVICE ObservedDistances(const Operands& operands, Shared& shared, Local& /*local*/)
      : operands_(operands), row_(operands, shared, [&](int place) { return RowToRead(operands, place); }) {
    nan_if_bad[0] = NanUnless(row_.is_good, 0);
    count[0] = row_.Count();
  }

  // Tied forms share one factor. The distances of a far row all round to one number, so they are measured from the
  // nearest mean, which takes the row's place.
  BJ_DEVICE void Prepare(Records& records) {
    if constexpr (kTied) {
      log_det_ = whitening_.Prepare(row_, Floats::At(operands_.matrices), operands_.records[kLogDet]);
      LogSum nearest;
      records.ForEach([&](int form, Floats record) {
        Features whitened;
        WhitenMean(record, whitened);
        nearest.Add(form, -SumOfSquares(whitened));
      });
      const float* mean = operands_.records + static_cast<long long>(nearest.place) * kRecordLength + kFields;
      BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
        to_row_[j] = Contains(row_.visible, j) ? row_.x[j] - mean[j] : 0;
        row_.x[j] = mean[j];
      }
      whitening_.Apply(to_row_);
    }
  }

  BJ_DEVICE void Measure(int /*form*/, Floats record, Distance (&measured)[1]) {
    if constexpr (!kTied) {
      log_det_ = whitening_.Prepare(row_, record.After(kFields).After(kFeatures).After(kFeatures), record[kLogDet]);
    }
    Features whitened;
    WhitenMean(record, whitened);
    float linear = 0;
    if constexpr (kTied) {
      BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
        linear = fmaf(whitened[j], fmaf(whitened[j], -0.5F, to_row_[j]), linear);
        whitened[j] -= to_row_[j];
      }
    }
    measured[0] = {SumOfSquares(whitened), linear, log_det_ - row_.LogVolume()};
  }

  float nan_if_bad[1];
  int count[1];

 private:
  BJ_DEVICE void WhitenMean(Floats record, Features& to) const {
    const Floats high = record.After(kFields), low = high.After(kFeatures);
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
      to[j] = Contains(row_.visible, j) ? (high[j] - row_.x[j]) + low[j] : 0;
    }
    whitening_.Apply(to);
  }

  const Operands& operands_;
  Observation row_;
  Whitening whitening_;
  Features to_row_;
  float log_det_;
};

using FactoredWhitening = Either<has::errors, NoisyWhitening, GapWhitening>::Type;
using Scorer = FormScorer<ObservedDistances<Either<kDense || kCorrelated, FactoredWhitening, DiagonalWhitening>::Type>>;

#include "scoring.cuh"
