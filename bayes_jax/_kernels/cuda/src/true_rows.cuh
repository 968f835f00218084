// `true_rows`: the mean and variance of each true feature, over all forms. `reference/true_rows.py` explains it.
#pragma once

#include "fields.cuh"
#include "records.cuh"
#include "sources.cuh"

constexpr int kComponents = kRecords / kClasses;
constexpr bool kIsNoisy = has::errors || kSources > 0;
constexpr bool kAreIndependent = !kDense && !kCorrelated && kSources == 0;
// Below this share of a form's variance, a difference would have lost digits, and a product takes over.
constexpr float kSmallShare = 1.0F / 64;

// Each row and its running results. A thread takes its features in a loop, and needs its registers for the factor.
struct Results {
  float x[kThreads][kFeatures | 1], means[kThreads][kFeatures | 1], variances[kThreads][kFeatures | 1];
  float residuals[kThreads][kWhitenedLength | 1];
};

class Imputer {
 public:
  BJ_DEVICE Imputer(const Operands& operands, Observation::Shared& shared, Basis& basis)
      : operands_(operands),
        row_(operands, shared, [&](int place) { return RowToRead(operands, place); }),
        whitening_(operands, row_, basis),
        x_(DynamicShared<Results>().x[threadIdx.x]),
        means_(DynamicShared<Results>().means[threadIdx.x]),
        variances_(DynamicShared<Results>().variances[threadIdx.x]) {
    // A value that was seen exactly stays as it is.
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) x_[j] = means_[j] = row_.x[j], variances_[j] = 0;
    if constexpr (kTied) whitening_.Prepare(row_, 0, Floats::At(operands.matrices), operands.records[kLogDet]);
  }

  BJ_DEVICE void Add(int form, Floats record) {
    const Floats high = record.After(kFields), low = high.After(kFeatures);
    const Floats matrices = kTied ? Floats::At(operands_.matrices) : low.After(kFeatures);
    if constexpr (!kTied) whitening_.Prepare(row_, form, matrices, record[kLogDet]);
    Whitened<kWork> residuals = Whiten([&](int j) { return (x_[j] - high[j]) - low[j]; });
    const long long first_prior = by_row::log_priors ? RowToRead(operands_, PlaceInBlock(0)) * kClasses : 0;
    const float log_weight = operands_.log_priors[first_prior + form / kComponents] + record[kLogProportion];
    if (!Weigh(fmaf(Dot(residuals, residuals), -0.5F, whitening_.LogDet()) + log_weight)) return;
    if constexpr (kAreIndependent) {
      Whitened<kWork> columns = Whiten([&](int j) { return matrices[j]; });
      Whitened<kWork> noise = Whiten([&](int j) { return row_.WithNoise(0, j, j); });
      BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
        const float rest = fmaf(-columns[j], columns[j], matrices[j]);
        const float variance = IsSmall(j, rest, matrices[j]) ? columns[j] * noise[j] : rest;
        Merge(j, high[j] + fmaf(columns[j], residuals[j], low[j]), variance);
      }
    } else {
      float* kept = DynamicShared<Results>().residuals[threadIdx.x];
      BJ_UNROLL for (int i = 0; i < kWhitenedLength; i++) kept[i] = residuals[i];
      for (FeatureSet rest = kIsNoisy ? kAllFeatures : kAllFeatures & ~row_.visible; rest != 0; rest &= rest - 1) {
        const int j = __ffs(rest) - 1;
        const auto covariance = [&](int i) {
          return kDense ? matrices[Packed(Max(i, j), Min(i, j))] : i == j ? matrices[j] : 0;
        };
        Whitened<kWork> column = Whiten(covariance);
        float variance = covariance(j) - Dot(column, column), shift = 0;
        BJ_UNROLL for (int i = 0; i < kWhitenedLength; i++) shift = fmaf(column[i], kept[i], shift);
        if (kIsNoisy && IsSmall(j, variance, covariance(j))) {
          Whitened<kWork> noise = Whiten([&](int i) { return row_.WithNoise(whitening_.SourceNoise(i, j), i, j); });
          variance = Dot(column, noise);
        }
        Merge(j, high[j] + (low[j] + shift), variance);
      }
    }
  }

  BJ_DEVICE void MarkIfBad() {
    if (row_.is_good && IsFinite(joint_.Top())) return;
    BJ_LOOP for (int j = 0; j < kFeatures; j++) means_[j] = variances_[j] = Nan();
  }

 private:
  template <class Entry>
  BJ_DEVICE Whitened<kWork> Whiten(Entry entry) {
    Whitened<kWork> vector;
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) vector[j] = Contains(row_.visible, j) ? entry(j) : 0;
    whitening_.Apply(vector);
    return vector;
  }

  BJ_DEVICE bool IsSmall(int j, float variance, float prior) const {
    return Contains(row_.visible, j) && variance < kSmallShare * prior;
  }

  // Finds the shares of this form and of those before it, and says whether this one counts.
  BJ_DEVICE bool Weigh(float log_joint) {
    const LogSum before = joint_;
    joint_.Add(0, log_joint);
    share_ = expf(log_joint - joint_.largest) / joint_.Total();
    earlier_share_ = expf(before.largest - joint_.largest) * before.Total() / joint_.Total();
    return share_ > 0;
  }

  // The new mean is measured from the heavier of the two, so that a far and light one costs no digits.
  BJ_DEVICE void Merge(int j, float mean, float variance) {
    const float step = mean - means_[j];
    means_[j] = share_ > 0.5F ? fmaf(-earlier_share_, step, mean) : fmaf(share_, step, means_[j]);
    variances_[j] =
        fmaf(share_ * step, earlier_share_ * step, fmaf(share_, fmaxf(variance, 0), earlier_share_ * variances_[j]));
  }

  const Operands& operands_;
  Observation row_;
  Whitening whitening_;
  float *x_, *means_, *variances_;
  LogSum joint_;
  float share_, earlier_share_;
};

extern "C" __global__ void __launch_bounds__(kThreads) bayes_jax_kernel(const Operands operands) {
  __shared__ struct {
    Observation::Shared row;
    Records::Shared records;
  } shared;
  Basis basis;
  Imputer imputer(operands, shared.row, basis);
  Records(operands, shared.records).ForEach([&](int form, Floats record) { imputer.Add(form, record); });
  imputer.MarkIfBad();
  __syncthreads();
  const Results& results = DynamicShared<Results>();
  BJ_SPREAD(at, int(Min<long long>(operands.rows - FirstRow(), kBlockRows)) * kFeatures) {
    operands.true_mean[FirstRow() * kFeatures + at] = results.means[at / kFeatures][at % kFeatures];
    operands.true_variance[FirstRow() * kFeatures + at] = results.variances[at / kFeatures][at % kFeatures];
  }
}
