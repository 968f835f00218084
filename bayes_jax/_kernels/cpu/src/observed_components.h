// `component_moments` of rows with gaps or errors. `reference/component_moments.py` has the formulas.
#pragma once

#include "components.h"
#include "observed_pair.h"

namespace bayes_jax {

template <class T, class Whitening>
class ObservedComponents : public ObservedForms<T> {
  using L = Lanes<T>;
  using V = Pair<T>;

 public:
  explicit ObservedComponents(const Call& call) : ObservedForms<T>(call), shared_(*this) {}

  void Prepare(const Members& /*members*/) {}

  // A true row's covariance is its component's, less what the observation explains. The workers sum only that part.
  double LeftOut(int64_t form, int64_t entry) const { return this->Covariance(form)[entry]; }

  class Worker {
   public:
    Worker(const ObservedComponents& forms, const SortedRows& rows)
        : forms_(forms),
          rows_(rows),
          size_(forms.features),
          each_(SumsPerComponent(forms)),
          pair_(forms, forms.shared_),
          x_(forms.x(), rows),
          columns_(pair_.RoomForCovariance()),
          scores_(forms.components),
          terms_(forms.components * each_),
          sums_(forms.components * each_) {
      if (forms.errors) errors_.emplace(*forms.errors, rows);
      if (forms.sources) sources_.emplace(*forms.sources, rows);
    }

    // Writes the members' sums, and returns the log-likelihood.
    double Sum(const SortedRows::Segment& segment, const std::vector<int64_t>& members, double* sums) {
      const auto count = int64_t(members.size());
      std::fill_n(sums_.data(), count * each_, Lanes<T, 1>(T(0)));
      V log_likelihood = T(0);
      for (int64_t start = segment.start, end = segment.end; start < end; start += L::kRows) {
        const ObservedTile<T> tile{x_.Read(start, end), errors_ ? errors_->Read(start, end) : nullptr,
                                   sources_ ? sources_->Read(start, end) : nullptr};
        const L weights = rows_.TileWeights<T>(start, end);
        for (int vector = 0; vector < kTileVectors && start + int64_t{vector} * kWidth<T> < end;
             vector += V::kVectors) {
          const V nan_if_bad = pair_.Read(tile, vector);
          Condition(members, nan_if_bad);
          log_likelihood = log_likelihood + ToRootsOfShares(scores_.data(), count, pair_.Get(weights));
          for (int64_t m = 0; m < count; m++) Add(m);
        }
      }
      for (int64_t i = 0; i < count * each_; i++) sums[i] = SumOfLanes(sums_[i]);
      return SumOfLanes(log_likelihood);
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

    // Finds each member's score, and what the rows would add to its sums.
    void Condition(const std::vector<int64_t>& members, const V& nan_if_bad) {
      pair_.Observe();
      const int64_t length = pair_.length();
      const V* columns = columns_.data();
      V log_peak = T(0);
      for (size_t m = 0; m < members.size(); m++) {
        const int64_t form = members[m];
        if (m == 0 || !forms_.tied) {
          log_peak = pair_.Prepare(form) - pair_.count() * T(kLogSqrt2Pi) + nan_if_bad;
          pair_.WhitenCovariance(form, columns_.data());
        }
        const V* whitened = pair_.WhitenFrom(pair_.x(), form);
        scores_[m] = MultiplyAdd(SumOfSquares(whitened, length), T(-0.5), log_peak + forms_.log_proportions[form]);
        V *shifts = terms_.data() + m * each_ + 1, *products = shifts + size_;
        shifts[-1] = T(1);
        for (int64_t i = 0; i < size_; i++) {
          shifts[i] = -pair_.Explained(columns, i, whitened);
          for (int64_t j = forms_.dense ? 0 : i; j <= i; j++) {
            *products++ = MultiplyAdd(shifts[i], shifts[j], -pair_.Explained(columns, i, pair_.Column(columns, j)));
          }
        }
      }
    }

    BJ_INLINE void Add(int64_t member) {
      const V shares = scores_[member] * scores_[member], *terms = terms_.data() + member * each_;
      Lanes<T, 1>* sums = sums_.data() + member * each_;
      for (int64_t i = 0, each = each_; i < each; i++) {
        BJ_UNROLL for (int v = 0; v < V::kVectors; v++) sums[i].v[0] = Fma(terms[i].v[v], shares.v[v], sums[i].v[0]);
      }
    }

    const ObservedComponents& forms_;
    const SortedRows& rows_;
    const int64_t size_, each_;
    ObservedPair<T, Whitening> pair_;
    Tile x_;
    std::optional<Tile> errors_, sources_;
    Scratch<V> columns_, scores_, terms_;
    Scratch<Lanes<T, 1>> sums_;
  };

 private:
  typename Whitening::Shared shared_;
};

}  // namespace bayes_jax
