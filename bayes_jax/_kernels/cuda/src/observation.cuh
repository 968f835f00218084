// A thread's row with its gaps and errors, checked as `Rows.cleaned` does it, in the units of `rows_in_units`.
#pragma once

#include "cholesky.cuh"
#include "rows.cuh"

static_assert(kRowsPerThread == 1 && kFeatures <= 64);

class Observation {
  // `ERROR_HEADROOM` in `units.py` sets it.
  static constexpr int kMaxErrorExponent = 60;
  using ErrorReader = RowReader<ErrorValue, kErrorsPerRow == kFeatures ? kFeatures : 1>;

 public:
  union Shared {
    Reader::Shared rows;
    ErrorReader::Shared errors;
  };

  // `row_at` gives the row for each place in the block.
  template <class RowAt>
  BJ_DEVICE Observation(const Operands& operands, Shared& shared, RowAt row_at)
      : used_(*reinterpret_cast<const FeatureSet*>(operands.used)) {
    Reader::Read(operands.x, row_at, shared.rows, 0, 0, x);
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
      const bool is_visible = !kMissing || IsNumber(x[j]);
      visible |= FeatureSet{is_visible} << j;
      is_good &= !is_visible || IsUsable(x[j]);
      // An unused column is a standard normal held at 0.
      x[j] = IsUsable(x[j]) && Contains(used_, j) ? x[j] : 0;
    }
    if constexpr (kCorrelated) {
      matrix_ = operands.errors + row_at(PlaceInBlock(0)) * kErrorsPerRow;
      CheckMatrix();
      BJ_UNROLL for (int j = 0; j < kFeatures; j++) { ChangeUnit(operands, j, sqrtf(Entry(j, j, visible & used_))); }
    } else if constexpr (has::errors) {
      float deviations[kErrorsPerRow == kFeatures ? kFeatures : 1];
      ErrorReader::Read(operands.errors, row_at, shared.errors, 0, 0, deviations);
      BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
        const float deviation = deviations[kErrorsPerRow == kFeatures ? j : 0];
        const bool is_deviation = deviation >= 0 && deviation < Infinity();
        is_good &= is_deviation || !Contains(visible, j);
        const float kept = is_deviation && Contains(visible & used_, j) ? deviation : 0;
        ChangeUnit(operands, j, kept);
        const float scaled = kept * scales_[j];
        variances_[j] = scaled * scaled;
      }
    } else {
      BJ_UNROLL for (int j = 0; j < kFeatures; j++) ChangeUnit(operands, j, 0);
    }
  }

  BJ_DEVICE int Count() const { return CountOf(visible & used_); }

  // What a log-density gains in the row's units.
  BJ_DEVICE float LogVolume() const { return float(total_exponent_) * kLn2; }

  // What a value was multiplied by on its way in, which is 0 if it is not read.
  BJ_DEVICE float Slope(int j) const { return Contains(visible & used_, j) ? scales_[j] : 0; }

  // Adds the noise to an entry of a covariance.
  BJ_DEVICE float WithNoise(float entry, int i, int j) const {
    if constexpr (kCorrelated) return entry + Symmetric(i, j, visible & used_) * scales_[i] * ScaleAt(j);
    return has::errors && i == j ? entry + variances_[i] : entry;
  }

  Features x;
  FeatureSet visible = 0;
  bool is_good = true;

 private:
  // This takes a running index, and still leaves the array in the registers.
  BJ_DEVICE float ScaleAt(int j) const {
    float scale = 0;
    BJ_UNROLL for (int i = 0; i < kFeatures; i++) scale = i == j ? scales_[i] : scale;
    return scale;
  }

  // Gives a value the unit of its column, or a larger one if its error bar needs that.
  BJ_DEVICE void ChangeUnit(const Operands& operands, int j, float deviation) {
    const int of_error = int(__float_as_uint(deviation) >> 23 & 0xffU) - 127 - kMaxErrorExponent;
    const int exponent = has::errors ? Max(operands.unit_exponents[j], of_error) : operands.unit_exponents[j];
    const float scale = PowerOfTwo(-exponent), value = x[j] * scale;
    is_good &= IsUsable(value);
    x[j] = IsUsable(value) ? value : 0;
    total_exponent_ += Contains(visible, j) ? exponent : 0;
    scales_[j] = scale;
  }

  // A row's error covariance is too large for the registers, so it is read again from the cache for each class.
  BJ_DEVICE float Entry(int i, int j, FeatureSet among) const {
    return Contains(among, i) && Contains(among, j) ? Widen(matrix_[i * kFeatures + j]) : 0;
  }

  BJ_DEVICE float Symmetric(int i, int j, FeatureSet among) const {
    const float entry = Entry(i, j, among);
    return i == j ? entry : fmaf(Entry(j, i, among) - entry, 0.5F, entry);
  }

  // This is `is_covariance`: the matrix must be symmetric and positive semidefinite, to the precision of a float.
  BJ_DEVICE void CheckMatrix() {
    BJ_LOOP for (int i = 0; i < kFeatures; i++) {
      BJ_LOOP for (int j = 0; j <= i; j++) {
        const float scale = sqrtf(fabsf(Entry(i, i, visible))) * sqrtf(fabsf(Entry(j, j, visible)));
        const float entry = Entry(i, j, visible);
        is_good &= fabsf(entry - Entry(j, i, visible)) <= 1e-3F * scale && (scale > 0 || entry == 0);
      }
    }
    Cholesky root;
    const auto with_slack = [&](int i, int j) {
      const float entry = Symmetric(i, j, visible);
      return i != j ? entry : entry == 0 ? 1 : fmaf(entry, 4 * kFeatures * kEpsilon, entry);
    };
    is_good &= IsNumber(root.Factor(with_slack, kAllFeatures));
  }

  const FeatureSet used_;
  // The variances of the error bars, and the inverses of the values' units.
  Features variances_ = {}, scales_ = {};
  int total_exponent_ = 0;
  const ErrorValue* matrix_ = nullptr;
};
