// `quadratic`: whole rows under classes that each have a covariance of their own, or that share one.
#pragma once

#include "distances.h"
#include "low_rank.h"

namespace bayes_jax {

template <class T, class Distances>
class Quadratic : public Forms<T> {
  using L = Lanes<T>;

 public:
  explicit Quadratic(const Call& call) : Forms<T>(call, false), distances_(*this, AllForms(this->forms)) {}

  int64_t Operations() const { return this->forms * (this->MatrixSize() / 2 + (3 + this->rank) * this->features); }

  class Worker {
   public:
    Worker(const Quadratic& forms, const Head<T>& head)
        : forms_(forms),
          reader_(forms.x_, forms.distances_.Steps()),
          scores_(forms, head),
          residuals_(forms.features + 2 * forms.rank) {}

    BJ_INLINE TileScores<T> Score(int64_t start, int64_t /*count*/) {
      L* x = Read(start);
      const L nan_if_bad = NanIfUnusable(x, forms_.features);
      forms_.ZeroUnused(x);
      forms_.distances_.Measure(x, residuals_.data(), scores_.squared.data(), reader_.Ahead(start));
      return scores_.Finish(nan_if_bad);
    }

    BJ_INLINE L* Read(int64_t start) { return reader_.Read(start); }
    typename Forms<T>::Scores& scores() { return scores_; }

