// `quadratic_observed`: gaps and errors give each row covariances of its own. `reference/observed.py` explains it.
#pragma once

#include "forms.cuh"
#include "sources.cuh"

// After its fields, a record has the mean, the mean's remainder and, unless they are tied, the matrices.
class ObservedDistances {
 public:
  using Shared = Observation::Shared;
  struct Local {
    Basis basis;
  };

  BJ_DEVICE ObservedDistances(const Operands& operands, Shared& shared, Local& local)
      : operands_(operands),
        row_(operands, shared, [&](int place) { return RowToRead(operands, place); }),
        whitening_(operands, row_, local.basis) {
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) x_[j] = row_.x[j];
    nan_if_bad[0] = NanUnless(row_.is_good, 0);
    count[0] = Max(row_.Count() - whitening_.LostDirections(), 0);
  }

  // Tied forms share one factor. The distances of a far row all round to one number, so they are measured from the
  // nearest mean, which takes the row's place.
  BJ_DEVICE void Prepare(Records& records) {
    if constexpr (kTied) {
      whitening_.Prepare(row_, 0, Floats::At(operands_.matrices), operands_.records[kLogDet]);
      Whitened<kWork> whitened;
      LogSum nearest;
      records.ForEach([&](int form, Floats record) {
        WhitenMean(record, whitened);
        nearest.Add(form, -Dot(whitened, whitened));
      });
      const float* mean = operands_.records + static_cast<long long>(nearest.place) * kRecordLength + kFields;
      BJ_EACH_ENTRY(j, kFeatures) {
        whitened[j] = Contains(row_.visible, j) ? x_[j] - mean[j] : 0;
        x_[j] = mean[j];
      }
      whitening_.Apply(whitened);
      BJ_EACH_ENTRY(j, kWhitenedLength) to_row_[j] = whitened[j];
    }
  }

  BJ_DEVICE void Measure(int form, Floats record, Distance (&measured)[1]) {
    if constexpr (!kTied) {
      whitening_.Prepare(row_, form, record.After(kFields).After(kFeatures).After(kFeatures), record[kLogDet]);
    }
    Whitened<kWork> whitened;
    WhitenMean(record, whitened);
    float linear = 0, squared = 0;
    BJ_EACH_ENTRY(j, kWhitenedLength) {
      float residual = whitened[j];
      if constexpr (kTied) {
        linear = fmaf(residual, fmaf(residual, -0.5F, to_row_[j]), linear);
        residual -= to_row_[j];
      }
      squared = fmaf(residual, residual, squared);
    }
    measured[0] = {squared, linear, whitening_.LogDet() - row_.LogVolume()};
  }

  float nan_if_bad[1];
  int count[1];

 private:
  BJ_DEVICE void WhitenMean(Floats record, Whitened<kWork>& to) {
    const Floats high = record.After(kFields), low = high.After(kFeatures);
    BJ_EACH_ENTRY(j, kFeatures) to[j] = Contains(row_.visible, j) ? (high[j] - x_[j]) + low[j] : 0;
    whitening_.Apply(to);
  }

  const Operands& operands_;
  Observation row_;
  Whitening whitening_;
  RowVector<kRow> x_;
  Whitened<kToRow> to_row_;
};

using Scorer = FormScorer<ObservedDistances>;

#include "scoring.cuh"
