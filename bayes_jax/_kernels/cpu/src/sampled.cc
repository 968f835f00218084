// `quadratic_sampled`: fits proposals for a few rows at a time, and then sums the weights of each row's draws.
#include <numeric>

#include "importance.h"

namespace bayes_jax {
namespace sampling {
namespace {

// The `Sums` of `sampling/importance.py`. Only the first two are always wanted.
template <class T>
struct Outputs {
  Outputs(const Call& call, int64_t rows, int64_t classes)
      : scale(call.Write<T>("scale", {rows, classes})),
        total(call.Write<T>("total", {rows, classes})),
        squares(call.Write<T>("squares", {rows, classes})),
        products(call.Write<T>("products", {rows, classes, classes})),
        batches(call.Write<T>("batches", {rows, classes, kAny})),
        num_batches(batches ? call.Output("batches")->shape[2] : 0) {
    Require(call.Output("scale") && call.Output("total"), "scale or total", "is missing");
  }

  T *scale, *total, *squares, *products, *batches;
  int64_t num_batches;
};

// Running sums of one row's weights under some classes, in units of `exp(scale)` for each.
template <class T>
class Sums {
  using S = Stripe<T>;

 public:
  Sums(const Outputs<T>& outputs, int64_t classes)
      : outputs_(outputs),
        by_class_(classes),
        rescales_(classes),
        pair_weights_(outputs.products ? classes : 1),
        products_(outputs.products ? Packed(classes, 0) : 0),
        batches_(classes * outputs.num_batches) {}

  void Clear() {
    std::fill(by_class_.begin(), by_class_.end(), OfClass());
    std::fill(products_.begin(), products_.end(), 0);
    std::fill(batches_.begin(), batches_.end(), 0);
  }

  // Takes the classes of a round in order. `draws` has the weights of the first and of the second draw of each pair.
  void Add(int64_t c, int64_t first_pair, int64_t pairs, Weights<T> (&draws)[2]) {
    const int64_t stripes = (pairs + S::kRows - 1) / S::kRows;
    OfClass& sums = by_class_[c];
    S top = sums.scale, nan_if_bad = T(0);
    for (Weights<T>& weights : draws) {
      std::fill(weights.log_bounds.values() + pairs, weights.log_bounds.values() + stripes * S::kRows, -kInfinity<T>);
      for (int64_t s = 0; s < stripes; s++) {
        const S log_bound = weights.log_bounds.stripes()[s];
        top = Max(log_bound, top);
        nan_if_bad = NanUnless(IsNumber(log_bound), nan_if_bad);
      }
    }
    const T scale = Largest(top), unit = scale == -kInfinity<T> ? 0 : scale;
    const double rescale = first_pair == 0 || scale == sums.scale ? 1 : std::exp(double(sums.scale) - unit);
    Round<T>& both = pair_weights_[outputs_.products ? c : 0];
    S total = nan_if_bad, squares = nan_if_bad;
    for (int64_t s = 0; s < stripes; s++) {
      const S first = ExpOfNegative(draws[0].log_bounds.stripes()[s] - unit) / draws[0].divisors.stripes()[s];
      const S second = ExpOfNegative(draws[1].log_bounds.stripes()[s] - unit) / draws[1].divisors.stripes()[s];
      both.stripes()[s] = first + second;
      total = total + both.stripes()[s];
      squares = MultiplyAdd(first, first, MultiplyAdd(second, second, squares));
    }
    sums = {scale, sums.total * rescale + Sum(total), sums.squares * rescale * rescale + Sum(squares)};
    rescales_[c] = rescale;
    for (int64_t other = 0; outputs_.products && other <= c; other++) {
      double& product = products_[Packed(c, other)];
      product =
          product * rescale * rescales_[other] + Sum(Dot(both.stripes(), pair_weights_[other].stripes(), stripes));
    }
    if (outputs_.num_batches) Deal(both.values(), pairs, T(rescale), &batches_[c * outputs_.num_batches]);
  }

  // `first` is the place of the first class among those of all rows.
  void Write(int64_t first, int64_t classes) const {
    for (int64_t c = 0; c < classes; c++) {
      outputs_.scale[first + c] = by_class_[c].scale;
      outputs_.total[first + c] = T(by_class_[c].total);
      if (outputs_.squares) outputs_.squares[first + c] = T(by_class_[c].squares);
      for (int64_t other = 0; outputs_.products && other < classes; other++) {
        outputs_.products[(first + c) * classes + other] = T(products_[Packed(std::max(c, other), std::min(c, other))]);
      }
    }
    const int64_t count = outputs_.num_batches;
    if (count) std::copy_n(batches_.data(), classes * count, outputs_.batches + first * count);
  }

 private:
  // Doubles keep the digits of a sum over millions of draws.
  struct OfClass {
    T scale = -kInfinity<T>;
    double total = 0, squares = 0;
  };

  template <int kDistance>
  struct Swap {
    static constexpr int At(int lane) { return lane ^ kDistance; }
  };

