// From a tile's class scores to the outputs that were asked for. `outputs.py` and `reference/posterior.py`
// define them, and explain the formulas.
#pragma once

#include <optional>

#include "calibration.h"
#include "products.h"
#include "top.h"

namespace bayes_jax {

constexpr int kReject = -1, kOutlier = -2, kInvalid = -3;
constexpr int kTieUlps = 4;

// One value for each class. Those that no output needs may be null. A bad row has NaN in some class.
template <class T>
struct TileScores {
  Lanes<T>* relative = nullptr;
  // It may be the same array as `relative`.
  Lanes<T>* log_likelihood = nullptr;
  Lanes<T>* squared = nullptr;
  // It is 1 for a class in whose outer tail the row lies, and otherwise 0.
  Lanes<T>* outlying = nullptr;
};

// Priors or costs, which all rows share or each row has of its own.
template <class T>
struct Setting {
  const T* shared = nullptr;
  std::optional<Matrix> by_row;
  // The values for one row, or 0 if the setting is absent.
  int64_t size = 0;

  Setting(const Call& call, std::string_view name, size_t rank, int64_t rows) {
    const Operand* operand = call.Input(name);
    if (!operand) return;
    if (operand->shape.size() == rank + 1 && operand->shape[0] == rows) {
      by_row = Matrix::Of(*operand);
      size = by_row->columns;
      return;
    }
    Require(operand->shape.size() == rank && operand->type == kTypeOf<T>, name, "has the wrong shape or dtype");
    shared = static_cast<const T*>(operand->data);
    size = 1;
    for (const int64_t length : operand->shape) size *= length;
    Require(size > 0, name, "is empty");
  }
};

template <class T>
class SettingReader {
 public:
  explicit SettingReader(const Setting<T>& setting) : shared_(setting.shared) {
    if (setting.by_row) reader_.emplace(*setting.by_row);
  }
  BJ_INLINE void MoveTo(int64_t start) {
    if (reader_) tile_ = reader_->Read(start);
  }
  BJ_INLINE Lanes<T> operator[](int64_t index) const { return shared_ ? Lanes<T>(shared_[index]) : tile_[index]; }

 private:
  const T* shared_;
  std::optional<TileReader<T>> reader_;
  const Lanes<T>* tile_ = nullptr;
};

// What to do with the scores, and where to write the results.
template <class T>
struct Head {
  int64_t rows, classes;
  Setting<T> log_priors, loss, reject_cost, min_margin, log_weights;
  const T* log_outlier_level;
  Calibration<T> calibration;
  bool may_overflow;
  int32_t* action;
  T *risk, *confidence, *log_evidence;
  T *relative, *log_likelihood, *log_discriminant, *squared, *log_posterior, *posterior;
  bool* outlying;
  int64_t top;
  int32_t* top_indices;
  T* top_log_posterior;
  // Whether nothing is wanted but the most probable class, under priors that all rows share.
  bool is_plain;

  Head(const Call& call, int64_t rows, int64_t classes, bool may_overflow)
      : rows(rows),
        classes(classes),
        log_priors(call, "log_priors", 1, rows),
        loss(call, "loss", 2, rows),
        reject_cost(call, "reject_cost", 1, rows),
        min_margin(call, "min_margin", 0, rows),
        log_weights(call, "log_weights", 1, rows),
        log_outlier_level(call.Read<T>("log_outlier_level", {})),
        calibration(call, classes),
        may_overflow(may_overflow),
        action(call.Write<int32_t>("action", {rows})),
        risk(call.Write<T>("risk", {rows})),
        confidence(call.Write<T>("confidence", {rows})),
        log_evidence(call.Write<T>("log_evidence", {rows})),
        relative(call.Write<T>("relative", {rows, classes})),
        log_likelihood(call.Write<T>("log_likelihood", {rows, classes})),
        log_discriminant(call.Write<T>("log_discriminant", {rows, classes})),
        squared(call.Write<T>("squared_mahalanobis", {rows, classes})),
        log_posterior(call.Write<T>("log_posterior", {rows, classes})),
        posterior(call.Write<T>("posterior", {rows, classes})),
        outlying(call.Write<bool>("outlying", {rows, classes})),
        top(TopOf(call)),
        top_indices(call.Write<int32_t>("top_indices", {rows, top})),
        top_log_posterior(call.Write<T>("top_log_posterior", {rows, top})) {
    const void* const known[] = {action,           risk,    confidence,    log_evidence, relative, log_likelihood,
                                 log_discriminant, squared, log_posterior, posterior,    outlying, top_indices,
                                 top_log_posterior};
    const auto found = std::count_if(std::begin(known), std::end(known), [](const void* to) { return to; });
    Require(rows == 0 || found == int64_t(call.outputs.size()), "an output", "is unknown");
    // Classes and actions are counted in floats.
    Require(classes > 0 && std::max(classes, NumActions()) <= (1 << 24), "the number of classes", "is out of range");
    Require(log_priors.size == classes, "log_priors", "must have a value for each class");
    Require(!log_weights.size || log_weights.size == classes, "log_weights", "must have a value for each class");
    Require(!loss.size || call.Required("loss").shape.back() == classes, "loss", "must have a column for each class");
    Require(reject_cost.size <= 1 || reject_cost.size == classes, "reject_cost", "has the wrong shape");
    Require(!outlying || log_outlier_level, "outlying", "needs log_outlier_level");
    Require(top <= classes, "top", "is more than the classes");
    is_plain = action && found == 1 && log_priors.shared && !log_outlier_level &&
               loss.size + reject_cost.size + min_margin.size + log_weights.size == 0;
  }

