// `true_rows`: the mean and variance of each true feature. `reference/true_rows.py` has the formulas.
#pragma once

#include <type_traits>

#include "gaps.h"
#include "observed_pair.h"

namespace bayes_jax {

template <class T, class Whitening>
class TrueRowsJob final : public Job {
  using L = Lanes<T>;
  using V = Pair<T>;
  static constexpr T kSmallShare = T(1) / 64;
  static constexpr int64_t kTaskRows = int64_t{4} * L::kRows;
  static constexpr bool kFillsGaps = std::is_same_v<Whitening, GapWhitening<T>>;

 public:
  explicit TrueRowsJob(const Call& call)
      : forms_(call),
        shared_(forms_),
        shared_priors_(call.Required("log_priors").shape.size() == 1 ? call.Read<T>("log_priors", {forms_.classes()})
                                                                     : nullptr),
        means_(call.Write<T>("true_mean", {forms_.rows(), forms_.features})),
        variances_(call.Write<T>("true_variance", {forms_.rows(), forms_.features})) {
    Require(means_ && variances_ && !forms_.df, "true_rows", "takes Gaussians, and has two outputs");
    if (!shared_priors_) priors_ = Matrix::Of(call.Required("log_priors").WithShape({forms_.rows(), forms_.classes()}));
  }

  int64_t NumTasks() const override { return (forms_.rows() + kTaskRows - 1) / kTaskRows; }

  void Work(std::atomic<int64_t>& next_task) override {
    Worker worker(*this);
    for (int64_t task = next_task++; task < NumTasks(); task = next_task++) {
      const int64_t end = std::min(forms_.rows(), (task + 1) * kTaskRows);
      for (int64_t start = task * kTaskRows; start < end; start += L::kRows) {
        worker.Write(start, std::min<int64_t>(L::kRows, end - start));
      }
    }
  }

 private:
  class Worker {
   public:
    explicit Worker(const TrueRowsJob& job)
        : job_(job),
          forms_(job.forms_),
          size_(forms_.features),
          x_(forms_.x()),
          pair_(forms_, job.shared_),
          columns_(pair_.RoomForCovariance()),
          noise_(pair_.length()),
          form_variance_(size_),
          of_gaps_(size_ + 1),
          mean_(size_),
          variance_(size_),
          results_(2 * size_),
          staging_(size_) {
      if (forms_.errors) errors_.emplace(*forms_.errors);
      if (forms_.sources) sources_.emplace(*forms_.sources);
      if (job.priors_) priors_.emplace(*job.priors_);
    }

    void Write(int64_t start, int64_t count) {
      const ObservedTile<T> tile{x_.Read(start), errors_ ? errors_->Read(start) : nullptr,
                                 sources_ ? sources_->Read(start) : nullptr};
      const L* priors = priors_ ? priors_->Read(start) : nullptr;
      for (int vector = 0; vector < kTileVectors; vector += V::kVectors) {
        const V nan_if_bad = pair_.Read(tile, vector);
        const V nan_if_unscored = Average(priors) + nan_if_bad;
        for (int64_t j = 0; j < size_; j++) {
          pair_.Put(results_[j], mean_[j] + nan_if_unscored);
          pair_.Put(results_[size_ + j], variance_[j] + nan_if_unscored);
        }
      }
      WriteRows(results_.data(), size_, count, staging_, job_.means_ + start * size_);
      WriteRows(results_.data() + size_, size_, count, staging_, job_.variances_ + start * size_);
    }

