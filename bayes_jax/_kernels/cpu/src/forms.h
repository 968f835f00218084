// Gaussian and Student-t classes, and the way from their squared distances to their scores.
#pragma once

#include <cmath>

#include "scoring.h"

namespace bayes_jax {

constexpr double kLogSqrt2Pi = 0.9189385332046728;

// ln Γ(z) less Stirling's leading terms, which is small for large z and so leaves nothing to cancel.
inline double StirlingRemainder(double z) {
  if (z < 10) return std::log(std::tgamma(z)) - ((z - 0.5) * std::log(z) - z + kLogSqrt2Pi);
  const double t = 1 / (z * z);
  return (1. / 12 - t * (1. / 360 - t * (1. / 1260 - t * (1. / 1680 - t * (1. / 1188 - t * 691. / 360360))))) / z;
}

// ln Γ(base + step) - ln Γ(base) - step ln base.
inline double LogGammaRatio(double base, double step) {
  return (base + step - 0.5) * std::log1p(step / base) - step + StirlingRemainder(base + step) -
         StirlingRemainder(base);
}

// A class has one form, or one for each of its components.
template <class T>
class Forms : public RowScorer<T> {
 public:
  // If `partial` is set, rows differ in how many features they have, and the tables have an entry for each number.
  Forms(const Call& call, bool partial)
      : RowScorer<T>(call, "x"),
        features(this->x_.columns),
        forms(call.Required("means").WithShape({kAny, features}).shape[0]),
        dense(call.Has("dense")),
        tied(call.Has("tied")),
        high(call.Read<T>("means", {forms, features})),
        low(call.Required("mean_remainders").As<T>({forms, features})),
        factors(ReadStack(call.Required("factors"))),
        used(call.Required("used").As<bool>({features})),
        df(call.Read<T>("df", {forms})),
        log_proportions(call.Read<T>("log_proportions", {kAny, kAny})),
        rank(RankOf(call.Input(partial ? "loadings" : "basis"))),
        basis(partial ? nullptr : call.Read<T>("basis", {Stack(), features + rank, rank})),
        counts_(partial ? features + 1 : 1),
        limits_(call.Read<T>("limits", {df ? forms : 1, counts_})),
        log_dets_(Stack()),
        log_peaks_(df ? forms * counts_ : 0) {
    if (log_proportions) components = call.Required("log_proportions").shape[1];
    Require(forms > 0 && components > 0 && forms % components == 0, "means", "has the wrong shape");
    call.Read<T>("log_proportions", {classes(), components});
    num_used = std::count(used, used + features, true);
    Require(!(rank && dense), "a low-rank covariance", "has diagonal factors");
    for (int64_t k = 0; k < Stack(); k++) {
      log_dets_[k] = LogDet(Factor(k), features, dense ? features + 1 : 1);
      if (basis) log_dets_[k] += LogDet(Basis(k) + features * rank, rank, rank + 1);
    }
    for (int64_t k = 0; df && k < forms; k++) {
      for (int64_t i = 0; i < counts_; i++) {
        const auto count = double(partial ? i : num_used);
        log_peaks_[k * counts_ + i] = T(LogGammaRatio(double(df[k]) / 2, count / 2) - count * kLogSqrt2Pi);
      }
    }
  }

  const Matrix& x() const { return this->x_; }
  int64_t classes() const { return forms / components; }
  bool may_overflow() const { return true; }
  // How many entries a table by the number of features has.
  int64_t num_counts() const { return counts_; }
  void Check(const Head<T>& head) const { Require(!head.log_outlier_level || limits_, "limits", "is missing"); }
  bool NeedsDistances(const Head<T>& head) const {
    return !tied || df || head.NeedsLogLikelihood() || head.log_outlier_level;
  }

