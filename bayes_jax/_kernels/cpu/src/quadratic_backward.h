// The backward pass of `quadratic`. `form_sums.py` makes the cotangents of the parameters from its sums.
#pragma once

#include "backward.h"
#include "form_sums.h"
#include "form_weights.h"
#include "quadratic.h"

namespace bayes_jax {

template <class T, class Scorer>
struct QuadraticBackward : PlainBackward {
  using L = Lanes<T>;
  static constexpr bool kIsTied = std::is_same_v<Scorer, TiedQuadratic<T>>;
  // The whitened residuals of a group are kept from its scoring, if they fit in this much of the cache.
  static constexpr int64_t kMaxKeptBytes = 1 << 22;

  QuadraticBackward(const Call& call, TaskSums<T>& sums)
      : scorer(call),
        parts(call, scorer, scorer.forms, sums),
        df(call, scorer, sums),
        linear_counts(sums.Declare(call, "linear_counts", 1, 1, scorer.forms)),
        linear_sums(sums.Declare(call, "linear_sums", 1, scorer.forms, scorer.features)),
        x(call.Write<T>("x", {scorer.rows(), scorer.features})) {
    Require(!scorer.rank, "a low-rank covariance", "has no backward pass");
    if (scorer.dense) dense_products = call.Write<T>("products", {scorer.Stack(), scorer.features, scorer.features});
    if constexpr (kIsTied) {
      if (T* center = call.Write<T>("center", {scorer.features})) std::copy_n(scorer.center(), scorer.features, center);
    }
  }

  void Finish() const {
    for (int64_t k = 0; dense_products && k < scorer.Stack(); k++) {
      ColorRightSide(scorer.Factor(k), scorer.features, dense_products + k * scorer.MatrixSize());
    }
  }

  class Worker {
   public:
    Worker(const QuadraticBackward& backward, const Head<T>& head)
        : backward_(backward),
          forms_(backward.scorer),
          size_(forms_.features),
          scorer_(forms_, head),
          weights_(forms_, backward.df, head, kGroupTiles),
          sums_(size_, forms_.dense, backward.x),
          x_(backward.x, size_),
          zeros_(kIsTied ? size_ : 0),
          shared_weights_(kIsTied ? kGroupTiles : 0, 1),
          spare_(kIsTied && backward.x ? 2 * size_ : 0) {
      scorer_.scores().KeepComponents();
      const int64_t kept_bytes = forms_.forms * size_ * kGroupTiles * int64_t{sizeof(L)};
      if (!kIsTied && forms_.dense && kept_bytes <= kMaxKeptBytes) {
        whitened_.reserve(forms_.forms);
        for (int64_t k = 0; k < forms_.forms; k++) whitened_.emplace_back(kGroupTiles, size_);
        places_.resize(forms_.forms);
      }
    }

    TileScores<T> Score(TilePlace place) {
      L *x = scorer_.Read(place.start), *kept = sums_.x[place.tile];
      for (int64_t j = 0; j < size_; j++) kept[j] = Where(Abs(x[j]) < kLargestUsable<T>, x[j], T(0));
      forms_.ZeroUnused(kept);
      if constexpr (kIsTied) {
        return scorer_.ScoreRows(x, place.start);
      } else {
        // Clean rows leave finite residuals, which the weights of bad ones then cancel.
        for (size_t k = 0; k < places_.size(); k++) places_[k] = whitened_[k][place.tile];
        return scorer_.ScoreRows(kept, NanIfUnusable(x, size_), place.start,
                                 places_.empty() ? nullptr : places_.data());
      }
    }

    void Take(const TileCotangents<T>& found, TilePlace place, double* /*totals*/) {
      weights_.Set(place.tile, found, scorer_.scores());
    }

    void AddGroup(int64_t start, int64_t end, int64_t tiles, double* totals) {
      weights_.Add(tiles, backward_.parts.counts, totals);
      for (int64_t tile = 0; x_ && tile < tiles; tile++) std::fill_n(sums_.slopes[tile], size_, L(T(0)));
      if constexpr (kIsTied) {
        forms_.has_distant_classes() ? AddEachForm(tiles, totals) : AddAboutCenter(tiles, totals);
      } else {
        AddEachForm(tiles, totals);
      }
      for (int64_t tile = 0; x_ && tile < tiles; tile++, start += L::kRows) {
        L* slopes = sums_.slopes[tile];
        for (int64_t j = 0; j < size_; j++) slopes[j] = T(0) - slopes[j];
        x_.Write(slopes, start, std::min<int64_t>(L::kRows, end - start));
      }
    }

   private:
    void AddEachForm(int64_t tiles, double* totals) {
      if (!(backward_.parts.deviations || backward_.parts.products || x_)) return;
      for (int64_t k = 0; k < forms_.forms; k++) {
        sums_.Add({forms_.high + k * size_, forms_.low + k * size_, forms_.Factor(k)}, {weights_.distances(), k}, tiles,
                  backward_.parts.Moments(totals, k), whitened_.empty() ? nullptr : &whitened_[k]);
      }
    }

    // Each distance is the one to the center, plus a term that is linear in the row. A posterior needs only the latter.
    void AddAboutCenter(int64_t tiles, double* totals) {
      const Tiles<L>& weights = weights_.distances();
      const T* center = forms_.center();
      if (scorer_.scores().needs_distances && (backward_.parts.products || x_)) {
        for (int64_t tile = 0; tile < tiles; tile++) {
          shared_weights_[tile][0] = std::accumulate(weights[tile], weights[tile] + forms_.forms, L(T(0)));
        }
        sums_.Add({center, zeros_.data(), forms_.factors}, {shared_weights_, 0}, tiles,
                  {nullptr, backward_.parts.products.In(totals)});
      }
      for (int64_t tile = 0; tile < tiles; tile++) {
        L* x = sums_.x[tile];
        for (int64_t j = 0; j < size_; j++) x[j] = x[j] - center[j];
        if (!x_) continue;
        forms_.SumWeights(weights[tile], spare_.data(), spare_.data() + size_);
        for (int64_t j = 0; j < size_; j++) sums_.slopes[tile][j] = sums_.slopes[tile][j] - spare_[j];
        forms_.ZeroUnused(sums_.slopes[tile]);
      }
      AddColumns(weights, tiles, forms_.forms, backward_.linear_counts.In(totals));
      AddProducts(weights, sums_.x, tiles, forms_.forms, size_, Products::kRectangle, backward_.linear_sums.In(totals));
    }

    const QuadraticBackward& backward_;
    const Scorer& forms_;
    const int64_t size_;
    typename Scorer::Worker scorer_;
    FormWeights<T> weights_;
    WholeSums<T> sums_;
    TileWriter<T> x_;
    // Each form's whitened residuals, and where those of the current tile go. They are empty if none are kept.
    std::vector<Tiles<L>> whitened_;
    std::vector<L*> places_;
    std::vector<T> zeros_;
    Tiles<L> shared_weights_;
    Scratch<L> spare_;
  };

  Scorer scorer;
  FormParts parts;
  DfSlopes<T> df;
  SumPart linear_counts, linear_sums;
  T *x, *dense_products = nullptr;
};

}  // namespace bayes_jax
