// Two vectors of rows with gaps or errors, and the whitening that each form gives them.
#pragma once

#include "whitening.h"

namespace bayes_jax {

// The columns of a tile. The last two are null if the rows have none.
template <class T>
struct ObservedTile {
  const Lanes<T>*x, *errors, *sources;
};

template <class T, class Whitening>
class ObservedPair {
  using L = Lanes<T>;
  using V = Pair<T>;
  // `ERROR_HEADROOM` in `units.py` sets it.
  static constexpr T kMaxErrorExponent = T(std::numeric_limits<T>::max_exponent) / 2 - 4;

 public:
  ObservedPair(const ObservedForms<T>& forms, const typename Whitening::Shared& shared)
      : forms_(forms),
        size_(forms.features),
        length_(size_ + forms.rank + forms.num_sources),
        whitening_(forms, shared),
        noise_check_(forms.correlated ? size_ : 0),
        x_(size_),
        visible_(size_),
        noise_(forms.correlated ? size_ * (size_ + 1) / 2 : size_),
        scales_(size_),
        residuals_(length_),
        sources_(2 * forms.num_sources),
        basis_(size_ + forms.rank, forms.num_sources) {}

  const V* x() const { return x_.data(); }
  // It is 1 for a visible feature and 0 for a hidden one.
  const V* visible() const { return visible_.data(); }
  // The number of directions that were measured.
  const V& count() const { return count_; }
  // The length of a whitened vector.
  int64_t length() const { return length_; }

  BJ_INLINE V Get(const L& from) const {
    V part;
    for (int i = 0; i < V::kVectors; i++) part.v[i] = from.v[vector_ + i];
    return part;
  }

  BJ_INLINE void Put(L& to, const V& part) const {
    for (int i = 0; i < V::kVectors; i++) to.v[vector_ + i] = part.v[i];
  }

  // Takes the tile's vectors from `vector` on. It returns NaN for a bad row, and 0 for the others.
  V Read(const ObservedTile<T>& tile, int vector) {
    vector_ = vector;
    const V nan_if_bad_value = ReadRows(tile.x);
    const V nan_if_bad_noise = ReadNoise(tile.errors);
    const V nan_if_too_far = ChangeUnits();
    if (tile.sources) ReadSources(tile.sources);
    return nan_if_bad_value + nan_if_bad_noise + nan_if_too_far;
  }

  // Does the work that all forms share.
  void Observe() {
    whitening_.Observe({visible_.data(), noise_.data()});
    prepared_ = -1;
  }

  // Sets the form whose covariance `Whiten` applies, and returns -½ ln |Σ| of what was measured.
  V Prepare(int64_t form) {
    const int64_t matrix = forms_.tied ? 0 : form;
    if (std::exchange(prepared_, matrix) == matrix) return log_det_;
    log_det_ = whitening_.Prepare(matrix) - log_volume_;
    if (forms_.num_sources) log_det_ = log_det_ + OrthonormalizeSources();
    return log_det_;
  }

  // What `Prepare` last returned.
  const V& log_det() const { return log_det_; }
  Whitening& whitening() { return whitening_; }
  // The variances of the errors, or the lower triangle of their matrix.
  const V* noise() const { return noise_.data(); }
  // What a value of the rows was multiplied by.
  V InverseUnit(int64_t j) const { return has_changed_units_ ? scales_[j] : T(1); }

  // The vector is 0 where hidden, and has room for `length()` values.
  void Whiten(V* vector) {
    whitening_.Apply(vector);
    if (forms_.num_sources) basis_.TakeOut(vector);
  }

  // Gives the whitened mean of a form less the origins.
  V* WhitenFrom(const V* origins, int64_t form) {
    const T *high = forms_.high + form * size_, *low = forms_.low + form * size_;
    V* residuals = residuals_.data();
    for (int64_t j = 0; j < size_; j++) residuals[j] = ((high[j] - origins[j]) + low[j]) * visible_[j];
    Whiten(residuals);
    return residuals;
  }

