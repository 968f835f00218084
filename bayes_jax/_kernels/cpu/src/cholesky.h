// A small Cholesky factorization in each lane. Rows of the identity may pad it, and change no bit of the rest.
#pragma once

#include "elementary.h"
#include "rows.h"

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

}  // namespace bayes_jax