  int64_t Stack() const { return tied ? 1 : forms; }
  int64_t MatrixSize() const { return dense ? features * features : features; }
  const T* ReadStack(const Operand& operand) const {
    return dense ? operand.As<T>({Stack(), features, features}) : operand.As<T>({Stack(), features});
  }
  const T* Factor(int64_t form) const { return factors + (tied ? 0 : form * MatrixSize()); }
  const T* Basis(int64_t form) const { return basis + (tied ? 0 : form * (features + rank) * rank); }
  // -½ ln |Σ|.
  T WholeLogDet(int64_t form) const { return log_dets_[tied ? 0 : form]; }

  // An unused column is a standard normal held at 0.
  template <class L>
  void ZeroUnused(L* x) const {
    for (int64_t j = 0; num_used < features && j < features; j++) {
      if (!used[j]) x[j] = T(0);
    }
  }

  // One thread's scores for each form. The scorer fills in the distances, and `Finish` does the rest.
  class Scores {
    using L = Lanes<T>;

   public:
    Scores(const Forms& forms, const Head<T>& head)
        : is_linear(forms.tied && !forms.df),
          needs_distances(forms.NeedsDistances(head)),
          squared(needs_distances ? forms.forms : 0),
          linear(forms.tied ? forms.forms : 0),
          log_dets(forms.counts_ > 1 ? forms.Stack() : 0),
          forms_(forms),
          log_likelihood_(needs_distances ? forms.forms : 0),
          outlying_(head.log_outlier_level ? forms.forms : 0),
          wants_distances_(head.squared),
          is_plain_(!forms.df && !head.log_outlier_level && (forms.tied ? !needs_distances : forms.counts_ == 1)) {}

    // Tied Gaussians take their posteriors from `linear`, which keeps the classes apart however far the row.
    const bool is_linear, needs_distances;
    Scratch<L> squared, linear;
    // These two are read only for partial rows.
    Scratch<L> log_dets;
    L count;
    // A mixture's scores before they were mixed, if they are kept.
    Scratch<L> by_component;

    void KeepComponents() { by_component = Scratch<L>(forms_.log_proportions ? forms_.forms : 0); }

    BJ_INLINE L Dimensions() const { return forms_.counts_ > 1 ? count : T(forms_.num_used); }

    // Reads a table by the number of features.
    BJ_INLINE L At(const T* table, int64_t row) const {
      if (forms_.counts_ == 1) return table[row];
      L found;
      for (int lane = 0; lane < L::kRows; lane++) found[lane] = table[row * forms_.counts_ + int64_t(count[lane])];
      return found;
    }

    BJ_INLINE TileScores<T> Finish(const L& nan_if_bad) {
      if (!is_plain_) return FinishAny(nan_if_bad);
      const T normalizer = T(forms_.num_used) * T(kLogSqrt2Pi), *whole_log_dets = forms_.log_dets_.data();
      L *from = is_linear ? linear.data() : squared.data(), *to = is_linear ? from : log_likelihood_.data();
      for (int64_t k = 0, forms = forms_.forms; k < forms; k++) {
        to[k] = (is_linear ? from[k] : MultiplyAdd(from[k], T(-0.5), whole_log_dets[k] - normalizer)) + nan_if_bad;
      }
      if (forms_.log_proportions) MixComponents();
      return {to, to, from};
    }

   private:
    TileScores<T> FinishAny(const L& nan_if_bad) {
      for (int64_t k = 0; needs_distances && k < forms_.forms; k++) {
        log_likelihood_[k] = LogDensity(k) + nan_if_bad;
        if (outlying_.data()) outlying_[k] = Where(squared[k] > At(forms_.limits_, forms_.df ? k : 0), L(T(1)), T(0));
      }
      for (int64_t k = 0; is_linear && k < forms_.forms; k++) linear[k] = linear[k] + nan_if_bad;
      if (forms_.log_proportions) MixComponents();
      return {is_linear ? linear.data() : log_likelihood_.data(), log_likelihood_.data(), squared.data(),
              outlying_.data()};
    }