  bool is_joint() const { return forms_.is_joint(); }
  int64_t RoomForCovariance() const { return (is_joint() ? size_ : 1) * length_; }
  BJ_INLINE const V* Column(const V* columns, int64_t j) const { return columns + (is_joint() ? j * length_ : 0); }

  // Whitens each column of the prepared form's covariance.
  void WhitenCovariance(int64_t form, V* columns) {
    const T* covariance = forms_.Covariance(form);
    for (int64_t i = 0; i < (is_joint() ? size_ : 1); i++, columns += length_) {
      for (int64_t j = 0; j < size_; j++) {
        const T entry = forms_.dense ? covariance[i * size_ + j] : i == j || !is_joint() ? covariance[j] : T(0);
        columns[j] = visible_[j] * entry;
      }
      Whiten(columns);
    }
  }

  // The product of feature j's whitened column with a whitened vector.
  BJ_INLINE V Explained(const V* columns, int64_t j, const V* whitened) const {
    return is_joint() ? Dot(columns + j * length_, whitened, length_) : columns[j] * whitened[j];
  }

  // Whitens column i of the covariance of the finite errors.
  void WhitenNoise(int64_t i, V* column) {
    for (int64_t j = 0; j < size_; j++) {
      const int64_t row = std::max(i, j);
      const bool has_error = forms_.errors && (i == j || !is_joint());
      column[j] = forms_.correlated ? noise_[row * (row + 1) / 2 + std::min(i, j)] : has_error ? noise_[j] : T(0);
    }
    for (int64_t s = 0, count = forms_.num_sources; s < count; s++) {
      const V deviation = Where(sources_[count + s] > T(0), sources_[s] / sources_[count + s], T(0));
      const V part = deviation * forms_.mixing[s * size_ + i] * deviation;
      for (int64_t j = 0; j < size_; j++) column[j] = column[j] + part * forms_.mixing[s * size_ + j] * visible_[j];
    }
    Whiten(column);
  }

 private:
  // Gaps and bad values become 0. It returns NaN for a bad row, and 0 for the others.
  V ReadRows(const L* x) {
    V count = T(0), nan_if_bad = T(0);
    for (int64_t j = 0; j < size_; j++) {
      const V value = Get(x[j]);
      const auto visible = forms_.missing ? IsNumber(value) : !typename V::Flags{};
      const auto usable = Abs(value) < kLargestUsable<T>;
      nan_if_bad = NanUnless(usable | !visible, nan_if_bad);
      visible_[j] = Where(visible, V(T(1)), T(0));
      x_[j] = forms_.used[j] ? Where(usable, value, T(0)) : T(0);
      if (forms_.used[j]) count = count + visible_[j];
    }
    count_ = count;
    return nan_if_bad;
  }

  // Error bars stay deviations until `ChangeUnits` has made room for their squares.
  V ReadNoise(const L* errors) {
    if (forms_.correlated) return ReadNoiseMatrices(errors);
    V nan_if_bad = T(0);
    for (int64_t j = 0; errors && j < size_; j++) {
      const V deviation = Where(visible_[j] > T(0), Get(errors[forms_.has_error_for_each ? j : 0]), T(0));
      const auto good = (deviation >= T(0)) & (deviation < kInfinity<T>);
      nan_if_bad = NanUnless(good, nan_if_bad);
      noise_[j] = forms_.used[j] ? Where(good, deviation, T(0)) : T(0);
    }
    return nan_if_bad;
  }

  // The checks are those of `is_covariance`.
  V ReadNoiseMatrices(const L* errors) {
    const auto entry = [&](int64_t i, int64_t j) {
      return Where(visible_[i] * visible_[j] > T(0), Get(errors[i * size_ + j]), T(0));
    };
    auto good = !typename V::Flags{};
    V *deviations = residuals_.data(), *noise = noise_.data();
    for (int64_t i = 0; i < size_; i++) {
      const V variance = entry(i, i);
      deviations[i] = SquareRoot(Abs(variance));
      for (int64_t j = 0; j <= i; j++) {
        const V below = entry(i, j), above = entry(j, i), mean = MultiplyAdd(above - below, T(0.5), below);
        const V limit = T(1e-3) * deviations[i] * deviations[j];
        good = good & (Abs(below - above) <= limit) & ((limit > T(0)) | (below == T(0)));
        noise_check_.Row(i)[j] = mean;
        *noise++ = forms_.used[i] && forms_.used[j] ? mean : T(0);
      }
      noise_check_.Row(i)[i] =
          Where(variance == T(0), T(1), MultiplyAdd(variance, 4 * T(size_) * kEpsilon<T>, variance));
    }
    return NanUnless(good & IsNumber(noise_check_.Factor(size_)), V(T(0)));
  }

