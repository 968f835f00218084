// The scores of a `Scorer`, with their gaps bent if there is a calibration. `calibration.py` defines it.
#pragma once

#include "scores.cuh"

class CalibratedScorer {
 public:
  static constexpr bool kIsRelative = Scorer::kIsRelative || has::calibration_curve;

  // Finding each row's best score takes a pass of its own.
  BJ_DEVICE CalibratedScorer(const Operands& operands, Scorer& scorer) : operands_(operands), scorer_(scorer) {
    if constexpr (has::calibration_curve) {
      LogSum joints[kRowsPerThread];
      scorer.ForEachClass([&](int c, const Scores& scores) {
        BJ_EACH_ROW(r) joints[r].Add(c, scores[r].relative + operands.calibration_log_priors[c]);
      });
      BJ_EACH_ROW(r) tops_[r] = NanUnless(IsFinite(joints[r].Top()), joints[r].Top());
    }
  }

  template <class Visit>
  BJ_DEVICE void ForEachClass(Visit visit) {
    if constexpr (has::calibration_curve) {
      const float* curve = operands_.calibration_curve;
      scorer_.ForEachClass([&](int c, const Scores& given) {
        const float log_prior = operands_.calibration_log_priors[c];
        Scores scores;
        BJ_EACH_ROW(r) {
          // Another pass may round the best score a little higher, and a gap must not be negative.
          const float gap = fabsf(tops_[r] - (given[r].relative + log_prior));
          const float bent = curve[0] * curve[1] * log1pf((gap == Infinity() ? curve[2] : gap) / curve[1]);
          scores[r] = given[r];
          scores[r].relative = (operands_.calibration_biases[c] - log_prior) - bent;
        }
        visit(c, scores);
      });
    } else {
      scorer_.ForEachClass(visit);
    }
  }

 private:
  const Operands& operands_;
  Scorer& scorer_;
  float tops_[kRowsPerThread];
};