  static int64_t TopOf(const Call& call) {
    const Operand* output = call.Output("top_indices") ? call.Output("top_indices") : call.Output("top_log_posterior");
    return output ? output->WithShape({kAny, kAny}).shape[1] : 0;
  }

  int64_t NumActions() const { return loss.size / classes; }
  bool NeedsLogLikelihood() const { return log_likelihood || log_discriminant || log_evidence || squared; }

  // Whether rows with this largest log-likelihood have scores at all.
  typename Lanes<T>::Flags IsScored(const Lanes<T>& top) const {
    return may_overflow ? IsFinite(top) : top < kInfinity<T>;
  }

  typename Lanes<T>::Flags IsScored(const Lanes<T>* log_likelihoods) const {
    Lanes<T> top = -kInfinity<T>, size = T(0);
    for (int64_t c = 0; c < classes; c++) {
      top = Max(log_likelihoods[c], top);
      size = MaxMagnitude(size, Abs(log_likelihoods[c]));
    }
    return IsScored(top) & IsNumber(size);
  }
};

// The first largest of some values in each lane. It is NaN if any of them is.
template <class L>
struct Largest {
  using T = typename L::Scalar;

  template <class Values>
  BJ_INLINE Largest(int64_t count, Values values) : value(values(0)), index(T(0)) {
    L size = Abs(value), place = T(0);
    for (int64_t c = 1; c < count; c++) {
      const L next = values(c);
      place = place + T(1);
      index = Where(next > value, place, index);
      value = Max(next, value);
      size = MaxMagnitude(size, Abs(next));
    }
    value = NanUnless(IsNumber(size), value);
  }

  L value, index;
};

// The posterior of a tile under some log-priors. Its weights are computed when they are first needed.
template <class T>
class Posterior {
  using L = Lanes<T>;

 public:
  explicit Posterior(int64_t classes) : discriminant(classes), weights(classes), classes_(classes) {}

  void Start(const L* scores, const SettingReader<T>& log_priors) {
    L* to = discriminant.data();
    const Largest<L> best(classes_, [&](int64_t c) BJ_LAMBDA { return to[c] = scores[c] + log_priors[c]; });
    top = best.value;
    most_probable = best.index;
    has_weights_ = false;
  }

  void Weigh() {
    if (std::exchange(has_weights_, true)) return;
    L sum = T(0);
    for (int64_t c = 0; c < classes_; c++) {
      const L weight = ExpOfNegative(discriminant[c] - top);
      weights[c] = weight;
      sum = sum + weight;
    }
    total = Where(IsFinite(top), sum, T(1));
  }

  L WeightOfOthers(const L& action) const {
    L sum = T(0);
    for (int64_t c = 0; c < classes_; c++) sum = sum + Where(action == T(c), T(0), weights[c]);
    return sum;
  }

  Scratch<L> discriminant, weights;
  L top, most_probable, total;

