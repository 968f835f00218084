// Modified Gram-Schmidt in each lane, on vectors that each have an entry of their own after those that all share.
#pragma once

#include "cholesky.h"
#include "products.h"

namespace bayes_jax {

template <class T>
class GramSchmidt {
  using V = Pair<T>;

 public:
  GramSchmidt(int64_t shared, int64_t count) : shared_(shared), count_(count), basis_(count * (shared + count)) {}

  // `fill(i, vector)` writes the shared entries of vector i, and returns its own. This returns -½ ln |A'A|.
  template <class Fill>
  V Orthonormalize(Fill fill) {
    Product<V> determinant;
    V check = T(0);
    for (int64_t i = 0; i < count_; i++) {
      V* vector = Unit(i);
      const V last = fill(i, vector);
      TakeOut(vector, i);
      vector[shared_ + i] = last;
      const V squared = SumOfSquares(vector, shared_ + i + 1), inverse = T(1) / SquareRoot(squared);
      for (int64_t j = 0; j <= shared_ + i; j++) vector[j] = vector[j] * inverse;
      determinant.Times(inverse);
      check = MultiplyAdd(inverse * squared, T(0), check);
    }
    return determinant.Log() + check;
  }

  // Extends a vector of the shared entries with zeros, and takes out its part along the basis.
  void TakeOut(V* vector) const { TakeOut(vector, count_); }

 private:
  V* Unit(int64_t i) const { return basis_.data() + i * (shared_ + count_); }

  BJ_INLINE void TakeOut(V* vector, int64_t count) const {
    std::fill_n(vector + shared_, count, V(T(0)));
    for (int64_t i = 0; i < count; i++) {
      const V *unit = Unit(i), part = -Dot(unit, vector, shared_ + i + 1);
      for (int64_t j = 0; j <= shared_ + i; j++) vector[j] = MultiplyAdd(part, unit[j], vector[j]);
    }
  }

  int64_t shared_, count_;
  Scratch<V> basis_;
};

}  // namespace bayes_jax