  // Such error bars keep their units, so skipping the change gives the same bits.
  bool HasOrdinaryErrorBars() {
    V total = T(0);
    for (int64_t j = 0; j < size_; j++) total = total + noise_[j];
    bool ordinary = true;
    for (int row = 0; row < V::kRows; row++) ordinary &= total[row] < T(1e15);
    return ordinary;
  }

  // This is `rows_in_units`. It returns NaN for a row that is too far out in those units, and 0 for the others.
  V ChangeUnits() {
    log_volume_ = T(0);
    has_changed_units_ = forms_.has_units || (forms_.errors && (forms_.correlated || !HasOrdinaryErrorBars()));
    if (!has_changed_units_) {
      for (int64_t j = 0; forms_.errors && j < size_; j++) noise_[j] = noise_[j] * noise_[j];
      return T(0);
    }
    V total = T(0), nan_if_bad = T(0), *noise = noise_.data();
    for (int64_t j = 0; j < size_; j++) {
      V exponent = T(forms_.unit_exponents[j]);
      if (forms_.errors) {
        const V deviation = forms_.correlated ? SquareRoot(noise[j]) : *noise;
        exponent = Max(ExponentOf(Abs(deviation)) - kMaxErrorExponent, exponent);
      }
      const V scale = scales_[j] = PowerOfTwo(-exponent), value = x_[j] * scale;
      const auto usable = Abs(value) < kLargestUsable<T>;
      nan_if_bad = NanUnless(usable, nan_if_bad);
      x_[j] = Where(usable, value, T(0));
      total = MultiplyAdd(exponent, visible_[j], total);
      if (forms_.correlated) {
        for (int64_t k = 0; k <= j; k++, noise++) *noise = *noise * scale * scales_[k];
      } else if (forms_.errors) {
        const V deviation = *noise * scale;
        *noise++ = deviation * deviation;
      }
    }
    log_volume_ = total * T(0.6931471805599453);
    return nan_if_bad;
  }

  // `sources.py` explains these columns: the lengths, the slacks, and a term of the log-determinant.
  void ReadSources(const L* columns) {
    const int64_t count = forms_.num_sources;
    for (int64_t i = 0; i < 2 * count; i++) sources_[i] = Get(columns[i]);
    for (int64_t i = 0; i < count; i++) count_ = count_ - Where(sources_[count + i] == T(0), V(T(1)), T(0));
    count_ = Max(count_, T(0));
    log_volume_ = log_volume_ - Get(columns[2 * count]);
  }

  // Each whitened direction has its slack in an entry of its own.
  V OrthonormalizeSources() {
    return basis_.Orthonormalize([&](int64_t i, V* vector) {
      for (int64_t j = 0; j < size_; j++) vector[j] = sources_[i] * forms_.mixing[i * size_ + j] * visible_[j];
      whitening_.Apply(vector);
      return sources_[forms_.num_sources + i];
    });
  }

  V count_, log_volume_, log_det_;
  const ObservedForms<T>& forms_;
  const int64_t size_, length_;
  Whitening whitening_;
  LaneCholesky<T> noise_check_;
  Scratch<V> x_, visible_, noise_, scales_, residuals_, sources_;
  GramSchmidt<T> basis_;
  bool has_changed_units_ = false;
  // The matrix that is factored, or -1.
  int64_t prepared_ = -1;
  // The first of the tile's vectors that are being worked on.
  int vector_ = 0;
};

}  // namespace bayes_jax