 private:
  int64_t classes_;
  bool has_weights_ = false;
};

// A loss, less what each class costs under any action, which would round the actions' differences away.
// `Value` is a number if the rows share the loss, and otherwise has one for each lane.
template <class T, class Value>
struct Regret {
  Scratch<Value> values, unavoidable;
  // It is 0, or NaN if a cost is not finite.
  Value check;

  explicit Regret(int64_t size = 0, int64_t classes = 0) : values(size), unavoidable(size ? classes : 0) {}

  template <class Loss>
  void Set(const Loss& loss, int64_t actions, int64_t classes) {
    check = T(0);
    for (int64_t c = 0; c < classes; c++) {
      Value least = loss[c];
      for (int64_t a = 1; a < actions; a++) least = Least(least, loss[a * classes + c]);
      unavoidable[c] = least;
      for (int64_t a = 0; a < actions; a++) {
        values[a * classes + c] = loss[a * classes + c] - least;
        check = check + values[a * classes + c] * T(0);
      }
    }
  }

 private:
  static T Least(T a, T b) { return std::min(a, b); }
  static Lanes<T> Least(const Lanes<T>& a, const Lanes<T>& b) { return Min(a, b); }
};

// One thread's decisions.
template <class T>
class Decider {
  using L = Lanes<T>;
  using Flags = typename L::Flags;

 public:
  Decider(const Head<T>& head, const Regret<T, T>& shared_regret)
      : head_(head),
        classes_(head.classes),
        log_priors_(head.log_priors),
        loss_(head.loss),
        reject_cost_(head.reject_cost),
        min_margin_(head.min_margin),
        log_weights_(head.log_weights),
        shared_regret_(shared_regret),
        row_regret_(head.loss.by_row ? head.loss.size : 0, classes_),
        posterior_(classes_),
        other_(head.log_weights.size || head.log_evidence ? classes_ : 0),
        risks_(head.NumActions()),
        columns_(classes_),
        calibrated_(head.calibration.curve ? classes_ : 0),
        top_(classes_, head.top),
        staging_(classes_) {}

  BJ_INLINE void Summarize(TileScores<T> scores, int64_t start, int64_t count) {
    if (head_.calibration.curve) {
      head_.calibration.Apply(scores.relative, classes_, calibrated_.data());
      scores.relative = calibrated_.data();
    }
    if (!head_.is_plain) return SummarizeAny(scores, start, count);
    const T* log_priors = head_.log_priors.shared;
    const Largest<L> best(classes_, [&](int64_t c) BJ_LAMBDA { return scores.relative[c] + log_priors[c]; });
    WriteColumn(Where(IsFinite(best.value), best.index, T(kInvalid)), count, head_.action + start);
  }

 private:
  void SummarizeAny(const TileScores<T>& scores, int64_t start, int64_t count) {
    start_ = start;
    count_ = count;
    for (auto* setting : {&log_priors_, &loss_, &reject_cost_, &min_margin_, &log_weights_}) setting->MoveTo(start);
    if (head_.relative) WriteClasses(scores.relative, head_.relative);
    if (head_.outlying) WriteClasses(scores.outlying, head_.outlying);
    if (head_.log_likelihood || head_.log_discriminant || head_.squared) WriteLikelihoods(scores);
    const bool decides = head_.action || head_.risk || head_.confidence;
    if (!(decides || head_.log_evidence || head_.log_posterior || head_.posterior || head_.top)) return;
    posterior_.Start(scores.relative, log_priors_);
    if (decides) WriteDecisions(scores);
    if (head_.log_posterior || head_.posterior) WritePosteriors();
    if (head_.top) WriteTop();
    if (head_.log_evidence) {
      Posterior<T>& joint = scores.log_likelihood == scores.relative ? posterior_ : other_;
      if (&joint == &other_) joint.Start(scores.log_likelihood, log_priors_);
      joint.Weigh();
      WriteColumn(NanUnless(head_.IsScored(joint.top), joint.top + Log(joint.total)), count,
                  head_.log_evidence + start);
    }
  }

  struct Decision {
    L action;
    // It is scaled by the posterior's total weight.
    L risk;
    Flags valid;
  };

  static constexpr T kTolerance = kTieUlps * kEpsilon<T>;

  template <class To>
  void WriteClasses(const L* columns, To* to) {
    WriteRows(columns, classes_, count_, staging_, to + start_ * classes_);
  }