  // Joins the two halves of what is left, until that is one value.
  template <int kHalf = S::kRows / 2, class Join>
  BJ_INLINE static T Reduce(S values, Join join) {
    if constexpr (kHalf >= kWidth<T>) {
      constexpr int kVectors = kHalf / kWidth<T>;
      BJ_UNROLL for (int i = 0; i < kVectors; i++) values.v[i] = join(values.v[i], values.v[kVectors + i]);
    } else {
      values.v[0] = join(values.v[0], Shuffle<T, Swap<kHalf>>(values.v[0], values.v[0]));
    }
    if constexpr (kHalf > 1) return Reduce<kHalf / 2>(values, join);
    return values.v[0][0];
  }

  BJ_INLINE static T Sum(const S& values) {
    return Reduce(values, [](Vector<T> a, Vector<T> b) BJ_LAMBDA { return a + b; });
  }

  BJ_INLINE static T Largest(const S& values) {
    return Reduce(values, [](Vector<T> a, Vector<T> b) BJ_LAMBDA { return a > b ? a : b; });
  }

  // Deals a round's weights out to the batches in turn. Every round starts with the first batch.
  void Deal(const T* __restrict weights, int64_t pairs, T rescale, T* __restrict batches) const {
    const int64_t count = outputs_.num_batches;
    for (int64_t b = 0; b < count; b++) batches[b] *= rescale;
    for (int64_t first = 0; first < pairs; first += count) {
      for (int64_t b = 0, end = std::min(count, pairs - first); b < end; b++) batches[b] += weights[first + b];
    }
  }

  const Outputs<T>& outputs_;
  std::vector<OfClass> by_class_;
  std::vector<double> rescales_;
  Scratch<Round<T>> pair_weights_;
  std::vector<double> products_;
  std::vector<T> batches_;
};

// A task takes a few rows with all their classes, or one row with a group of them. Every group gets the same draws.
template <class T>
class SampledJob final : public Job {
 public:
  explicit SampledJob(const Call& call) : given_(call), outputs_(call, given_.rows, given_.classes) {
    const int64_t batches = outputs_.num_batches;
    Require(!batches || kRoundPairs % batches == 0 || given_.pairs <= kRoundPairs, "batches", "has the wrong shape");
    constexpr int64_t kLanes = PosteriorFitter<T>::kLanes;
    const int64_t classes = given_.classes, fit_bytes = FitLayout(given_.features, given_.entries).size * sizeof(T);
    const int64_t most_fits = std::max(kFitBytes / fit_bytes / kLanes, int64_t{1}) * kLanes;
    group_ = outputs_.products ? classes : std::min(classes, most_fits);
    groups_ = (classes + group_ - 1) / group_;
    // Enough rows leave no lane of the fits idle. A small batch is rather shared out, if its rows repay that.
    const int64_t filling = kLanes / std::gcd(classes, kLanes);
    const int64_t operations = given_.pairs * (40 * given_.features + classes * (given_.entries + 40));
    const int64_t shared_out = std::max(given_.rows / kLeastTasks, kTaskOperations / operations);
    task_rows_ = std::max(std::min({filling, shared_out, most_fits / classes}), int64_t{1});
  }

  int64_t NumTasks() const override { return (given_.rows + task_rows_ - 1) / task_rows_ * groups_; }

  void Work(std::atomic<int64_t>& next_task) override {
    const int64_t tasks = NumTasks();
    int64_t task = next_task++;
    if (task >= tasks) return;
    PosteriorFitter<T> fitter(given_);
    Weigher<T> weigher(given_);
    Sums<T> sums(outputs_, group_);
    const Scratch<T> fits(task_rows_ * group_ * fitter.Stride());
    for (; task < tasks; task = next_task++) {
      const int64_t first_row = task / groups_ * task_rows_, rows = std::min(task_rows_, given_.rows - first_row);
      const int64_t first_class = task % groups_ * group_, classes = std::min(group_, given_.classes - first_class);
      fitter.Fit(first_row, first_class, classes, rows * classes, fits.data());
      for (int64_t row = 0; row < rows; row++) {
        weigher.Start(first_row + row);
        sums.Clear();
        for (int64_t first_pair = 0; first_pair < given_.pairs; first_pair += kRoundPairs) {
          const int64_t pairs = std::min<int64_t>(kRoundPairs, given_.pairs - first_pair);
          weigher.Draw(first_pair, pairs);
          for (int64_t c = 0; c < classes; c++) {
            const T* fit = &fits[(row * classes + c) * fitter.Stride()];
            Weights<T> draws[2];
            weigher.WeighNoiseDraws(fit, first_class + c, draws[0]);
            weigher.WeighFittedDraws(fit, first_class + c, draws[1]);
            sums.Add(c, first_pair, pairs, draws);
          }
        }
        sums.Write((first_row + row) * given_.classes + first_class, classes);
      }
    }
  }

 private:
  // A thread holds about this many bytes of fits.
  static constexpr int64_t kFitBytes = 1 << 20;
  static constexpr int64_t kLeastTasks = 16, kTaskOperations = 1 << 19;

  NoisyRows<T> given_;
  Outputs<T> outputs_;
  int64_t group_, groups_, task_rows_;
};

}  // namespace
}  // namespace sampling

std::unique_ptr<Job> MakeSampledJob(const Call& call) {
  if (call.Has("float64")) return std::make_unique<sampling::SampledJob<double>>(call);
  return std::make_unique<sampling::SampledJob<float>>(call);
}

}  // namespace bayes_jax
