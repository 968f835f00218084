// `quadratic_observed`: rows with gaps or errors. Their matrices are large, so a tile goes two vectors at a time.
#pragma once

#include "whitening.h"

namespace bayes_jax {

template <class T, class Whitening>
class Observed : public ObservedForms<T> {
  using L = Lanes<T>;
  using V = Pair<T>;
  // `ERROR_HEADROOM` in `units.py` sets it.
  static constexpr T kMaxErrorExponent = T(std::numeric_limits<T>::max_exponent) / 2 - 4;

 public:
  explicit Observed(const Call& call) : ObservedForms<T>(call), shared_(*this) {
    // A row with nothing visible would not otherwise meet any parameter.
    for (int64_t i = 0; i < this->forms * this->features; i++) nan_if_invalid_ += T(0) * this->high[i];
    for (int64_t k = 0; k < this->Stack(); k++) nan_if_invalid_ += T(0) * this->WholeLogDet(k);
  }

  int64_t Operations() const { return this->forms * (4 * this->MatrixSize() + 16 * this->features); }

  class Worker {
   public:
    Worker(const Observed& forms, const Head<T>& head)
        : forms_(forms),
          size_(forms.features),
          reader_(forms.x_),
          scores_(forms, head),
          whitening_(forms, forms.shared_),
          noise_check_(forms.correlated ? size_ : 0),
          x_(size_),
          visible_(size_),
          noise_(forms.correlated ? size_ * (size_ + 1) / 2 : size_),
          scales_(size_),
          residuals_(size_),
          to_row_(size_),
          anchor_(size_),
          squared_(forms.forms) {
      if (forms.errors) errors_.emplace(*forms.errors);
    }

    TileScores<T> Score(int64_t start, int64_t count) {
      const L *x = reader_.Read(start), *errors = errors_ ? errors_->Read(start) : nullptr;
      L nan_if_bad;
      for (vector_ = 0; vector_ < kTileVectors; vector_ += V::kVectors) {
        const V nan_if_bad_value = ReadRows(x);
        const V nan_if_bad_noise = ReadNoise(errors);
        Put(nan_if_bad, nan_if_bad_value + nan_if_bad_noise + ChangeUnits());
        // Lanes past the last row need only hold defined values.
        if (int64_t{vector_} * kWidth<T> < count) {
          Measure();
        } else {
          Clear();
        }
      }
      return scores_.Finish(nan_if_bad + forms_.nan_if_invalid_);
    }

   private:
    BJ_INLINE V Get(const L& from) const {
      V part;
      for (int i = 0; i < V::kVectors; i++) part.v[i] = from.v[vector_ + i];
      return part;
    }

    BJ_INLINE void Put(L& to, const V& part) const {
      for (int i = 0; i < V::kVectors; i++) to.v[vector_ + i] = part.v[i];
    }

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
      Put(scores_.count, count);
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
      for (int row = 0; row < V::kVectors * kWidth<T>; row++) ordinary &= total[row] < T(1e15);
      return ordinary;
    }

    // This is `rows_in_units`. It returns NaN for a row that is too far out in those units, and 0 for the others.
    V ChangeUnits() {
      log_volume_ = T(0);
      if (!forms_.has_units && (!forms_.errors || (!forms_.correlated && HasOrdinaryErrorBars()))) {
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

    // Gives the whitened mean of a form less the origins.
    V* WhitenFrom(const V* origins, int64_t form) {
      const T *high = forms_.high + form * size_, *low = forms_.low + form * size_;
      V* residuals = residuals_.data();
      for (int64_t j = 0; j < size_; j++) residuals[j] = ((high[j] - origins[j]) + low[j]) * visible_[j];
      whitening_.Apply(residuals);
      return residuals;
    }

    void Measure() {
      whitening_.Observe({visible_.data(), noise_.data()});
      for (int64_t k = 0; k < forms_.forms; k++) {
        if (k < forms_.Stack()) Put(scores_.log_dets[k], whitening_.Prepare(k) - log_volume_);
        squared_[k] = SumOfSquares(WhitenFrom(x_.data(), k), size_);
        if (scores_.needs_distances) Put(scores_.squared[k], squared_[k]);
      }
      if (scores_.is_linear) StepFromNearestMean();
    }

    // The distances of a far row all round to one number. Steps from the nearest mean stay apart.
    void StepFromNearestMean() {
      const V nearest = ArgMax(squared_.data(), forms_.forms, T(-1));
      for (int lane = 0; lane < V::kRows; lane++) {
        for (int64_t j = 0; j < size_; j++) anchor_[j][lane] = forms_.high[int64_t(nearest[lane]) * size_ + j];
      }
      for (int64_t j = 0; j < size_; j++) to_row_[j] = (x_[j] - anchor_[j]) * visible_[j];
      whitening_.Apply(to_row_.data());
      for (int64_t k = 0; k < forms_.forms; k++) {
        const V* steps = WhitenFrom(anchor_.data(), k);
        V total = T(0);
        for (int64_t j = 0; j < size_; j++)
          total = MultiplyAdd(steps[j], MultiplyAdd(steps[j], T(-0.5), to_row_[j]), total);
        Put(scores_.linear[k], total);
      }
    }

    void Clear() {
      for (int64_t k = 0; k < forms_.forms; k++) {
        if (k < forms_.Stack()) Put(scores_.log_dets[k], T(0));
        if (scores_.needs_distances) Put(scores_.squared[k], T(0));
        if (scores_.is_linear) Put(scores_.linear[k], T(0));
      }
    }

    const Observed& forms_;
    const int64_t size_;
    TileReader<T> reader_;
    std::optional<TileReader<T>> errors_;
    typename Forms<T>::Scores scores_;
    Whitening whitening_;
    LaneCholesky<T> noise_check_;
    Scratch<V> x_, visible_, noise_, scales_, residuals_, to_row_, anchor_, squared_;
    V log_volume_;
    // The first of the tile's vectors that are being worked on.
    int vector_ = 0;
  };

 private:
  typename Whitening::Shared shared_;
  T nan_if_invalid_ = 0;
};

}  // namespace bayes_jax
