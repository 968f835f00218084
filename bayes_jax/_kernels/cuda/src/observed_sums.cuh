// `form_sums.cuh` for rows with gaps or errors. `observed_sums.h` explains `Y`.
//
// Everything is whitened by the form. With `e` a row's expected deviation, the totals are the scalars, `Σ w e`, and
// `Σ (w e e' - g Y' Y)`. After its fields, a record has the mean, its remainder, the covariance and its coloring.
#pragma once

#include "block_sums.cuh"
#include "observation.cuh"

class ObservedRow {
 public:
  using Sums = TermSums<kScalars + kFeatures + (kDense ? Packed(kFeatures, 0) : kFeatures)>;
  static constexpr int kTotals = Sums::kTotals;
  union Shared {
    Observation::Shared rows;
    Sums::Shared sums;
  };

  template <class RowAt>
  BJ_DEVICE ObservedRow(const Operands& operands, Shared& shared, RowAt row_at)
      : row_(operands, shared.rows, row_at), shared_(shared) {}

  BJ_DEVICE bool IsGood() const { return row_.is_good; }
  BJ_DEVICE int Count() const { return row_.Count(); }

  BJ_DEVICE void WriteRow(const Operands& operands, long long row) const {
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
      const float scale = row_.Slope(j);
      if constexpr (has::of_x) operands.of_x[row * kFeatures + j] = slopes_[j] * scale;
      if constexpr (has::of_errors) {
        operands.of_errors[row * kFeatures + j] = noise_slopes_[j] * sqrtf(row_.WithNoise(0, j, j)) * scale;
      }
    }
  }

 protected:
  BJ_DEVICE float Residual(Floats record, int j, FeatureSet seen) const {
    const Floats high = record.After(kFields);
    return Contains(seen, j) ? (row_.x[j] - high[j]) - high.After(kFeatures)[j] : 0;
  }

  BJ_DEVICE static Floats Matrices(Floats record) { return record.After(kFields).After(kFeatures).After(kFeatures); }

  // `solved` is the row's residual times the inverse of its covariance, and `precision` is on that inverse's diagonal.
  BJ_DEVICE void AddSlopes(int j, float solved, float precision, const Weights& weights) {
    if (!weights.Counts()) return;
    const float weighted = weights.distance * solved;
    if constexpr (has::of_x) slopes_[j] -= weighted;
    if constexpr (has::of_errors) noise_slopes_[j] += fmaf(weighted, solved, -weights.density * precision);
  }

  Observation row_;
  Shared& shared_;

 private:
  // The cotangent of the row so far, and twice that of its variances.
  float slopes_[has::of_x ? kFeatures : 1] = {}, noise_slopes_[has::of_errors ? kFeatures : 1] = {};
};

class DiagonalSummer : public ObservedRow {
 public:
  using ObservedRow::ObservedRow;

  BJ_DEVICE Measured Measure(Floats record) const {
    LogProduct determinant;
    float squared = 0;
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
      const float scale = Scale(record, j), whitened = Residual(record, j, row_.visible) * scale;
      determinant.Times(Contains(row_.visible, j) ? scale : 1);
      squared = fmaf(whitened, whitened, squared);
    }
    return {squared, determinant.Value() - row_.LogVolume()};
  }

  BJ_DEVICE void Add(Floats record, const Weights& weights, float* totals) {
    Sums sums(shared_.sums, weights, totals);
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
      const float scale = Scale(record, j), whitened = Residual(record, j, row_.visible) * scale;
      const float gain = scale * Matrices(record).After(kFeatures)[j], expected = gain * whitened;
      AddSlopes(j, whitened * scale, scale * scale, weights);
      if constexpr (has::totals) {
        sums.Add(kScalars + 2 * j, weights.distance * expected);
        sums.Add(kScalars + 2 * j + 1, fmaf(weights.distance * expected, expected, -weights.density * gain * gain));
      }
    }
  }

 private:
  BJ_DEVICE float Scale(Floats record, int j) const {
    return Contains(row_.visible, j) ? rsqrtf(row_.WithNoise(Matrices(record)[j], j, j)) : 0;
  }
};

// A row with no errors and few gaps factors the hidden block of the precision, which keeps the digits of an
// ill-conditioned form. With the features reversed, W' is a lower triangle and takes the coloring's place in the same
// steps. They then give `I - Y' Y`. For such rows a record goes on with its reversed mean, remainder, precision and W'.
class DenseSummer : public ObservedRow {
  static constexpr int kEntries = Packed(kFeatures, 0), kLast = kFeatures - 1;

