// Whitenings of a row with gaps or errors that one thread finds by itself. `reference/observed.py` explains them.
//
// Each has `Prepare`, which takes a form's matrices and finds `log_det`, or -½ ln |Σ| of the visible block; and
// `Apply`, which whitens residuals that are 0 where hidden.
#pragma once

#include "observation.cuh"

// The matrices are the variances.
class DiagonalWhitening {
 public:
  BJ_DEVICE DiagonalWhitening(const Operands& /*operands*/, const Observation& /*row*/) {}

  BJ_DEVICE void Prepare(const Observation& row, int /*form*/, Floats variances, float /*whole_log_det*/) {
    LogProduct determinant;
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
      scales_[j] = Contains(row.visible, j) ? rsqrtf(row.WithNoise(variances[j], j, j)) : 1;
      determinant.Times(scales_[j]);
    }
    log_det = determinant.Value();
  }

  BJ_DEVICE void Apply(Features& residuals) const {
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) residuals[j] *= scales_[j];
  }

  float log_det;

 private:
  Features scales_;
};

// The matrices are the covariance's lower triangle, or its diagonal.
class NoisyWhitening {
 public:
  BJ_DEVICE NoisyWhitening(const Operands& /*operands*/, const Observation& /*row*/) {}

  BJ_DEVICE void Prepare(const Observation& row, int /*form*/, Floats covariance, float /*whole_log_det*/) {
    const auto entry = [&](int i, int j) {
      return row.WithNoise(kDense ? covariance[Packed(i, j)] : i == j ? covariance[i] : 0, i, j);
    };
    log_det = root_.Factor(entry, row.visible);
  }

  BJ_DEVICE void Apply(Features& residuals) const { root_.Forward(residuals); }

  float log_det;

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
  BJ_DEVICE GapWhitening(const Operands& /*operands*/, const Observation& row)
      : fills_(2 * CountOf(row.visible) >= kFeatures),
        warp_has_gaps_(__any_sync(kAllLanes, row.visible != kAllFeatures)) {}

  BJ_DEVICE void Prepare(const Observation& row, int /*form*/, Floats matrices, float whole_log_det) {
    precision_ = matrices.After(kEntries);
    const Floats block = fills_ ? precision_ : matrices;
    const auto entry = [&](int i, int j) { return block[Packed(i, j)]; };
    log_det = fills_ ? whole_log_det : 0;
    if (warp_has_gaps_) log_det += root_.Factor(entry, fills_ ? ~row.visible : row.visible);
  }

  BJ_DEVICE void Apply(Features& residuals) const {
    if (!fills_) return root_.Forward(residuals);
    Features filled = {};
    if (warp_has_gaps_) {
      BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
        BJ_UNROLL for (int j = 0; j <= i; j++) {
          filled[i] = fmaf(precision_[Packed(i, j)], residuals[j], filled[i]);
          if (j < i) filled[j] = fmaf(precision_[Packed(i, j)], residuals[i], filled[j]);
        }
      }
      root_.Forward(filled);
      root_.Backward(filled);
    }
    const Floats factor = precision_.After(kEntries);
    BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
      filled[i] = residuals[i] - filled[i];
      residuals[i] = 0;
      BJ_UNROLL for (int j = 0; j <= i; j++) residuals[i] = fmaf(factor[Packed(i, j)], filled[j], residuals[i]);
    }
  }

  float log_det;

 private:
  Cholesky root_;
  Floats precision_;
  const bool fills_, warp_has_gaps_;
};
