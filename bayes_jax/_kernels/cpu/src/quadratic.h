// `quadratic`: whole rows under classes that each have a covariance of their own, or that share one.
#pragma once

#include "distances.h"

namespace bayes_jax {

template <class T, class Distances>
class Quadratic : public Forms<T> {
  using L = Lanes<T>;

 public:
  explicit Quadratic(const Call& call) : Forms<T>(call, false), distances_(*this, AllForms(this->forms)) {}

  int64_t Operations() const { return this->forms * (this->MatrixSize() / 2 + 3 * this->features); }

  class Worker {
   public:
    Worker(const Quadratic& forms, const Head<T>& head)
        : forms_(forms),
          reader_(forms.x_, forms.distances_.Steps()),
          scores_(forms, head),
          residuals_(forms.features) {}

    BJ_INLINE TileScores<T> Score(int64_t start, int64_t /*count*/) {
      const int64_t features = forms_.features;
      L* x = reader_.Read(start);
      const L nan_if_bad = NanIfUnusable(x, features);
      forms_.ZeroUnused(x);
      forms_.distances_.Measure(x, residuals_.data(), scores_.squared.data(), reader_.Ahead(start));
      return scores_.Finish(nan_if_bad);
    }

   private:
    const Quadratic& forms_;
    TileReader<T> reader_;
    typename Forms<T>::Scores scores_;
    Scratch<L> residuals_;
  };

 private:
  Distances distances_;
};

// The quadratic term is common to the classes, so their rule is linear. `tied.py` explains it.
template <class T>
class TiedQuadratic : public Forms<T> {
  using L = Lanes<T>;

 public:
  explicit TiedQuadratic(const Call& call)
      : Forms<T>(call, false),
        center_(this->features),
        weights_(this->forms * this->features),
        bias_(this->forms),
        high_table_(this->high, this->forms, this->features),
        low_table_(this->low, this->forms, this->features) {
    const int64_t features = this->features, forms = this->forms;
    for (int64_t j = 0; j < features; j++) center_[j] = 0;
    for (int64_t k = 0; k < forms; k++) {
      for (int64_t j = 0; j < features; j++) center_[j] += this->high[k * features + j] / T(forms);
    }
    SolveMeans(center_.data(), weights_.data(), bias_.data());
    // The scores of a class far from the center are huge, and their differences get lost.
    const T rounding_error = -2 * *std::min_element(bias_.data(), bias_.data() + forms) * kEpsilon<T>;
    if (!(rounding_error >= *call.Required("max_rounding_error").As<T>({}))) return;
    Scratch<T> corner(features), precise(forms * features), unused(forms);
    for (int64_t j = 0; j < features; j++) {
      T least = kInfinity<T>, most = -kInfinity<T>;
      for (int64_t k = 0; k < forms; k++) {
        least = std::min(least, this->high[k * features + j]);
        most = std::max(most, this->high[k * features + j]);
      }
      corner[j] = std::min(std::max(T(0), least), most);
    }
    // Measured from the corner of the means' box that is nearest to 0, a class's weights are as precise as its mean.
    SolveMeans(corner.data(), precise.data(), unused.data());
    precise_weights_ = RowTable<T>(precise.data(), forms, features);
  }

  int64_t Operations() const { return (this->forms + 8) * this->features; }

  class Worker {
   public:
    Worker(const TiedQuadratic& forms, const Head<T>& head)
        : forms_(forms),
          features_(forms.features),
          reader_(forms.x_, MultiplySteps(forms.forms, features_)),
          scores_(forms, head),
          is_precise_(forms.precise_weights_.data()),
          vectors_(is_precise_ || scores_.needs_distances ? 5 * InWholePieces<T>(features_) : 0) {}

    BJ_INLINE TileScores<T> Score(int64_t start, int64_t /*count*/) {
      L *x = reader_.Read(start), *linear = scores_.linear.data(), *residuals = vectors_.data();
      const L nan_if_bad = NanIfUnusable(x, features_);
      forms_.ZeroUnused(x);
      // Unless the rows are needed again they are centered in place, which keeps the tile in the cache.
      L* centered = is_precise_ || scores_.needs_distances ? residuals : x;
      for (int64_t j = 0; j < features_; j++) centered[j] = x[j] - forms_.center_[j];
      Multiply(Strided<T>{forms_.weights_.data(), features_, 1}, forms_.forms, features_, centered, linear, false,
               reader_.Ahead(start));
      for (int64_t k = 0; k < forms_.forms; k++) linear[k] = linear[k] + forms_.bias_[k];
      if (is_precise_) ScoreAboutNearestMean(x);
      if (scores_.needs_distances) MeasureDistances(x);
      return scores_.Finish(nan_if_bad);
    }