    // It takes rows that are 0 where unused. If there are `places`, dense forms keep their whitened residuals there.
    TileScores<T> ScoreRows(const L* x, const L& nan_if_bad, int64_t start, L* const* places) {
      if constexpr (std::is_same_v<Distances, TriangularDistances<T>>) {
        if (places) {
          forms_.distances_.MeasureAndKeep(x, residuals_.data(), scores_.squared.data(), reader_.Ahead(start), places);
          return scores_.Finish(nan_if_bad);
        }
      }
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
        directions_(call.Read<T>("directions", {kAny, this->features})),
        width_(directions_ ? call.Required("directions").shape[0] : this->features),
        center_(call.Read<T>("center", {this->features})),
        weights_(call.Read<T>("weights", {this->forms, width_})),
        bias_(call.Read<T>("bias", {this->forms})) {
    const int64_t features = this->features, forms = this->forms;
    if (!(center_ || weights_ || bias_ || directions_)) SolveForHyperplanes();
    Require(center_ && weights_ && bias_ && width_ > 0 && width_ <= features, "the hyperplanes", "are incomplete");
    // The scores of a class far from the center are huge, and their differences get lost.
    const T rounding_error = -2 * *std::min_element(bias_, bias_ + forms) * kEpsilon<T>;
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

  int64_t Operations() const { return this->forms * width_ + (8 + (directions_ ? width_ : 0)) * this->features; }

  const T* center() const { return center_; }
  bool has_distant_classes() const { return precise_weights_.data(); }

  // Sums the hyperplanes' normals, each times its coefficient. `spare` has room for a value of each feature.
  void SumWeights(const L* coefficients, L* sum, L* spare) const {
    Multiply(Strided<T>{weights_, 1, width_}, width_, this->forms, coefficients, directions_ ? spare : sum);
    if (directions_) Multiply(Strided<T>{directions_, 1, this->features}, this->features, width_, spare, sum);
  }

  // Only distances and the precise scores look up a row's nearest mean.
  void Check(const Head<T>& head) {
    Forms<T>::Check(head);
    if (!(has_distant_classes() || this->NeedsDistances(head))) return;
    high_table_ = RowTable<T>(this->high, this->forms, this->features);
    low_table_ = RowTable<T>(this->low, this->forms, this->features);
  }

  class Worker {
   public:
    Worker(const TiedQuadratic& forms, const Head<T>& head)
        : forms_(forms),
          features_(forms.features),
          reader_(forms.x_, MultiplySteps(forms.directions_ ? forms.width_ : forms.forms, features_)),
          scores_(forms, head),
          is_precise_(forms.has_distant_classes()),
          vectors_(is_precise_ || scores_.needs_distances ? 5 * forms.Room() : 0),
          projected_(forms.directions_ ? forms.width_ : 0) {}

    BJ_INLINE TileScores<T> Score(int64_t start, int64_t /*count*/) { return ScoreRows(Read(start), start); }

    BJ_INLINE L* Read(int64_t start) { return reader_.Read(start); }
    typename Forms<T>::Scores& scores() { return scores_; }

    // It overwrites the rows.
    BJ_INLINE TileScores<T> ScoreRows(L* x, int64_t start) {
      L *linear = scores_.linear.data(), *residuals = vectors_.data();
      const L nan_if_bad = NanIfUnusable(x, features_);
      forms_.ZeroUnused(x);
      // Unless the rows are needed again they are centered in place, which keeps the tile in the cache.
      L* centered = is_precise_ || scores_.needs_distances ? residuals : x;
      for (int64_t j = 0; j < features_; j++) centered[j] = x[j] - forms_.center_[j];
      const int64_t width = forms_.width_;
      const Strided<T> weights{forms_.weights_, width, 1};
      if (forms_.directions_) {
        Multiply(Strided<T>{forms_.directions_, features_, 1}, width, features_, centered, projected_.data(), false,
                 reader_.Ahead(start));
        Multiply(weights, forms_.forms, width, projected_.data(), linear);
      } else {
        Multiply(weights, forms_.forms, width, centered, linear, false, reader_.Ahead(start));
      }
      for (int64_t k = 0; k < forms_.forms; k++) linear[k] = linear[k] + forms_.bias_[k];
      if (is_precise_) ScoreAboutNearestMean(x);
      if (scores_.needs_distances) MeasureDistances(x);
      return scores_.Finish(nan_if_bad);
    }

   private:
    L* Vector(int index) const { return vectors_.data() + index * forms_.Room(); }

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
      const L least = LongSumOfSquares(high, features_ + forms_.rank);
      L best = linear[0];
      for (int64_t k = 1; k < forms_.forms; k++) best = Max(linear[k], best);
      for (int64_t k = 0; k < forms_.forms; k++) scores_.squared[k] = MultiplyAdd(best - linear[k], T(2), least);
    }

    const TiedQuadratic& forms_;
    int64_t features_;
    TileReader<T> reader_;
    typename Forms<T>::Scores scores_;
    bool is_precise_;
    Scratch<L> vectors_, projected_;
  };

 private:
  // The room that `Whiten` needs for its result.
  int64_t Room() const { return InWholePieces<T>(this->features + 2 * this->rank); }

  void Whiten(const L* vector, L* whitened) const {
    const int64_t size = this->features, rank = this->rank;
    if (this->dense) return Multiply(Strided<T>{this->factors, size, 1}, size, size, vector, whitened, true);
    for (int64_t j = 0; j < size; j++) whitened[j] = vector[j] * this->factors[j];
    std::fill_n(whitened + size, rank, L(T(0)));
    if (rank) TakeOutBasis(this->basis, size + rank, rank, whitened);
  }

  // Multiplies by Σ⁻¹ in place, as two products with W. Forming the precision would square its condition number.
  void Solve(L* vector, L* spare) const {
    const int64_t size = this->features, rank = this->rank;
    Whiten(vector, spare);
    if (this->dense) return Multiply(Strided<T>{this->factors, 1, size}, size, size, spare, vector);
    if (rank) TakeOutBasis(this->basis, size + rank, rank, spare);
    for (int64_t j = 0; j < size; j++) vector[j] = spare[j] * this->factors[j];
  }

  void SolveForHyperplanes() {
    const int64_t features = this->features, forms = this->forms;
    solved_ = Scratch<T>(features + forms * features + forms);
    T *center = solved_.data(), *weights = center + features, *bias = weights + forms * features;
    std::fill_n(center, features, T(0));
    for (int64_t k = 0; k < forms; k++) {
      for (int64_t j = 0; j < features; j++) center[j] += this->high[k * features + j] / T(forms);
    }
    SolveMeans(center, weights, bias);
    center_ = center;
    weights_ = weights;
    bias_ = bias;
  }

  // Finds `weights = Σ⁻¹ (mean - origin)` and `bias = -weights · (mean - origin) / 2`, with a class in each lane.
  void SolveMeans(const T* origin, T* weights, T* bias) const {
    const int64_t size = this->features;
    TileReader<T> highs({this->high, kTypeOf<T>, this->forms, size}), lows({this->low, kTypeOf<T>, this->forms, size});
    const Scratch<L> solved(size), spare(Room());
    const Staging<T> staging(size);
    for (int64_t start = 0; start < this->forms; start += L::kRows) {
      L *offsets = highs.Read(start), *remainders = lows.Read(start), product = T(0);
      for (int64_t j = 0; j < size; j++) solved[j] = offsets[j] = (offsets[j] - origin[j]) + remainders[j];
      Solve(solved.data(), spare.data());
      for (int64_t j = 0; j < size; j++) product = MultiplyAdd(solved[j], offsets[j], product);
      const int64_t count = std::min<int64_t>(L::kRows, this->forms - start);
      WriteRows(solved.data(), size, count, staging, weights + start * size);
      WriteColumn(product * T(-0.5), count, bias + start);
    }
  }

  // They are null unless the rows are first projected on `width_` directions.
  const T* directions_;
  int64_t width_;
  const T *center_, *weights_, *bias_;
  // It holds the hyperplanes, unless they were given.
  Scratch<T> solved_;
  RowTable<T> high_table_, low_table_;
  // They are null unless the linear scores would lose too many digits.
  RowTable<T> precise_weights_;
};

}  // namespace bayes_jax
