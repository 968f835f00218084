// The backward passes of `linear` and `lookup`.
#pragma once

#include "backward.h"
#include "discrete.h"

namespace bayes_jax {

// The sums are those of the cotangents times each value, times each visible 0, and alone.
template <class T>
struct LinearBackward : PlainBackward {
  using L = Lanes<T>;

  LinearBackward(const Call& call, TaskSums<T>& sums)
      : scorer(call),
        features(call.Required("weights").shape[1]),
        counts(sums.Declare(call, "counts", 1, 1, scorer.classes())),
        values(sums.Declare(call, "values", 1, scorer.classes(), features)),
        zeros(sums.Declare(call, "zeros", 1, scorer.classes(), features)),
        slopes(call.Read<T>("slopes", {scorer.classes(), features})),
        x(call.Write<T>("x", {scorer.rows(), features})) {
    Require(!x || slopes, "slopes", "is missing");
  }

  class Worker {
   public:
    Worker(const LinearBackward& backward, const Head<T>& head)
        : backward_(backward),
          classes_(head.classes),
          size_(backward.features),
          scorer_(backward.scorer, head),
          weights_(kGroupTiles, classes_),
          values_(kGroupTiles, size_),
          zeros_(backward.zeros ? kGroupTiles : 0, size_),
          x_(backward.x, size_),
          visible_(x_ ? size_ : 0),
          slopes_(x_ ? size_ : 0) {}

    TileScores<T> Score(TilePlace place) {
      L *x = scorer_.Read(place.start), *values = values_[place.tile];
      for (int64_t j = 0; j < size_; j++) values[j] = Where(Abs(x[j]) < kLargestUsable<T>, x[j], T(0));
      for (int64_t j = 0; backward_.zeros && j < size_; j++) zeros_[place.tile][j] = Where(x[j] == T(0), L(T(1)), T(0));
      for (int64_t j = 0; x_ && j < size_; j++) visible_[j] = Where(IsNumber(x[j]), L(T(1)), T(0));
      return scorer_.ScoreRows(x, place.start);
    }

    void Take(const TileCotangents<T>& found, TilePlace place, double* /*totals*/) {
      std::copy_n(found.relative, classes_, weights_[place.tile]);
      if (!x_) return;
      Multiply(Strided<T>{backward_.slopes, 1, size_}, size_, classes_, found.relative, slopes_.data());
      for (int64_t j = 0; j < size_; j++) slopes_[j] = slopes_[j] * visible_[j];
      x_.Write(slopes_.data(), place.start, place.count);
    }

    void AddGroup(int64_t /*start*/, int64_t /*end*/, int64_t tiles, double* totals) {
      AddColumns(weights_, tiles, classes_, backward_.counts.In(totals));
      AddProducts(weights_, values_, tiles, classes_, size_, Products::kRectangle, backward_.values.In(totals));
      AddProducts(weights_, zeros_, tiles, classes_, size_, Products::kRectangle, backward_.zeros.In(totals));
    }

   private:
    const LinearBackward& backward_;
    const int64_t classes_, size_;
    typename Linear<T>::Worker scorer_;
    Tiles<L> weights_, values_, zeros_;
    TileWriter<T> x_;
    Scratch<L> visible_, slopes_;
  };

  Linear<T> scorer;
  int64_t features;
  SumPart counts, values, zeros;
  // The derivative of each class's score in each feature.
  const T* slopes;
  T* x;
};

// The sums have a row for each value, and one more for the gaps. Each row of `x` adds its cotangents to its values'.
template <class T>
struct LookupBackward : PlainBackward {
  using L = Lanes<T>;

  LookupBackward(const Call& call, TaskSums<T>& sums)
      : scorer(call), entries(sums.Declare(call, "entries", 1, scorer.values() + 1, scorer.classes())) {}

  class Worker {
   public:
    Worker(const LookupBackward& backward, const Head<T>& head)
        : backward_(backward),
          classes_(head.classes),
          scorer_(backward.scorer, head),
          staging_(classes_),
          row_(Padded(classes_)) {}

    TileScores<T> Score(TilePlace place) { return scorer_.Score(place.start, place.count); }

    void Take(const TileCotangents<T>& found, TilePlace place, double* totals) {
      typedef double Block __attribute__((vector_size(8 * kSummedColumns), aligned(8)));  // NOLINT(modernize-use-using)
      double* table = backward_.entries.In(totals);
      if (!table) return;
      ToRows(found.relative, classes_, staging_.data());
      const int64_t width = Padded(classes_), features = backward_.scorer.features();
      for (int64_t n = 0; n < place.count; n++) {
        std::copy_n(staging_.data() + n * classes_, classes_, row_.data());
        const int32_t* places = scorer_.places() + n;
        for (int64_t c = 0; c < width; c += kSummedColumns) {
          const Block terms = *reinterpret_cast<const Block*>(row_.data() + c);
          for (int64_t j = 0; j < features; j++)
            *reinterpret_cast<Block*>(table + places[j * L::kRows] * width + c) += terms;
        }
      }
    }

    void AddGroup(int64_t /*start*/, int64_t /*end*/, int64_t /*tiles*/, double* /*totals*/) {}

   private:
    const LookupBackward& backward_;
    const int64_t classes_;
    typename Lookup<T>::Worker scorer_;
    Staging<T> staging_;
    std::vector<double> row_;
  };

  Lookup<T> scorer;
  SumPart entries;
};

}  // namespace bayes_jax
