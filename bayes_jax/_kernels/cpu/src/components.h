// `component_moments`: the E-step of EM. It shares each row out among its class's components, and takes their sums.
#pragma once

#include "distances.h"
#include "observed_sums.h"
#include "sorted_rows.h"

namespace bayes_jax {

// Turns each component's log-density into its share of the row's weight. It returns the mixture's, times that weight.
template <class L>
BJ_INLINE L ToShares(L* scores, int64_t count, const L& weights) {
  using T = typename L::Scalar;
  L top = -kInfinity<T>, total = T(0), check = T(0);
  for (int64_t m = 0; m < count; m++) {
    top = Max(scores[m], top);
    check = NanUnless(IsNumber(scores[m]), check);
  }
  for (int64_t m = 0; m < count; m++) {
    scores[m] = ExpOfNegative(scores[m] - top);
    total = total + scores[m];
  }
  const L scale = weights / total + check;
  for (int64_t m = 0; m < count; m++) scores[m] = scores[m] * scale;
  return weights * (top + Log(Max(total, T(1))) + check);
}

// The places of a class's components whose proportion is not 0.
template <class T>
std::vector<int64_t> MembersOf(const Forms<T>& forms, int64_t owner) {
  std::vector<int64_t> members;
  for (int64_t m = 0; m < forms.components; m++) {
    if (forms.log_proportions[owner * forms.components + m] != -kInfinity<T>) members.push_back(m);
  }
  return members;
}

template <class T, class Distances>
struct WholeComponents : Forms<T> {
  using L = Lanes<T>;
  using Parts = FormParts;

  explicit WholeComponents(const Call& call) : Forms<T>(call, false) {
    for (int64_t owner = 0; this->log_proportions && owner < this->classes(); owner++) {
      std::vector<int64_t> chosen = MembersOf(*this, owner);
      for (int64_t& form : chosen) form += owner * this->components;
      distances.emplace_back(*this, chosen);
    }
  }

  class Worker {
   public:
    Worker(const WholeComponents& forms, const Parts& parts, const SortedRows& rows)
        : forms_(forms),
          parts_(parts),
          rows_(rows),
          reader_(forms.x(), rows),
          sums_(forms.features, forms.dense, false),
          residuals_(forms.features),
          squared_(forms.components),
          shares_(kGroupTiles, forms.components) {}

    // Adds to the totals, and returns the log-likelihood.
    double Sum(const SortedRows::Segment& segment, double* totals) {
      const std::vector<int64_t> members = MembersOf(forms_, segment.owner);
      double log_likelihood = 0;
      for (int64_t start = segment.start; start < segment.end;) {
        int64_t tiles = 0;
        L of_group = T(0);
        for (; tiles < kGroupTiles && start < segment.end; tiles++, start += L::kRows) {
          of_group = of_group + Share(segment, start, members, tiles);
        }
        log_likelihood += SumOfLanes(of_group);
        AddColumns(shares_, tiles, forms_.components, parts_.counts.In(totals));
        for (const int64_t m : members) {
          const int64_t at = (segment.owner * forms_.components + m) * forms_.features;
          sums_.Add({forms_.high + at, forms_.low + at, nullptr}, {shares_, m}, tiles, parts_.Moments(totals, m));
        }
      }
      return log_likelihood;
    }

   private:
    // Reads a tile into its place in the group, and shares its rows out among the members.
    L Share(const SortedRows::Segment& segment, int64_t start, const std::vector<int64_t>& members, int64_t tile) {
      L *x = sums_.x[tile], *scores = shares_[tile];
      reader_.Read(start, segment.end, x);
      const L nan_if_bad = NanIfUnusable(x, forms_.features);
      forms_.ZeroUnused(x);
      forms_.distances[segment.owner].Measure(x, residuals_.data(), squared_.data(), Prefetcher(x, 0));
      const T normalizer = T(forms_.num_used) * T(kLogSqrt2Pi);
      if (int64_t(members.size()) < forms_.components) std::fill_n(scores, forms_.components, L(-kInfinity<T>));
      for (size_t i = 0; i < members.size(); i++) {
        const int64_t form = segment.owner * forms_.components + members[i];
        const T peak = forms_.log_proportions[form] + forms_.WholeLogDet(form) - normalizer;
        scores[members[i]] = MultiplyAdd(squared_[i], T(-0.5), peak) + nan_if_bad;
      }
      return ToShares(scores, forms_.components, rows_.TileWeights<T>(start, segment.end));
    }

    const WholeComponents& forms_;
    const Parts& parts_;
    const SortedRows& rows_;
    SortedReader<T> reader_;
    WholeSums<T> sums_;
    Scratch<L> residuals_, squared_;
    Tiles<L> shares_;
  };

  // Each class has its own, for its members.
  std::vector<Distances> distances;
};

template <class T, class Whitening>
struct ObservedComponents : ObservedForms<T> {
  using L = Lanes<T>;
  using V = Pair<T>;
  using Parts = ObservedParts<T>;

  explicit ObservedComponents(const Call& call) : ObservedForms<T>(call), shared(*this) {}