  template <class Column>
  void WriteEach(T* to, Column column) {
    if (!to) return;
    for (int64_t c = 0; c < classes_; c++) columns_[c] = column(c);
    WriteClasses(columns_.data(), to);
  }

  void WriteLikelihoods(const TileScores<T>& scores) {
    const L nan_if_bad = NanUnless(head_.IsScored(scores.log_likelihood), L(T(0)));
    WriteEach(head_.log_likelihood, [&](int64_t c) { return scores.log_likelihood[c] + nan_if_bad; });
    WriteEach(head_.squared, [&](int64_t c) { return scores.squared[c] + nan_if_bad; });
    WriteEach(head_.log_discriminant,
              [&](int64_t c) { return scores.log_likelihood[c] + nan_if_bad + log_priors_[c]; });
  }

  void WritePosteriors() {
    posterior_.Weigh();
    const L total = NanUnless(IsFinite(posterior_.top), posterior_.total);
    WriteEach(head_.posterior, [&](int64_t c) { return posterior_.weights[c] / total; });
    if (!head_.log_posterior) return;
    const L log_total = Log(total);
    WriteEach(head_.log_posterior,
              [&](int64_t c) { return (posterior_.discriminant[c] - posterior_.top) - log_total; });
  }

  void WriteTop() {
    posterior_.Weigh();
    top_.Find(posterior_.discriminant.data(), posterior_.top, count_);
    const Flags valid = IsFinite(posterior_.top);
    const L log_total = NanUnless(valid, Log(posterior_.total));
    for (int64_t place = 0; place < head_.top; place++) {
      top_.indices[place] = Where(valid, top_.indices[place], T(kInvalid));
      top_.scores[place] = (top_.scores[place] - posterior_.top) - log_total;
    }
    const auto write = [&](const Scratch<L>& columns, auto* to) {
      if (to) WriteRows(columns.data(), head_.top, count_, staging_, to + start_ * head_.top);
    };
    write(top_.indices, head_.top_indices);
    write(top_.scores, head_.top_log_posterior);
  }

  void WriteDecisions(const TileScores<T>& scores) {
    const bool is_reweighted = head_.log_weights.size > 0;
    if (is_reweighted) other_.Start(scores.relative, log_weights_);
    Posterior<T>& chooser = is_reweighted ? other_ : posterior_;
    if (head_.loss.by_row) row_regret_.Set(loss_, head_.NumActions(), classes_);
    Decision decision = head_.loss.by_row ? Decide(chooser, row_regret_) : Decide(chooser, shared_regret_);
    if (is_reweighted && head_.risk) decision.risk = RiskOf(decision.action);
    if (head_.log_outlier_level) {
      L best = -kInfinity<T>;
      for (int64_t c = 0; c < classes_; c++) {
        best = Where(scores.outlying[c] == T(0), Max(posterior_.discriminant[c], best), best);
      }
      decision.action = Where(best > -kInfinity<T>, decision.action, T(kOutlier));
      decision.valid = decision.valid & IsNumber(L(*head_.log_outlier_level));
    }
    if (head_.action) WriteColumn(Where(decision.valid, decision.action, T(kInvalid)), count_, head_.action + start_);
    if (!(head_.risk || head_.confidence)) return;
    posterior_.Weigh();
    const L total = NanUnless(decision.valid & IsFinite(posterior_.top), posterior_.total);
    if (head_.risk) WriteColumn(decision.risk / total, count_, head_.risk + start_);
    if (head_.confidence) WriteColumn(T(1) / total, count_, head_.confidence + start_);
  }

  L RiskOf(const L& action) {
    posterior_.Weigh();
    if (!head_.loss.size) return posterior_.WeightOfOthers(action);
    L chosen = T(0);
    for (int64_t a = 0; a < head_.NumActions(); a++) {
      L risk = T(0);
      for (int64_t c = 0; c < classes_; c++) risk = MultiplyAdd(loss_[a * classes_ + c], posterior_.weights[c], risk);
      chosen = Where(action == T(a), risk, chosen);
    }
    return chosen;
  }