 public:
  template <class RowAt>
  BJ_DEVICE DenseSummer(const Operands& operands, Shared& shared, RowAt row_at)
      : ObservedRow(operands, shared, row_at),
        fills_(!has::errors && 2 * __popc(row_.visible) >= kFeatures),
        seen_(row_.visible) {
    if (!fills_) return;
    Reverse(row_.x);
    seen_ = 0;
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) seen_ |= FeatureSet{Contains(row_.visible, kLast - j)} << j;
  }

  BJ_DEVICE Measured Measure(Floats record) {
    const Floats part = PartOf(record), block = Matrices(part), root = block.After(kEntries);
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
      solved_[j] = Residual(part, j, seen_);
      expected_[j] = 0;
    }
    if (fills_) {
      AddTransposedProduct(root, 1, solved_, expected_);
      Multiply(root, expected_, solved_);
    }
    const auto entry = [&](int i, int j) { return row_.WithNoise(block[Packed(i, j)], i, j); };
    const float log_det = cholesky_.Factor(entry, fills_ ? ~seen_ : seen_) + (fills_ ? record[kLogDet] : 0);
    cholesky_.Forward(solved_);
    const float squared = SumOfSquares(solved_);
    cholesky_.Backward(solved_);
    // Without this, the compiler for sm_100 loads the root while the factor still needs the registers.
    __syncthreads();
    AddTransposedProduct(root, fills_ ? -1 : 1, solved_, expected_);
    return {fills_ ? SumOfSquares(expected_) : squared, log_det - row_.LogVolume()};
  }

  BJ_DEVICE void Add(Floats record, const Weights& weights, float* totals) {
    const Floats root = Matrices(PartOf(record)).After(kEntries);
    if constexpr (has::of_x || has::of_errors) {
      if (fills_) Multiply(root, expected_, solved_);
      BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
        AddSlopes(j, fills_ ? solved_[kLast - j] : solved_[j], has::of_errors ? cholesky_.InverseDiagonal(j) : 0,
                  weights);
      }
    }
    if constexpr (has::totals) {
      // Without this, the compiler holds the root in registers from its last use on, and there are none to spare.
      __syncthreads();
      cholesky_.BecomeGramOfSolved(root);
      Sums sums(shared_.sums, weights, totals);
      if (fills_) Reverse(expected_);
      BJ_UNROLL for (int i = 0; i < kFeatures; i++) sums.Add(kScalars + i, weights.distance * expected_[i]);
      BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
        BJ_UNROLL for (int j = 0; j <= i; j++) {
          const float explained =
              fills_ ? float(i == j) - cholesky_.Below(kLast - j, kLast - i) : cholesky_.Below(i, j);
          sums.Add(kScalars + kFeatures + Packed(i, j),
                   fmaf(weights.distance * expected_[i], expected_[j], -weights.density * explained));
        }
      }
    }
  }

 private:
  // It is as if the fields came right before the part that the row reads.
  BJ_DEVICE Floats PartOf(Floats record) const {
    return fills_ ? record.After(kFeatures).After(kFeatures).After(kEntries).After(kEntries) : record;
  }

  BJ_DEVICE static void Reverse(Features& values) {
    BJ_UNROLL for (int j = 0; j < kFeatures / 2; j++) {
      const float first = values[j];
      values[j] = values[kLast - j];
      values[kLast - j] = first;
    }
  }

  BJ_DEVICE static void Multiply(Floats lower, const Features& vector, Features& to) {
    BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
      to[i] = 0;
      BJ_UNROLL for (int j = 0; j <= i; j++) to[i] = fmaf(lower[Packed(i, j)], vector[j], to[i]);
    }
  }

  BJ_DEVICE static void AddTransposedProduct(Floats lower, float sign, const Features& vector, Features& to) {
    BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
      BJ_UNROLL for (int j = 0; j <= i; j++) to[j] = fmaf(lower[Packed(i, j)], sign * vector[i], to[j]);
    }
  }

  Cholesky cholesky_;
  const bool fills_;
  // These, and the row itself, are reversed if it fills its gaps.
  FeatureSet seen_;
  Features solved_, expected_;
};

using Summer = Either<kDense, DenseSummer, DiagonalSummer>::Type;
static_assert(Summer::kTotals == kTotals);

#include "form_sums.cuh"
