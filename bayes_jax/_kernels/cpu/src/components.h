// `component_moments`: the E-step of a mixture's EM, and the sums that its M-step needs.
//
// A row meets only its own class's components. Each segment sums in lanes, about the components' current means.
// The segments are then added in double and in order, so the result does not depend on the threads.
#pragma once

#include "forms.h"
#include "sorted_rows.h"

namespace bayes_jax {

// For each class, the forms whose proportion is not 0.
using Members = std::vector<std::vector<int64_t>>;

// A component's sums are its weight, its deviations, and their products: a lower triangle, or a diagonal.
template <class T>
int64_t SumsPerComponent(const Forms<T>& forms) {
  return 1 + forms.features + (forms.dense ? forms.features * (forms.features + 1) / 2 : forms.features);
}

template <class L>
double SumOfLanes(const L& values) {
  double total = 0;
  for (int lane = 0; lane < L::kRows; lane++) total += values[lane];
  return total;
}

// Turns each component's log-density into the square root of its share of the row's weight.
// It returns the weighted log-density of the whole mixture.
template <class L>
BJ_INLINE L ToRootsOfShares(L* scores, int64_t count, const L& weights) {
  using T = typename L::Scalar;
  L top = -kInfinity<T>, total = T(0), check = T(0);
  for (int64_t m = 0; m < count; m++) {
    top = Max(scores[m], top);
    check = NanUnless(IsNumber(scores[m]), check);
  }
  for (int64_t m = 0; m < count; m++) {
    const L root = scores[m] = ExpOfNegative((scores[m] - top) * T(0.5));
    total = MultiplyAdd(root, root, total);
  }
  const L scale = SquareRoot(weights / total) + check;
  for (int64_t m = 0; m < count; m++) scores[m] = scores[m] * scale;
  return weights * (top + Log(Max(total, T(1))) + check);
}

// `Components` holds the forms. Each thread makes a `Components::Worker`, which sums a segment.
template <class T, class Components>
class ComponentsJob final : public Job {
  static constexpr int64_t kMinSegmentRows = 2048, kMaxSegments = 32, kMaxHeldSums = 1 << 23;

 public:
  explicit ComponentsJob(const Call& call) : forms_(call), members_(forms_.classes()) {
    const int64_t features = forms_.features, count = forms_.forms;
    Require(forms_.log_proportions && !forms_.df, "component_moments", "takes mixtures of Gaussians");
    counts_ = call.Write<T>("counts", {count});
    shifts_ = call.Write<T>("shifts", {count, features});
    scatter_ = forms_.dense ? call.Write<T>("scatter", {forms_.Stack(), features, features})
                            : call.Write<T>("scatter", {forms_.Stack(), features});
    log_likelihoods_ = call.Write<T>("log_likelihoods", {forms_.classes()});
    Require(counts_ && shifts_ && scatter_ && log_likelihoods_, "component_moments", "has four outputs");
    for (int64_t k = 0; k < count; k++) {
      if (forms_.log_proportions[k] != -kInfinity<T>) members_[k / forms_.components].push_back(k);
    }
    const int64_t segments = std::clamp<int64_t>(kMaxHeldSums / (forms_.components * Size()), 2, kMaxSegments);
    const int64_t tiles = std::max(kMinSegmentRows, forms_.rows() / segments) / Lanes<T>::kRows + 1;
    rows_ = SortedRows(call, forms_.rows(), forms_.classes(), tiles * Lanes<T>::kRows);
    for (const auto& segment : rows_.segments) sums_.emplace_back(members_[segment.owner].size() * Size() + 1);
    pooled_.resize(forms_.tied ? forms_.MatrixSize() : 0);
    forms_.Prepare(members_);
  }

  int64_t NumTasks() const override { return int64_t(sums_.size()); }

  void Work(std::atomic<int64_t>& next_task) override {
    int64_t task = next_task++;
    if (task >= NumTasks()) return;
    typename Components::Worker worker(forms_, rows_);
    for (; task < NumTasks(); task = next_task++) {
      const SortedRows::Segment& segment = rows_.segments[task];
      sums_[task].back() = worker.Sum(segment, members_[segment.owner], sums_[task].data());
    }
  }

  void Finish() override {
    std::fill_n(counts_, forms_.forms, T(0));
    std::fill_n(shifts_, forms_.forms * forms_.features, T(0));
    std::fill_n(scatter_, forms_.Stack() * forms_.MatrixSize(), T(0));
    std::fill_n(log_likelihoods_, forms_.classes(), T(0));
    for (size_t next = 0; next < sums_.size();) {
      const int64_t owner = rows_.segments[next].owner;
      std::vector<double>& total = sums_[next++];
      for (; next < sums_.size() && rows_.segments[next].owner == owner; next++) {
        for (size_t i = 0; i < total.size(); i++) total[i] += sums_[next][i];
      }
      log_likelihoods_[owner] = T(total.back());
      for (size_t m = 0; m < members_[owner].size(); m++) Center(members_[owner][m], total.data() + m * Size());
    }
    for (size_t i = 0; i < pooled_.size(); i++) scatter_[i] = T(pooled_[i]);
  }

 private:
  int64_t Size() const { return SumsPerComponent(forms_); }

  // Moves a component's products from its current mean to its new one.
  void Center(int64_t form, const double* sums) {
    const int64_t size = forms_.features;
    const double weight = sums[0], *deviations = sums + 1, *products = deviations + size;
    if (weight == 0) return;
    counts_[form] = T(weight);
    const auto put = [&](int64_t at, double value) {
      if (forms_.tied) {
        pooled_[at] += value;
      } else {
        scatter_[form * forms_.MatrixSize() + at] = T(value);
      }
    };
    for (int64_t i = 0; i < size; i++) {
      const double shift = deviations[i] / weight;
      shifts_[form * size + i] = T(shift);
      for (int64_t j = forms_.dense ? 0 : i; j <= i; j++) {
        const int64_t at = forms_.dense ? i * size + j : i;
        const double value = *products++ + weight * forms_.LeftOut(form, at) - shift * deviations[j];
        put(at, value);
        if (j < i) put(j * size + i, value);
      }
    }
  }

  Components forms_;
  Members members_;
  SortedRows rows_;
  // Each segment has the sums of each of its class's members, and then its log-likelihood.
  std::vector<std::vector<double>> sums_;
  std::vector<double> pooled_;
  T *counts_, *shifts_, *scatter_, *log_likelihoods_;
};

}  // namespace bayes_jax
