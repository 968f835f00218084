// For two vectors of rows with gaps or errors: the maps under which visible residuals have their Mahalanobis length.
// `reference/observed.py` explains the mathematics.
//
// Each class here has `Observe`, for what depends on the rows alone; `Prepare`, which takes a class's covariance and
// returns -½ ln |Σ| of the visible block; and `Apply`, which whitens residuals that are 0 where hidden, in place.
#pragma once

#include "forms.h"
#include "gram_schmidt.h"

namespace bayes_jax {

template <class T>
struct ObservedForms : Forms<T> {
  explicit ObservedForms(const Call& call)
      : Forms<T>(call, true),
        missing(call.Has("missing")),
        covariances(this->ReadStack(call.Required("covariances"))),
        loadings(call.Read<T>("loadings", {this->Stack(), this->features, this->rank})),
        unit_exponents(call.Required("unit_exponents").As<int32_t>({this->features})),
        has_units(std::count(unit_exponents, unit_exponents + this->features, 0) < this->features) {
    const int64_t rows = this->rows(), size = this->features;
    if (call.Input("mixing")) {
      mixing = call.Read<T>("mixing", {kAny, size});
      num_sources = call.Required("mixing").shape[0];
      sources = Matrix::Of(call.Required("sources").WithShape({rows, 2 * num_sources + 1}));
    }
    const Operand* given = call.Input("errors");
    if (!given) return;
    correlated = given->HasShape({rows, size, size});
    Require(correlated || given->HasShape({rows, size}) || given->HasShape({rows, 1}), "errors", "has the wrong shape");
    errors = Matrix::Of(*given);
    has_error_for_each = errors->columns > 1;
  }

  const T* Covariance(int64_t form) const { return covariances + (this->tied ? 0 : form * this->MatrixSize()); }
  // If the features are not joint, they stay independent. One vector then holds the diagonal of a whitened matrix.
  bool is_joint() const { return this->dense || correlated || num_sources; }

  bool missing, correlated = false, has_error_for_each = false;
  const T *covariances, *loadings;
  const int32_t* unit_exponents;
  // Whether any column's unit differs from that of the rows.
  bool has_units;
  std::optional<Matrix> errors, sources;
  // Each source of error moves a row along one row of this matrix.
  const T* mixing = nullptr;
  int64_t num_sources = 0;
};

// What is known of the rows.
template <class T>
struct Observation {
  // It is 1 for a visible feature and 0 for a hidden one.
  const Pair<T>* visible;
  // These are variances, or the lower triangle of a matrix, and 0 wherever a feature is hidden or unused.
  const Pair<T>* noise;
};

// The covariances and the noise are both diagonal.
template <class T>
class DiagonalWhitening {
  using V = Pair<T>;

 public:
  struct Shared {
    explicit Shared(const ObservedForms<T>& /*forms*/) {}
  };

  DiagonalWhitening(const ObservedForms<T>& forms, const Shared& /*shared*/) : forms_(forms), scales_(forms.features) {}

  void Observe(const Observation<T>& rows) { rows_ = rows; }

  V Prepare(int64_t form) {
    const T *variances = forms_.Covariance(form), *factor = forms_.Factor(form);
    Product<V> determinant;
    V nan_if_overflowed = T(0);
    for (int64_t j = 0; j < forms_.features; j++) {
      if (forms_.errors) nan_if_overflowed = MultiplyAdd(rows_.noise[j] + variances[j], T(0), nan_if_overflowed);
      scales_[j] = forms_.errors ? T(1) / SquareRoot(rows_.noise[j] + variances[j]) : V(std::abs(factor[j]));
      determinant.Times(Where(rows_.visible[j] > T(0), scales_[j], T(1)));
    }
    return determinant.Log() + nan_if_overflowed;
  }

  void Apply(V* residuals) const {
    for (int64_t j = 0; j < forms_.features; j++) residuals[j] = residuals[j] * scales_[j];
  }

  void ApplyTransposed(V* whitened) const { Apply(whitened); }

  // Takes the weighted diagonal of the inverse covariance off the totals.
  void SubtractPrecision(const V& weights, V* totals) const {
    for (int64_t j = 0; j < forms_.features; j++)
      totals[j] = totals[j] - Where(weights == T(0), T(0), scales_[j] * scales_[j] * weights);
  }

  const V* scales() const { return scales_.data(); }

 private:
  const ObservedForms<T>& forms_;
  Scratch<V> scales_;
  Observation<T> rows_ = {};
};

// The diagonal part is whitened first, and then the loadings that it leaves are projected out.
template <class T>
class LowRankWhitening {
  using V = Pair<T>;