   private:
    L* Vector(int index) const { return vectors_.data() + index * InWholePieces<T>(features_); }

    void ScoreAboutNearestMean(const L* x) {
      L *solved = Vector(0), *anchor = Vector(2), *anchor_weights = Vector(3), *anchor_low = Vector(4);
      const L nearest = ArgMax(scores_.linear.data(), forms_.forms);
      forms_.high_table_.Gather(nearest, anchor);
      forms_.low_table_.Gather(nearest, anchor_low);
      forms_.precise_weights_.Gather(nearest, anchor_weights);
      for (int64_t j = 0; j < features_; j++) solved[j] = (x[j] - anchor[j]) - anchor_low[j];
      forms_.Solve(solved, Vector(1));
      for (int64_t k = 0; k < forms_.forms; k++) {
        L total = T(0);
        for (int64_t j = 0, at = k * features_; j < features_; j++, at++) {
          const L step = (forms_.high[at] - anchor[j]) + (forms_.low[at] - anchor_low[j]);
          const L slope = MultiplyAdd(forms_.precise_weights_.data()[at] - anchor_weights[j], T(-0.5), solved[j]);
          total = MultiplyAdd(step, slope, total);
        }
        scores_.linear[k] = total;
      }
    }

    // It measures the distance to the nearest mean. The linear scores give the others from there.
    void MeasureDistances(const L* x) {
      L *residuals = Vector(0), *high = Vector(1), *low = Vector(2), *linear = scores_.linear.data();
      const L nearest = ArgMax(linear, forms_.forms);
      forms_.high_table_.Gather(nearest, high);
      forms_.low_table_.Gather(nearest, low);
      for (int64_t j = 0; j < features_; j++) residuals[j] = (x[j] - high[j]) - low[j];
      forms_.Whiten(residuals, high);
      const L least = SumOfSquares(high, features_);
      L best = linear[0];
      for (int64_t k = 1; k < forms_.forms; k++) best = Max(linear[k], best);
      for (int64_t k = 0; k < forms_.forms; k++) scores_.squared[k] = MultiplyAdd(best - linear[k], T(2), least);
    }

    const TiedQuadratic& forms_;
    int64_t features_;
    TileReader<T> reader_;
    typename Forms<T>::Scores scores_;
    bool is_precise_;
    Scratch<L> vectors_;
  };

 private:
  void Whiten(const L* vector, L* whitened) const {
    const int64_t size = this->features;
    if (this->dense) return Multiply(Strided<T>{this->factors, size, 1}, size, size, vector, whitened, true);
    for (int64_t j = 0; j < size; j++) whitened[j] = vector[j] * this->factors[j];
  }

  // Multiplies by Σ⁻¹ in place, as two products with W. Forming the precision would square its condition number.
  void Solve(L* vector, L* spare) const {
    const int64_t size = this->features;
    Whiten(vector, spare);
    if (this->dense) return Multiply(Strided<T>{this->factors, 1, size}, size, size, spare, vector);
    Whiten(spare, vector);
  }

  // Finds `weights = Σ⁻¹ (mean - origin)` and `bias = -weights · (mean - origin) / 2`, with a class in each lane.
  void SolveMeans(const T* origin, T* weights, T* bias) const {
    const int64_t size = this->features;
    TileReader<T> highs({this->high, kTypeOf<T>, this->forms, size}), lows({this->low, kTypeOf<T>, this->forms, size});
    const Scratch<L> solved(size);
    const Staging<T> staging(size);
    for (int64_t start = 0; start < this->forms; start += L::kRows) {
      L *offsets = highs.Read(start), *spare = lows.Read(start), product = T(0);
      for (int64_t j = 0; j < size; j++) solved[j] = offsets[j] = (offsets[j] - origin[j]) + spare[j];
      Solve(solved.data(), spare);
      for (int64_t j = 0; j < size; j++) product = MultiplyAdd(solved[j], offsets[j], product);
      const int64_t count = std::min<int64_t>(L::kRows, this->forms - start);
      WriteRows(solved.data(), size, count, staging, weights + start * size);
      WriteColumn(product * T(-0.5), count, bias + start);
    }
  }

  Scratch<T> center_, weights_, bias_;
  RowTable<T> high_table_, low_table_;
  // They are null unless the linear scores would lose too many digits.
  RowTable<T> precise_weights_;
};

}  // namespace bayes_jax
