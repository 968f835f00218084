// A small Cholesky factorization in each lane. Rows of the identity may pad it, and change no bit of the rest.
#pragma once

#include "elementary.h"
#include "tiles.h"

namespace bayes_jax {

// Two vectors hide each other's waits for a square root, and a matrix in each of their lanes still fits the cache.
template <class T>
using Pair = Lanes<T, 2>;

template <class T>
class LaneCholesky {
  using V = Pair<T>;

 public:
  explicit LaneCholesky(int64_t capacity) : entries_(capacity * (capacity + 1) / 2) {}

  // The lower triangle: first of the matrix, and then of its factor, with the inverses on the diagonal.
  BJ_INLINE V* Row(int64_t i) const { return entries_.data() + i * (i + 1) / 2; }

  // Returns -½ ln of the determinant, or NaN where the matrix is not finite and positive definite.
  V Factor(int64_t size) {
    size_ = size;
    Product<V> determinant;
    V check = T(0);
    for (int64_t j = 0; j < size; j++) {
      V *row = Row(j), pivot = row[j];
      for (int64_t p = 0; p < j; p++) pivot = MultiplyAdd(-row[p], row[p], pivot);
      const V inverse = row[j] = T(1) / SquareRoot(pivot);
      determinant.Times(inverse);
      check = MultiplyAdd(inverse * pivot, T(0), check);
      int64_t i = j + 1;
      for (; i + 4 <= size; i += 4) Eliminate<4>(i, j);
      if (i + 2 <= size) Eliminate<2>(std::exchange(i, i + 2), j);
      if (i < size) Eliminate<1>(i, j);
    }
    return determinant.Log() + check;
  }

  // Multiplies by the inverse of the factor, in place.
  void Forward(V* x) const {
    const V* row = entries_.data();
    for (int64_t i = 0, size = size_; i < size; row += ++i) {
      V sum = x[i];
      for (int64_t j = 0; j < i; j++) sum = MultiplyAdd(-row[j], x[j], sum);
      x[i] = sum * row[i];
    }
  }

  // Multiplies by the inverse of its transpose, in place.
  void Backward(V* x) const {
    for (int64_t i = size_ - 1; i >= 0; i--) {
      const V *row = Row(i), solved = x[i] = x[i] * row[i];
      for (int64_t j = 0; j < i; j++) x[j] = MultiplyAdd(row[j], -solved, x[j]);
    }
  }

  // Sets `to` to the inverse of the factor times the lower triangle `entry(i, j)`, or to 0 in lanes that are not
  // `kept`. `to` must be 0 above the diagonal already.
  template <class Entry>
  __attribute__((noinline)) void ForwardTriangle(Entry entry, const typename V::Flags& kept, const Tiles<V>& to) const {
    const int64_t size = size_, stride = to.stride();
    for (int64_t i = 0; i < size; i++) {
      const V *row = Row(i), inverse = row[i];
      for (int64_t first = 0; first <= i; first += kSummedColumns) {
        V sums[kSummedColumns];
        Unrolled<kSummedColumns>([&](auto b) BJ_LAMBDA { sums[b] = first + b <= i ? entry(i, first + b) : T(0); });
        V* above = to[first] + first;
        for (int64_t p = first; p < i; p++, above += stride) {
          const V factor = -row[p];
          Unrolled<kSummedColumns>([&](auto b) BJ_LAMBDA { sums[b] = MultiplyAdd(factor, above[b], sums[b]); });
        }
        Unrolled<kSummedColumns>([&](auto b) BJ_LAMBDA { above[b] = Where(kept, sums[b] * inverse, T(0)); });
      }
    }
  }

 private:
  // Finishes column j of B rows at once, so that their sums do not wait for each other.
  template <int B>
  BJ_INLINE void Eliminate(int64_t first, int64_t j) {
    const V* pivot_row = Row(j);
    V *rows[B], sums[B];
    Unrolled<B>([&](auto b) BJ_LAMBDA {
      rows[b] = Row(first + b);
      sums[b] = rows[b][j];
    });
    for (int64_t p = 0; p < j; p++) {
      const V entry = pivot_row[p];
      Unrolled<B>([&](auto b) BJ_LAMBDA { sums[b] = MultiplyAdd(-rows[b][p], entry, sums[b]); });
    }
    const V inverse = pivot_row[j];
    Unrolled<B>([&](auto b) BJ_LAMBDA { rows[b][j] = sums[b] * inverse; });
  }

  Scratch<V> entries_;
  int64_t size_ = 0;
};

// The inverse of a factored matrix in each lane.
template <class T>
class LaneInverse {
  using V = Pair<T>;

 public:
  explicit LaneInverse(int64_t capacity) : root_(capacity, capacity) {}

  // Lanes of weight 0 get 0, even if they could not be factored.
  void Set(const LaneCholesky<T>& cholesky, int64_t size, const V& weights) {
    size_ = size;
    weights_ = weights;
    cholesky.ForwardTriangle([](int64_t i, int64_t j) BJ_LAMBDA { return V(T(i == j)); }, !(weights == T(0)), root_);
  }

  // An entry of the lower triangle, times the weights.
  BJ_INLINE V Weighted(int64_t i, int64_t j) const {
    V sum = T(0);
    for (int64_t p = i; p < size_; p++) sum = MultiplyAdd(root_[p][i], root_[p][j], sum);
    return sum * weights_;
  }

 private:
  Tiles<V> root_;
  int64_t size_ = 0;
  V weights_;
};

}  // namespace bayes_jax
