// Gaussian and Student-t classes: the way from squared distances to scores. `radial.py` has the formulas.
#pragma once

#include "fields.cuh"
#include "records.cuh"

// A class has one form, or one for each of its components. Each form has a record.
constexpr int kComponents = kRecords / kClasses;
// Tied Gaussians take their posteriors from linear scores, which keep the classes apart however far the row.
constexpr bool kIsLinear = kTied && !kStudent;
constexpr bool kNeedsDistances = !kIsLinear || has::log_outlier_level || has::log_likelihood || has::log_discriminant ||
                                 has::log_evidence || has::squared_mahalanobis;

// What is measured of one row under one form.
struct Distance {
  float squared;
  // Minus half of `squared`, up to a term that the forms share. It is read only if `kIsLinear`.
  float linear;
  // -½ ln |Σ| of the visible features.
  float log_det;
};

// `Distances` holds a thread's rows. It gives each row's `nan_if_bad` and `count` of visible features.
template <class Distances>
class FormScorer {
 public:
  static constexpr bool kMayOverflow = true, kIsRelative = kIsLinear;
  struct Shared {
    Records::Shared records;
    typename Distances::Shared distances;
  };
  using Local = typename Distances::Local;

  // The rows are asked for first, so that they arrive while the records are staged.
  BJ_DEVICE FormScorer(const Operands& operands, Shared& shared, Local& local)
      : operands_(operands), distances_(operands, shared.distances, local), records_(operands, shared.records) {
    distances_.Prepare(records_);
  }

  template <class Visit>
  BJ_DEVICE void ForEachClass(Visit visit) {
    Mixture mixtures[kRowsPerThread];
    records_.ForEach([&](int form, Floats record) {
      Distance measured[kRowsPerThread];
      distances_.Measure(form, record, measured);
      Scores scores;
      BJ_EACH_ROW(r) scores[r] = ToScore(form, record, measured[r], r);
      if constexpr (kComponents > 1) {
        if (form % kComponents == 0) BJ_EACH_ROW(r) mixtures[r] = {};
        BJ_EACH_ROW(r) mixtures[r].Add(scores[r], record[kLogProportion] == -Infinity());
        if (form % kComponents < kComponents - 1) return;
        BJ_EACH_ROW(r) scores[r] = mixtures[r].Total();
      }
      visit(form / kComponents, scores);
    });
  }

 private:
  // A class's distance is that of its nearest component, and a row is outlying if it is for all of them.
  struct Mixture {
    LogSum relative, log_likelihood;
    float squared = Infinity();
    bool outlying = true;

    BJ_DEVICE void Add(const Score& component, bool is_padding) {
      relative.Add(0, component.relative);
      log_likelihood.Add(0, component.log_likelihood);
      if (!is_padding) squared = fminf(squared, component.squared);
      outlying &= component.outlying || is_padding;
    }
    BJ_DEVICE Score Total() const { return {relative.Value(), log_likelihood.Value(), squared, outlying}; }
  };

  BJ_DEVICE Score ToScore(int form, Floats record, const Distance& distance, int r) const {
    // The tables have a column for each number of visible features, unless all rows are whole.
    const int count = distances_.count[r];
    const long long entry = (kStudent ? form : 0) * static_cast<long long>(kCounts) + (kCounts > 1 ? count : 0);
    const float extra = record[kLogProportion] + distances_.nan_if_bad[r];
    const float peak = operands_.log_peaks[entry] + distance.log_det;
    Score score{0, LogDensity(record, peak, distance.squared, count), distance.squared, false};
    if constexpr (has::log_outlier_level) score.outlying = distance.squared > operands_.limits[entry];
    score.log_likelihood += extra;
    score.relative = kIsLinear ? distance.linear + extra : score.log_likelihood;
    return score;
  }

  const Operands& operands_;
  Distances distances_;
  Records records_;
};