   private:
    // Merges the forms one by one. It returns NaN for a row that none can have given, and 0 for the others.
    V Average(const L* priors) {
      pair_.Observe();
      std::fill_n(mean_.data(), size_, V(T(0)));
      std::fill_n(variance_.data(), size_, V(T(0)));
      V top = -kInfinity<T>, total = T(0), check = T(0), log_det = T(0);
      for (int64_t k = 0; k < forms_.forms; k++) {
        if (k < forms_.Stack()) log_det = Prepare(k);
        const int64_t owner = k / forms_.components;
        const V* whitened = pair_.WhitenFrom(pair_.x(), k);
        const V log_prior = priors ? pair_.Get(priors[owner]) : job_.shared_priors_[owner];
        const V log_weight = log_prior + (forms_.log_proportions ? forms_.log_proportions[k] : T(0));
        const V score = MultiplyAdd(SumOfSquares(whitened, pair_.length()), T(-0.5), log_det + log_weight);
        check = NanUnless(IsNumber(score), check);
        const V highest = Max(score, top), before = total * ExpOfNegative(top - highest);
        const V weight = ExpOfNegative(score - highest);
        top = highest;
        total = before + weight;
        const auto counts = weight > T(0);
        const V* filled = Filled();
        const V share = weight / total, rest = before / total;
        for (int64_t j = 0; j < size_; j++) {
          const int64_t at = k * size_ + j;
          V residual = NeedsColumns() ? pair_.Explained(columns_.data(), j, whitened) : V(T(0));
          if constexpr (kFillsGaps) {
            if (filled) residual = Where(pair_.whitening().fills(), filled[j], residual);
          }
          const V mean = forms_.high[at] + (forms_.low[at] - residual);
          const V gap = mean - mean_[j], spread = MultiplyAdd(rest * gap, gap, form_variance_[j]);
          mean_[j] = Where(counts, Where(share > rest, mean - rest * gap, mean_[j] + share * gap), mean_[j]);
          variance_[j] = Where(counts, MultiplyAdd(share, spread, rest * variance_[j]), variance_[j]);
        }
      }
      return NanUnless(IsFinite(top), check);
    }

    // A row whose gaps are filled in has its moments at hand, unless there are errors too.
    bool FillsGaps() const { return kFillsGaps && !forms_.sources; }

    const V* Filled() {
      if constexpr (kFillsGaps) return FillsGaps() ? pair_.whitening().Solved() : nullptr;
      return nullptr;
    }

    bool NeedsColumns() {
      if constexpr (kFillsGaps) return !(FillsGaps() && pair_.whitening().all_fill());
      return true;
    }

    // Also finds each feature's variance under the form.
    V Prepare(int64_t form) {
      const V log_det = pair_.Prepare(form);
      if (NeedsColumns()) FindVariances(form);
      if constexpr (kFillsGaps) {
        if (!FillsGaps()) return log_det;
        pair_.whitening().VariancesOfGaps(of_gaps_.data());
        for (int64_t j = 0; j < size_; j++)
          form_variance_[j] = Where(pair_.whitening().fills(), of_gaps_[j], form_variance_[j]);
      }
      return log_det;
    }

    void FindVariances(int64_t form) {
      pair_.WhitenCovariance(form, columns_.data());
      for (int64_t j = 0; j < size_; j++) {
        const T prior = forms_.Covariance(form)[forms_.dense ? j * (size_ + 1) : j];
        const V variance = prior - pair_.Explained(columns_.data(), j, pair_.Column(columns_.data(), j));
        V small = T(0);
        if (forms_.errors || forms_.sources) {
          if (pair_.is_joint() || j == 0) pair_.WhitenNoise(j, noise_.data());
          small = pair_.Explained(columns_.data(), j, noise_.data());
        }
        form_variance_[j] =
            Max(T(0), Where((pair_.visible()[j] > T(0)) & (variance < kSmallShare * prior), small, variance));
      }
    }

    const TrueRowsJob& job_;
    const ObservedForms<T>& forms_;
    const int64_t size_;
    TileReader<T> x_;
    std::optional<TileReader<T>> errors_, sources_, priors_;
    ObservedPair<T, Whitening> pair_;
    Scratch<V> columns_, noise_, form_variance_, of_gaps_, mean_, variance_;
    Scratch<L> results_;
    Staging<T> staging_;
  };

  ObservedForms<T> forms_;
  typename Whitening::Shared shared_;
  const T* shared_priors_;
  std::optional<Matrix> priors_;
  T *means_, *variances_;
};

}  // namespace bayes_jax
