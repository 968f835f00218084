// `quadratic` for forms that share a covariance. Their rule is linear, as `tied.py` explains.
#pragma once

#include "whitening.cuh"

// After its fields, a record has the weights of the linear rule.
class TiedDistances {
 public:
  using Shared = Reader::Shared;
  // Σ⁻¹ times the row's step from its nearest mean. Only far-flung classes need it, so it stays out of the registers.
  struct Local {
    RowValues solved;
  };

  BJ_DEVICE TiedDistances(const Operands& operands, Shared& shared, Local& local)
      : operands_(operands), local_(local), are_far_apart_(*operands.are_far_apart) {
    BJ_EACH_ROW(r) {
      Reader::Read(operands, operands.x, shared, r, 0, centered_[r]);
      count[r] = *operands.num_used;
    }
  }

  BJ_DEVICE void Prepare(Records& records) {
    RowValues x;
    const Floats center = Floats::At(operands_.center);
    BJ_EACH_ROW(r) {
      nan_if_bad[r] = NanIfUnusable(centered_[r]);
      BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
        x[r][j] = centered_[r][j];
        centered_[r][j] -= center[j];
      }
    }
    if (!(kNeedsDistances || are_far_apart_)) return;
    LogSum best[kRowsPerThread];
    records.ForEach([&](int form, Floats record) { BJ_EACH_ROW(r) best[r].Add(form, Linear(record, r)); });
    BJ_EACH_ROW(r) {
      nearest_[r] = best[r].place;
      nearest_linear_[r] = are_far_apart_ ? 0 : best[r].largest;
      if (are_far_apart_) SolveStep(r);
    }
    if constexpr (kNeedsDistances) {
      BJ_EACH_ROW(r) {
        const float *high = Row(operands_.means, nearest_[r]), *low = Row(operands_.mean_remainders, nearest_[r]);
        BJ_UNROLL for (int j = 0; j < kFeatures; j++) x[r][j] = (x[r][j] - high[j]) - low[j];
      }
      AddWhitenedSquares(Floats::At(operands_.whitening), x, least_);
    }
  }

  // The distance to the nearest mean is measured. The linear scores give the others from there.
  BJ_DEVICE void Measure(int form, Floats record, Distance (&measured)[kRowsPerThread]) const {
    float linear[kRowsPerThread];
    if (are_far_apart_) {
      BJ_EACH_ROW(r) linear[r] = AboutNearestMean(form, r);
    } else {
      BJ_EACH_ROW(r) linear[r] = Linear(record, r);
    }
    BJ_EACH_ROW(r) measured[r] = {fmaf(nearest_linear_[r] - linear[r], 2, least_[r]), linear[r], record[kLogDet]};
  }

  float nan_if_bad[kRowsPerThread];
  int count[kRowsPerThread];

 private:
  BJ_DEVICE static const float* Row(const float* table, int form) {
    return table + static_cast<long long>(form) * kFeatures;
  }

  BJ_DEVICE float Linear(Floats record, int r) const {
    const Floats weights = record.After(kFields);
    float sum = 0;
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) sum = fmaf(weights[j], centered_[r][j], sum);
    return sum + record[kBias];
  }

  // It takes two products with W, in place. Forming the precision would square its condition number.
  BJ_DEVICE void SolveStep(int r) {
    const long long row = RowToRead(operands_, PlaceInBlock(r));
    const float *high = Row(operands_.means, nearest_[r]), *low = Row(operands_.mean_remainders, nearest_[r]);
    const float* factor = operands_.factor;
    float* solved = local_.solved[r];
    BJ_LOOP for (int j = 0; j < kFeatures; j++) {
      const float step = (Reader::At(operands_.x, row, j) - high[j]) - low[j];
      solved[j] = kDense ? step : step * factor[j] * factor[j];
    }
    BJ_LOOP for (int i = kFeatures - 1; kDense && i >= 0; i--) {
      float sum = 0;
      BJ_LOOP for (int j = 0; j <= i; j++) sum = fmaf(factor[i * kFeatures + j], solved[j], sum);
      solved[i] = sum;
    }
    BJ_LOOP for (int j = 0; kDense && j < kFeatures; j++) {
      float sum = 0;
      BJ_LOOP for (int i = j; i < kFeatures; i++) sum = fmaf(factor[i * kFeatures + j], solved[i], sum);
      solved[j] = sum;
    }
  }

  // Minus half the squared distance, less that to the nearest mean. Nothing large cancels in this form.
  BJ_DEVICE float AboutNearestMean(int form, int r) const {
    float sum = 0;
    BJ_LOOP for (int j = 0; j < kFeatures; j++) {
      const auto difference = [&](const float* table) { return Row(table, form)[j] - Row(table, nearest_[r])[j]; };
      const float slope = fmaf(difference(operands_.corner_weights), -0.5F, local_.solved[r][j]);
      sum = fmaf(difference(operands_.means) + difference(operands_.mean_remainders), slope, sum);
    }
    return sum;
  }

  const Operands& operands_;
  Local& local_;
  // Whether the linear rule would lose too many digits.
  const bool are_far_apart_;
  RowValues centered_;
  int nearest_[kRowsPerThread] = {};
  float nearest_linear_[kRowsPerThread] = {}, least_[kRowsPerThread] = {};
};

using Scorer = FormScorer<TiedDistances>;

#include "scoring.cuh"
