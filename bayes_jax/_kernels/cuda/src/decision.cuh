// From a row's class scores to its action and risk. `reference/posterior.py` explains the formulas.
#pragma once

#include "scores.cuh"

constexpr int kReject = -1, kOutlier = -2, kInvalid = -3;
constexpr float kTieTolerance = 4 * kEpsilon;
// A thread sums the risks of this many actions at a time.
constexpr int kActionsAtOnce = Min(Max(kActions, 1), 16);
// Otherwise one pass over the classes gives all that the decision needs.
constexpr bool kWeighsClasses = has::loss || kRejectCosts > 1;

// A row's priors and costs, which all rows share or each has of its own.
struct Settings {
  const float *log_priors, *log_weights, *loss, *unavoidable, *reject_cost, *min_margin;

  BJ_DEVICE void Find(const Operands& operands, long long row) {
    log_priors = operands.log_priors + (by_row::log_priors ? row * kClasses : 0);
    log_weights = has::log_weights ? operands.log_weights + (by_row::log_weights ? row * kClasses : 0) : log_priors;
    loss = operands.loss + (by_row::loss ? row * kActions * kClasses : 0);
    unavoidable = operands.unavoidable + (by_row::loss ? row * kClasses : 0);
    reject_cost = operands.reject_cost + (by_row::reject_cost ? row * kRejectCosts : 0);
    min_margin = operands.min_margin + (by_row::min_margin ? row : 0);
  }
  BJ_DEVICE float Loss(int action, int c) const { return loss[static_cast<long long>(action) * kClasses + c]; }
};

// Risks are scaled by the posterior's total weight. They leave out what each class costs under any action,
// because that would round their differences away.
class Decision {
 public:
  int action;
  float risk;
  bool is_valid;

  BJ_DEVICE void Start(const LogSum& posterior) {
    action = posterior.place;
    risk = has::loss ? Infinity() : posterior.others;
    is_valid = IsFinite(posterior.Top());
  }

  BJ_DEVICE void StartGroup() {
    BJ_UNROLL for (int a = 0; a < kActionsAtOnce; a++) risks_[a] = 0;
    unavoidable_ = reject_risk_ = 0;
  }

  BJ_DEVICE void AddClass(const Settings& settings, int first_action, int c, float discriminant, float weight) {
    const float least = has::loss ? settings.unavoidable[c] : 0;
    unavoidable_ = fmaf(least, weight, unavoidable_);
    BJ_UNROLL for (int a = 0; has::loss && a < kActionsAtOnce; a++) {
      const float regret = settings.Loss(Min(first_action + a, kActions - 1), c) - least;
      is_valid &= IsFinite(regret);
      risks_[a] = fmaf(regret, weight, risks_[a]);
    }
    if constexpr (has::reject_cost) {
      const float cost = settings.reject_cost[kRejectCosts > 1 ? c : 0];
      reject_risk_ = fmaf((IsFinite(cost) ? cost : 0) - least, weight, reject_risk_);
      may_reject_ &= IsFinite(cost) || discriminant == -Infinity();
      is_valid &= cost > -Infinity();
    }
  }

  // Takes the lowest action whose risk ties with the least.
  BJ_DEVICE void EndGroup(int first_action) {
    if constexpr (has::loss) {
      BJ_UNROLL for (int a = 0; a < kActionsAtOnce; a++) least_ = fminf(least_, risks_[a]);
      const float tie = fmaf(kTieTolerance, fabsf(least_), least_);
      if (first_action > 0 && risk <= tie) return;
      BJ_UNROLL for (int a = kActionsAtOnce - 1; a >= 0; a--) {
        action = risks_[a] <= tie ? first_action + a : action;
        risk = risks_[a] <= tie ? risks_[a] : risk;
      }
    }
  }

  BJ_DEVICE void Finish(const Settings& settings, const LogSum& posterior) {
    bool rejects = false;
    if constexpr (has::min_margin) {
      rejects = posterior.largest - posterior.second < *settings.min_margin;
      is_valid &= *settings.min_margin >= 0;
    }
    if constexpr (has::reject_cost) {
      if constexpr (!kWeighsClasses) AddClass(settings, 0, 0, 0, posterior.Total());
      rejects |= may_reject_ && reject_risk_ < fmaf(-kTieTolerance, fabsf(risk), risk);
      risk = rejects && may_reject_ ? reject_risk_ : risk;
    }
    action = rejects ? kReject : action;
    risk += unavoidable_;
  }

 private:
  float risks_[kActionsAtOnce];
  float least_ = Infinity(), unavoidable_ = 0, reject_risk_ = 0;
  bool may_reject_ = true;
};
