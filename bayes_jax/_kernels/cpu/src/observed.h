// `quadratic_observed`: rows with gaps or errors. Their matrices are large, so a tile goes two vectors at a time.
#pragma once

#include "observed_pair.h"

namespace bayes_jax {

template <class T, class Whitening>
class Observed : public ObservedForms<T> {
  using L = Lanes<T>;
  using V = Pair<T>;

 public:
  explicit Observed(const Call& call) : ObservedForms<T>(call), shared_(*this) {
    // A row with nothing visible would not otherwise meet any parameter.
    for (int64_t i = 0; i < this->forms * this->features; i++) nan_if_invalid_ += T(0) * this->high[i];
    for (int64_t k = 0; k < this->Stack(); k++) nan_if_invalid_ += T(0) * this->WholeLogDet(k);
  }

  int64_t Operations() const {
    return this->forms * (4 * this->MatrixSize() + (16 + this->rank * this->rank) * this->features);
  }

  class Worker {
   public:
    Worker(const Observed& forms, const Head<T>& head)
        : forms_(forms),
          size_(forms.features),
          reader_(forms.x_),
          scores_(forms, head),
          rows_(forms, forms.shared_),
          to_row_(rows_.length()),
          anchor_(size_),
          squared_(forms.forms) {
      if (forms.errors) errors_.emplace(*forms.errors);
      if (forms.sources) sources_.emplace(*forms.sources);
    }

    TileScores<T> Score(int64_t start, int64_t count) {
      tile_ = {reader_.Read(start), errors_ ? errors_->Read(start) : nullptr,
               sources_ ? sources_->Read(start) : nullptr};
      L nan_if_bad;
      for (int vector = 0; vector < kTileVectors; vector += V::kVectors) {
        const V of_pair = rows_.Read(tile_, vector);
        rows_.Put(nan_if_bad, of_pair);
        rows_.Put(scores_.count, rows_.count());
        // Lanes past the last row need only hold defined values.
        if (int64_t{vector} * kWidth<T> < count) {
          Measure();
          observed_ = vector;
        } else {
          Clear();
          observed_ = -1;
        }
      }
      return scores_.Finish(nan_if_bad + forms_.nan_if_invalid_);
    }

    // Makes `pair()` hold these vectors of the last tile again.
    void ReturnTo(int vector) {
      if (std::exchange(observed_, vector) == vector) return;
      rows_.Read(tile_, vector);
      rows_.Observe();
    }

    ObservedPair<T, Whitening>& pair() { return rows_; }
    typename Forms<T>::Scores& scores() { return scores_; }

   private:
    // At a few features, the calls for each form would take a tenth of the time.
    __attribute__((flatten)) void Measure() {
      rows_.Observe();
      for (int64_t k = 0; k < forms_.forms; k++) {
        if (k < forms_.Stack()) rows_.Put(scores_.log_dets[k], rows_.Prepare(k));
        squared_[k] = LongSumOfSquares(rows_.WhitenFrom(rows_.x(), k), rows_.length());
        if (scores_.needs_distances) rows_.Put(scores_.squared[k], squared_[k]);
      }
      if (scores_.is_linear) StepFromNearestMean();
    }

    // The distances of a far row all round to one number. Steps from the nearest mean stay apart.
    void StepFromNearestMean() {
      const V nearest = ArgMax(squared_.data(), forms_.forms, T(-1));
      for (int lane = 0; lane < V::kRows; lane++) {
        for (int64_t j = 0; j < size_; j++) anchor_[j][lane] = forms_.high[int64_t(nearest[lane]) * size_ + j];
      }
      for (int64_t j = 0; j < size_; j++) to_row_[j] = (rows_.x()[j] - anchor_[j]) * rows_.visible()[j];
      rows_.Whiten(to_row_.data());
      for (int64_t k = 0; k < forms_.forms; k++) {
        const V* steps = rows_.WhitenFrom(anchor_.data(), k);
        V total = T(0);
        for (int64_t j = 0; j < rows_.length(); j++)
          total = MultiplyAdd(steps[j], MultiplyAdd(steps[j], T(-0.5), to_row_[j]), total);
        rows_.Put(scores_.linear[k], total);
      }
    }

    void Clear() {
      for (int64_t k = 0; k < forms_.forms; k++) {
        if (k < forms_.Stack()) rows_.Put(scores_.log_dets[k], T(0));
        if (scores_.needs_distances) rows_.Put(scores_.squared[k], T(0));
        if (scores_.is_linear) rows_.Put(scores_.linear[k], T(0));
      }
    }

    const Observed& forms_;
    const int64_t size_;
    TileReader<T> reader_;
    std::optional<TileReader<T>> errors_, sources_;
    typename Forms<T>::Scores scores_;
    ObservedPair<T, Whitening> rows_;
    Scratch<V> to_row_, anchor_, squared_;
    ObservedTile<T> tile_ = {};
    // The first of the vectors that `rows_` is ready for, or -1.
    int observed_ = -1;
  };

 private:
  typename Whitening::Shared shared_;
  T nan_if_invalid_ = 0;
};

}  // namespace bayes_jax