 public:
  using Shared = typename DiagonalWhitening<T>::Shared;

  LowRankWhitening(const ObservedForms<T>& forms, const Shared& shared)
      : forms_(forms), diagonal_(forms, shared), shares_(forms.features), basis_(forms.features, forms.rank) {}

  void Observe(const Observation<T>& rows) {
    visible_ = rows.visible;
    diagonal_.Observe(rows);
  }

  V Prepare(int64_t form) {
    const int64_t size = forms_.features, rank = forms_.rank;
    const T *loadings = forms_.loadings + (forms_.tied ? 0 : form * size * rank), *factor = forms_.Factor(form);
    const V log_det = diagonal_.Prepare(form);
    for (int64_t j = 0; j < size; j++) shares_[j] = diagonal_.scales()[j] * (1 / factor[j]) * visible_[j];
    return log_det + basis_.Orthonormalize([&](int64_t a, V* vector) {
      for (int64_t j = 0; j < size; j++) vector[j] = shares_[j] * loadings[j * rank + a];
      return V(T(1));
    });
  }

  // The vector grows by an entry for each factor.
  void Apply(V* residuals) const {
    diagonal_.Apply(residuals);
    basis_.TakeOut(residuals);
  }

 private:
  const ObservedForms<T>& forms_;
  DiagonalWhitening<T> diagonal_;
  Scratch<V> shares_;
  GramSchmidt<T> basis_;
  const V* visible_ = nullptr;
};

// It factors the sum of each covariance and each row's noise, with the identity where features are hidden.
template <class T>
class NoisyWhitening {
  using V = Pair<T>;

 public:
  using Shared = typename DiagonalWhitening<T>::Shared;

  NoisyWhitening(const ObservedForms<T>& forms, const Shared& /*shared*/) : forms_(forms) { KeepFactors(1); }

  // Holds the factors of the last forms, as many as fit in the cache, for a second pass over them.
  void KeepFactors(int64_t count) {
    const int64_t size = forms_.features, fit = kMaxKeptBytes / (size * size * int64_t{sizeof(V)} / 2);
    while (factors_.empty() || int64_t(factors_.size()) < std::min(count, fit))
      factors_.push_back({LaneCholesky<T>(size), T(0)});
  }

  void Observe(const Observation<T>& rows) {
    rows_ = rows;
    for (Factored& kept : factors_) kept.form = -1;
  }

  V Prepare(int64_t form) {
    Factored& kept = factors_[factors_.size() == 1 ? 0 : uint32_t(form) % uint32_t(factors_.size())];
    cholesky_ = &kept.cholesky;
    if (std::exchange(kept.form, form) == form) return kept.log_det;
    const int64_t size = forms_.features;
    const T* covariance = forms_.Covariance(form);
    const V *visible = rows_.visible, *noise = rows_.noise;
    const bool dense = forms_.dense, missing = forms_.missing, correlated = forms_.correlated;
    for (int64_t i = 0; i < size; i++) {
      V* row = kept.cholesky.Row(i);
      for (int64_t j = 0; j < i; j++) {
        V entry = dense ? covariance[i * size + j] : T(0);
        if (missing) entry = entry * (visible[i] * visible[j]);
        row[j] = correlated ? entry + *noise++ : entry;
      }
      row[i] = Where(visible[i] > T(0), *noise++ + covariance[dense ? i * (size + 1) : i], T(1));
    }
    return kept.log_det = kept.cholesky.Factor(size);
  }

  void Apply(V* residuals) const { cholesky_->Forward(residuals); }
  void ApplyTransposed(V* whitened) const { cholesky_->Backward(whitened); }

  // Takes the weighted inverse covariance off the totals, which have the layout of the noise.
  void SubtractPrecision(const V& weights, V* totals) {
    if (!inverse_) inverse_.emplace(forms_.features);
    inverse_->Set(*cholesky_, forms_.features, weights);
    for (int64_t i = 0; i < forms_.features; i++) {
      for (int64_t j = forms_.correlated ? 0 : i; j <= i; j++, totals++) *totals = *totals - inverse_->Weighted(i, j);
    }
  }

  const LaneCholesky<T>& cholesky() const { return *cholesky_; }

 private:
  static constexpr int64_t kMaxKeptBytes = 1 << 21;

  struct Factored {
    LaneCholesky<T> cholesky;
    V log_det;
    int64_t form = -1;
  };

  const ObservedForms<T>& forms_;
  std::vector<Factored> factors_;
  // That of the prepared form.
  const LaneCholesky<T>* cholesky_ = nullptr;
  std::optional<LaneInverse<T>> inverse_;
  Observation<T> rows_ = {};
};

}  // namespace bayes_jax
