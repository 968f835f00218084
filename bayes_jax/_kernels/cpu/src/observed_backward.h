// The backward pass of `quadratic_observed`. `form_sums.py` makes the cotangents of the parameters from its sums.
#pragma once

#include "backward.h"
#include "form_weights.h"
#include "observed.h"
#include "observed_sums.h"

namespace bayes_jax {

template <class T, class Whitening>
struct ObservedBackward : PlainBackward {
  using L = Lanes<T>;
  using V = Pair<T>;
  static constexpr bool kHasErrors = !std::is_same_v<Whitening, GapWhitening<T>>;

  ObservedBackward(const Call& call, TaskSums<T>& sums)
      : scorer(call),
        parts(call, scorer, scorer.forms, sums),
        df(call, scorer, sums),
        x(call.Write<T>("x", {scorer.rows(), scorer.features})),
        errors(call.Write<T>("errors", {scorer.rows(), ErrorColumns()})) {
    Require(!errors || scorer.errors, "errors", "is missing");
  }

  int64_t ErrorColumns() const { return scorer.correlated ? scorer.features * scorer.features : scorer.features; }

  class Worker {
   public:
    Worker(const ObservedBackward& backward, const Head<T>& head)
        : backward_(backward),
          forms_(backward.scorer),
          size_(forms_.features),
          scorer_(forms_, head),
          pair_(scorer_.pair()),
          weights_(forms_, backward.df, head, 1),
          sums_(forms_, backward.parts, pair_),
          x_(backward.x, size_),
          errors_(backward.errors, backward.ErrorColumns()),
          slopes_(size_),
          solved_(size_),
          noise_slopes_(errors_ ? backward.ErrorColumns() : 0),
          tile_slopes_(1, size_),
          tile_errors_(errors_ ? 1 : 0, backward.ErrorColumns()) {
      scorer_.scores().KeepComponents();
    }

    TileScores<T> Score(TilePlace place) { return scorer_.Score(place.start, place.count); }

    void Take(const TileCotangents<T>& found, TilePlace place, double* totals) {
      weights_.Set(0, found, scorer_.scores());
      weights_.Add(1, backward_.parts.counts, totals);
      if (!(backward_.parts.deviations || x_ || errors_)) return;
      for (int vector = kTileVectors - V::kVectors; vector >= 0; vector -= V::kVectors) {
        if (int64_t{vector} * kWidth<T> >= place.count) continue;
        scorer_.ReturnTo(vector);
        AddPair(totals);
      }
      x_.Write(tile_slopes_[0], place.start, place.count);
      if (errors_) errors_.Write(tile_errors_[0], place.start, place.count);
    }

    void AddGroup(int64_t /*start*/, int64_t /*end*/, int64_t /*tiles*/, double* /*totals*/) {}

   private:
    // The forms go backward, since the last are still factored.
    void AddPair(double* totals) {
      const L *densities = weights_.densities()[0], *distances = weights_.distances()[0];
      std::fill_n(slopes_.data(), size_, V(T(0)));
      if (errors_) std::fill_n(noise_slopes_.data(), backward_.ErrorColumns(), V(T(0)));
      for (int64_t k = forms_.forms - 1; k >= 0; k--) {
        if (!forms_.tied || k == forms_.forms - 1) {
          const V weights =
              pair_.Get(forms_.tied ? std::accumulate(densities, densities + forms_.forms, L(T(0))) : densities[k]);
          sums_.AddUncertainty(k, k, weights, totals);
          if constexpr (kHasErrors) {
            if (errors_) pair_.whitening().SubtractPrecision(weights, noise_slopes_.data());
          }
        }
        const V weights = pair_.Get(distances[k]), *seen = sums_.AddDeviations(k, k, weights, totals);
        if (x_) AddTransposedProduct(forms_.Factor(k), forms_.dense, size_, sums_.weighted(), slopes_.data());
        if constexpr (kHasErrors) {
          if (errors_) AddSolvedSquares(seen, weights);
        }
      }
      for (int64_t j = 0; x_ && j < size_; j++) pair_.Put(tile_slopes_[0][j], (T(0) - slopes_[j]) * Counted(j));
      if (errors_) PutErrors();
    }

    // What a value is multiplied by on its way in: its unit's inverse, or 0 if it is not read.
    V Counted(int64_t j) const { return forms_.used[j] ? pair_.visible()[j] * pair_.InverseUnit(j) : V(T(0)); }

    void AddSolvedSquares(const V* seen, const V& weights) {
      V *solved = solved_.data(), *slopes = noise_slopes_.data();
      std::copy_n(seen, size_, solved);
      pair_.whitening().ApplyTransposed(solved);
      for (int64_t j = 0; j < size_; j++) solved[j] = Where(weights == T(0), T(0), solved[j]);
      for (int64_t i = 0; i < size_; i++) {
        const V weighted = solved[i] * weights;
        for (int64_t j = forms_.correlated ? 0 : i; j <= i; j++, slopes++)
          *slopes = MultiplyAdd(weighted, solved[j], *slopes);
      }
    }

    // The slopes are twice the cotangents of the variances, or of the lower triangle of their matrix.
    void PutErrors() {
      const V* slopes = noise_slopes_.data();
      L* to = tile_errors_[0];
      for (int64_t i = 0; i < size_; i++) {
        if (!forms_.correlated) {
          pair_.Put(to[i], *slopes++ * SquareRoot(pair_.noise()[i]) * Counted(i));
          continue;
        }
        for (int64_t j = 0; j <= i; j++) {
          const V entry = *slopes++ * T(0.5) * Counted(i) * Counted(j);
          pair_.Put(to[i * size_ + j], entry);
          pair_.Put(to[j * size_ + i], entry);
        }
      }
    }

    const ObservedBackward& backward_;
    const Observed<T, Whitening>& forms_;
    const int64_t size_;
    typename Observed<T, Whitening>::Worker scorer_;
    ObservedPair<T, Whitening>& pair_;
    FormWeights<T> weights_;
    ObservedSums<T, Whitening> sums_;
    TileWriter<T> x_, errors_;
    Scratch<V> slopes_, solved_, noise_slopes_;
    Tiles<L> tile_slopes_, tile_errors_;
  };

  Observed<T, Whitening> scorer;
  ObservedParts<T> parts;
  DfSlopes<T> df;
  T *x, *errors;
};

}  // namespace bayes_jax