    BJ_INLINE L LogDensity(int64_t k) const {
      const bool partial = forms_.counts_ > 1;
      if (!partial && !forms_.df) {
        return MultiplyAdd(squared[k], T(-0.5), forms_.WholeLogDet(k) - T(forms_.num_used) * T(kLogSqrt2Pi));
      }
      const L log_det = partial ? log_dets[forms_.tied ? 0 : k] : forms_.WholeLogDet(k);
      const L dimensions = Dimensions();
      if (!forms_.df) return MultiplyAdd(squared[k], T(-0.5), log_det - dimensions * T(kLogSqrt2Pi));
      const T df = forms_.df[k];
      return At(forms_.log_peaks_.data(), k) + log_det - (df + dimensions) * T(0.5) * Log1p(squared[k] / df);
    }

    // A class's distance is that of its nearest component, and a row is outlying if it is for all of them.
    void MixComponents() {
      const int64_t components = forms_.components;
      if (by_component.data())
        std::copy_n((is_linear ? linear : log_likelihood_).data(), forms_.forms, by_component.data());
      for (int64_t c = 0; c < forms_.classes(); c++) {
        const T* log_proportions = forms_.log_proportions + c * components;
        for (L* values : {is_linear ? linear.data() : nullptr, log_likelihood_.data()}) {
          if (values) values[c] = LogSumExp(values + c * components, log_proportions);
        }
        for (L* values : {wants_distances_ ? squared.data() : nullptr, outlying_.data()}) {
          if (!values) continue;
          L least = values == squared.data() ? kInfinity<T> : T(1);
          for (int64_t m = 0; m < components; m++) {
            if (log_proportions[m] != -kInfinity<T>) least = Min(least, values[c * components + m]);
          }
          values[c] = least;
        }
      }
    }

    // The total is relative to the largest term so far, which saves one exponential.
    BJ_INLINE L LogSumExp(const L* terms, const T* log_weights) const {
      L top = terms[0] + log_weights[0], size = Abs(top), total = T(1);
      for (int64_t m = 1; m < forms_.components; m++) {
        if (log_weights[m] == -kInfinity<T>) continue;
        const L term = terms[m] + log_weights[m], ratio = ExpOfNegative(-Abs(term - top));
        total = Where(term > top, MultiplyAdd(total, ratio, T(1)), total + ratio);
        top = Max(term, top);
        size = MaxMagnitude(size, Abs(term));
      }
      Product<L> product;
      product.Times(total);
      return NanUnless(IsNumber(size), top + product.Log());
    }

    const Forms& forms_;
    Scratch<L> log_likelihood_, outlying_;
    const bool wants_distances_;
    // Gaussians with no outliers need only one pass.
    const bool is_plain_;
  };

  const int64_t features, forms;
  const bool dense, tied;
  const T *high, *low, *factors;
  const bool* used;
  const T *df, *log_proportions;
  // It is 0 unless the covariances have loadings.
  const int64_t rank;
  const T* basis;
  int64_t components = 1, num_used = 0;

 private:
  static int64_t RankOf(const Operand* part) { return part ? part->WithShape({kAny, kAny, kAny}).shape[2] : 0; }

  static T LogDet(const T* diagonal, int64_t size, int64_t stride) {
    // One logarithm serves as many entries as can be multiplied without leaving the range of a double.
    double total = 0, product = 1;
    for (int64_t j = 0; j < size; j++) {
      const double entry = std::abs(double(diagonal[j * stride]));
      if (const double next = product * entry; next > 1e-250 && next < 1e250) {
        product = next;
      } else {
        total += std::log(std::exchange(product, entry));
      }
    }
    return T(total + std::log(product));
  }

  int64_t counts_;
  const T* limits_;
  Scratch<T> log_dets_, log_peaks_;
};

template <class L>
L ArgMax(const L* values, int64_t count, typename L::Scalar sign = 1) {
  return Largest<L>(count, [&](int64_t k) BJ_LAMBDA { return values[k] * sign; }).index;
}

}  // namespace bayes_jax
