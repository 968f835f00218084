// Sums over rows, in double, with the features in the lanes.
#pragma once

#include <cmath>

#include "rows.h"

namespace bayes_jax {

// The weight, mean and scatter of some rows. A matrix's rows are padded to whole vectors, and only their
// entries up to the diagonal count.
class Statistics {
  using V = Lanes<double, 1>;

 public:
  static constexpr int kWide = V::kRows;
  static constexpr int64_t kBatchRows = 128;

  Statistics(int64_t features, bool dense)
      : features_(features),
        vectors_((features + kWide - 1) / kWide),
        dense_(dense),
        mean_(vectors_),
        gap_(vectors_),
        scatter_((dense ? vectors_ * kWide : 1) * vectors_) {
    std::fill_n(mean_.data(), vectors_, V(0.0));
    std::fill_n(scatter_.data(), (dense ? vectors_ * kWide : 1) * vectors_, V(0.0));
  }

  int64_t vectors() const { return vectors_; }
  double weight() const { return weight_; }
  double Mean(int64_t j) const { return Entry(mean_.data(), j); }
  double& Scatter(int64_t i, int64_t j) {
    return dense_ ? Entry(scatter_.data() + std::max(i, j) * vectors_, std::min(i, j)) : Entry(scatter_.data(), j);
  }

  // Adds a batch of rows, and overwrites them. `weights` is null if all are 1.
  void Add(V* rows, const double* weights, int64_t count) {
    double total = 0;
    for (int64_t n = 0; n < count; n++) total += weights ? weights[n] : 1;
    V* mean = rows + kBatchRows * vectors_;
    for (int64_t v = 0; v < vectors_; v++) {
      // Deviations from one of the rows are exactly 0 in a constant column, which those from a mean are not.
      const V pivot = rows[v];
      V sum = 0.0;
      for (int64_t n = 0; n < count; n++)
        sum = MultiplyAdd(rows[n * vectors_ + v] - pivot, weights ? weights[n] : 1, sum);
      const V shift = sum / total;
      mean[v] = pivot + shift;
      for (int64_t n = 0; n < count; n++) {
        const V deviation = (rows[n * vectors_ + v] - pivot) - shift;
        rows[n * vectors_ + v] = weights ? deviation * std::sqrt(weights[n]) : deviation;
      }
    }
    AddProducts(rows, count);
    MoveMean(mean, total);
  }

  void Merge(const Statistics& other) {
    for (int64_t i = 0; i < (dense_ ? features_ : 1) * vectors_; i++) scatter_[i] = scatter_[i] + other.scatter_[i];
    MoveMean(other.mean_.data(), other.weight_);
  }

 private:
  static double& Entry(V* row, int64_t j) { return row[j / kWide][int(j % kWide)]; }

  // This is Chan's update: the scatter between the two means joins those about them.
  void MoveMean(const V* mean, double weight) {
    const double share = weight / (weight_ + weight), root = std::sqrt(weight_ * share);
    for (int64_t v = 0; v < vectors_; v++) {
      const V gap = mean[v] - mean_[v];
      mean_[v] = MultiplyAdd(gap, share, mean_[v]);
      gap_[v] = gap * root;
    }
    AddProducts(gap_.data(), 1);
    weight_ += weight;
  }

  void AddProducts(const V* rows, int64_t count) {
    for (int64_t v = 0; v < vectors_; v++) {
      if (!dense_) {
        V sum = scatter_[v];
        for (int64_t n = 0; n < count; n++) sum = MultiplyAdd(rows[n * vectors_ + v], rows[n * vectors_ + v], sum);
        scatter_[v] = sum;
        continue;
      }
      int64_t first = 0;
      for (; first + 2 <= v + 1; first += 2) AddBlock<2>(rows, count, v, first);
      if (first <= v) AddBlock<1>(rows, count, v, first);
    }
  }

  // The block has the features of vector `v` as its rows, and B vectors from `first` as its columns.
  template <int B>
  BJ_INLINE void AddBlock(const V* rows, int64_t count, int64_t v, int64_t first) {
    V sums[kWide][B], *block = scatter_.data() + v * kWide * vectors_ + first;
    BJ_UNROLL for (int i = 0; i < kWide; i++) {
      BJ_UNROLL for (int b = 0; b < B; b++) sums[i][b] = block[i * vectors_ + b];
    }
    for (const V* row = rows; row < rows + count * vectors_; row += vectors_) {
      BJ_UNROLL for (int i = 0; i < kWide; i++) {
        BJ_UNROLL for (int b = 0; b < B; b++) sums[i][b] = MultiplyAdd(row[v][i], row[first + b], sums[i][b]);
      }
    }
    BJ_UNROLL for (int i = 0; i < kWide; i++) {
      BJ_UNROLL for (int b = 0; b < B; b++) block[i * vectors_ + b] = sums[i][b];
    }
  }

  int64_t features_, vectors_;
  bool dense_;
  double weight_ = 0;
  Scratch<V> mean_, gap_, scatter_;
};

}  // namespace bayes_jax