  template <class Value>
  Decision Decide(Posterior<T>& posterior, const Regret<T, Value>& regret) {
    Decision decision{posterior.most_probable, T(0), IsFinite(posterior.top)};
    const bool has_loss = head_.loss.size > 0;
    if (has_loss || head_.reject_cost.size || head_.risk) {
      posterior.Weigh();
      if (has_loss) {
        TakeLeastRisk(posterior, regret, decision);
      } else {
        decision.risk = posterior.WeightOfOthers(decision.action);
      }
    }
    Flags reject = {};
    if (head_.min_margin.size) {
      L runner_up = -kInfinity<T>;
      for (int64_t c = 0; c < classes_; c++) {
        runner_up = Where(posterior.most_probable == T(c), runner_up, Max(posterior.discriminant[c], runner_up));
      }
      reject = posterior.top - runner_up < min_margin_[0];
      decision.valid = decision.valid & (min_margin_[0] >= T(0));
    }
    if (head_.reject_cost.size) reject = WeighRejecting(posterior, regret, reject, decision);
    decision.action = Where(reject, T(kReject), decision.action);
    if (has_loss && head_.risk) {
      for (int64_t c = 0; c < classes_; c++) {
        decision.risk = MultiplyAdd(regret.unavoidable[c], posterior.weights[c], decision.risk);
      }
    }
    return decision;
  }

  // Takes the lowest action whose risk ties with the least.
  template <class Value>
  void TakeLeastRisk(const Posterior<T>& posterior, const Regret<T, Value>& regret, Decision& decision) {
    const int64_t actions = head_.NumActions();
    if constexpr (std::is_same_v<Value, T>) {
      Multiply(Strided<T>{regret.values.data(), classes_, 1}, actions, classes_, posterior.weights.data(),
               risks_.data());
    } else {
      for (int64_t a = 0; a < actions; a++) {
        L risk = T(0);
        for (int64_t c = 0; c < classes_; c++)
          risk = MultiplyAdd(regret.values[a * classes_ + c], posterior.weights[c], risk);
        risks_[a] = risk;
      }
    }
    L least = risks_[0], action = T(0);
    for (int64_t a = 1; a < actions; a++) least = Min(risks_[a], least);
    const L tie = least + kTolerance * Abs(least);
    for (int64_t a = actions - 1; a >= 0; a--) action = Where(risks_[a] <= tie, T(a), action);
    decision = {action, least, decision.valid & IsNumber(L(regret.check))};
  }

  // Gives the rows that are rejected, by cost or already, and charges them the risk of that if it is finite.
  template <class Value>
  Flags WeighRejecting(const Posterior<T>& posterior, const Regret<T, Value>& regret, Flags reject,
                       Decision& decision) {
    const bool has_loss = head_.loss.size > 0, by_class = head_.reject_cost.size > 1;
    L risk = reject_cost_[0] * posterior.total;
    Flags allowed = IsFinite(reject_cost_[0]);
    decision.valid = decision.valid & (reject_cost_[0] > -kInfinity<T>);
    if (by_class) {
      risk = T(0);
      allowed = !Flags{};
      for (int64_t c = 0; c < classes_; c++) {
        const L cost = reject_cost_[c], finite = Where(IsFinite(cost), cost, T(0));
        risk = MultiplyAdd(has_loss ? finite - regret.unavoidable[c] : finite, posterior.weights[c], risk);
        allowed = allowed & (IsFinite(cost) | (posterior.discriminant[c] == -kInfinity<T>));
        decision.valid = decision.valid & (cost > -kInfinity<T>);
      }
    } else if (has_loss) {
      const L cost = reject_cost_[0];
      risk = T(0);
      for (int64_t c = 0; c < classes_; c++)
        risk = MultiplyAdd(cost - regret.unavoidable[c], posterior.weights[c], risk);
    }
    reject = reject | (allowed & (risk < decision.risk - kTolerance * Abs(decision.risk)));
    decision.risk = Where(reject & allowed, risk, decision.risk);
    return reject;
  }

  const Head<T>& head_;
  int64_t classes_;
  SettingReader<T> log_priors_, loss_, reject_cost_, min_margin_, log_weights_;
  const Regret<T, T>& shared_regret_;
  Regret<T, L> row_regret_;
  Posterior<T> posterior_, other_;
  Scratch<L> risks_, columns_, calibrated_;
  TopClasses<T> top_;
  Staging<T> staging_;
  int64_t start_ = 0, count_ = 0;
};

}  // namespace bayes_jax