  class Worker {
   public:
    Worker(const ObservedComponents& forms, const Parts& parts, const SortedRows& rows)
        : forms_(forms),
          parts_(parts),
          rows_(rows),
          pair_(forms, forms.shared),
          sums_(forms, parts, pair_),
          x_(forms.x(), rows),
          shares_(1, forms.components) {
      if (forms.errors) errors_.emplace(*forms.errors, rows);
      if (forms.sources) sources_.emplace(*forms.sources, rows);
    }

    // Adds to the totals, and returns the log-likelihood.
    double Sum(const SortedRows::Segment& segment, double* totals) {
      const std::vector<int64_t> members = MembersOf(forms_, segment.owner);
      const int64_t first_form = segment.owner * forms_.components;
      double log_likelihood = 0;
      for (int64_t start = segment.start, end = segment.end; start < end; start += L::kRows) {
        const ObservedTile<T> tile{x_.Read(start, end), errors_ ? errors_->Read(start, end) : nullptr,
                                   sources_ ? sources_->Read(start, end) : nullptr};
        const L tile_weights = rows_.TileWeights<T>(start, end);
        for (int vector = 0; vector < kTileVectors && start + int64_t{vector} * kWidth<T> < end;
             vector += V::kVectors) {
          Score(first_form, members, pair_.Read(tile, vector));
          const V weights = pair_.Get(tile_weights), *shares = shares_[0];
          log_likelihood += SumOfLanes(ToShares(shares_[0], forms_.components, weights));
          AddColumns(shares_, 1, forms_.components, parts_.counts.In(totals));
          // The last members are still factored.
          for (auto m = members.rbegin(); m != members.rend(); ++m) {
            if (!forms_.tied || m == members.rbegin()) {
              sums_.AddUncertainty(first_form + *m, *m, forms_.tied ? weights : shares[*m], totals);
            }
            sums_.AddDeviations(first_form + *m, *m, shares[*m], totals);
          }
        }
      }
      return log_likelihood;
    }

   private:
    class Tile {
     public:
      Tile(const Matrix& matrix, const SortedRows& rows)
          : reader_(matrix, rows), columns_(InWholePieces<T>(matrix.columns)) {}
      const L* Read(int64_t start, int64_t end) const { return reader_.Read(start, end, columns_.data()); }

     private:
      SortedReader<T> reader_;
      Scratch<L> columns_;
    };

    void Score(int64_t first_form, const std::vector<int64_t>& members, const V& nan_if_bad) {
      pair_.Observe();
      std::fill_n(shares_[0], forms_.components, V(-kInfinity<T>));
      for (const int64_t m : members) {
        const int64_t form = first_form + m;
        const V log_peak = pair_.Prepare(form) - pair_.count() * T(kLogSqrt2Pi) + nan_if_bad;
        const V squared = SumOfSquares(pair_.WhitenFrom(pair_.x(), form), pair_.length());
        shares_[0][m] = MultiplyAdd(squared, T(-0.5), log_peak + forms_.log_proportions[form]);
      }
    }

    const ObservedComponents& forms_;
    const Parts& parts_;
    const SortedRows& rows_;
    ObservedPair<T, Whitening> pair_;
    ObservedSums<T, Whitening> sums_;
    Tile x_;
    std::optional<Tile> errors_, sources_;
    Tiles<V> shares_;
  };

  typename Whitening::Shared shared;
};

// The rows are sorted by class, so that each meets only its own class's components.
template <class T, class Components>
class ComponentsJob final : public Job {
  static constexpr int64_t kMinSegmentRows = 2048;

 public:
  explicit ComponentsJob(const Call& call)
      : forms_(call),
        sums_(forms_.classes()),
        parts_(call, forms_, forms_.components, sums_),
        log_likelihoods_(sums_.Declare(call, "log_likelihoods", 1, 1, 1)) {
    Require(forms_.log_proportions && !forms_.df, "component_moments", "takes mixtures of Gaussians");
    Require(bool(log_likelihoods_), "log_likelihoods", "is missing");
    const int64_t tiles = std::max(kMinSegmentRows, forms_.rows() / sums_.MostTasks()) / Lanes<T>::kRows + 1;
    rows_ = SortedRows(call, forms_.rows(), forms_.classes(), tiles * Lanes<T>::kRows);
    for (const auto& segment : rows_.segments) sums_.AddTask(segment.owner);
  }

  int64_t NumTasks() const override { return sums_.NumTasks(); }

  void Work(std::atomic<int64_t>& next_task) override {
    int64_t task = next_task++;
    if (task >= NumTasks()) return;
    typename Components::Worker worker(forms_, parts_, rows_);
    for (; task < NumTasks(); task = next_task++) {
      double* totals = sums_.Start(task);
      *log_likelihoods_.In(totals) = worker.Sum(rows_.segments[task], totals);
    }
  }

  void Finish() override { sums_.Finish(); }

 private:
  Components forms_;
  TaskSums<T> sums_;
  typename Components::Parts parts_;
  SumPart log_likelihoods_;
  SortedRows rows_;
};

}  // namespace bayes_jax
