// Weighted sums over rows, with the rows in the lanes. Gradients, the steps of EM and fits all come down to these.
//
// A sum runs over a few hundred rows in the working precision, and is then added to a total in double.
#pragma once

#include "products.h"
#include "tiles.h"

namespace bayes_jax {

template <class L>
double SumOfLanes(const L& values) {
  double total = 0;
  for (int lane = 0; lane < L::kRows; lane++) total += values[lane];
  return total;
}

// Adds the sum of the lanes of each vector to a total of its own.
template <class T>
BJ_INLINE void AddLanes(const Vector<T> (&sums)[kSummedColumns], double* totals) {
  typedef T Piece __attribute__((vector_size(16)));  // NOLINT(modernize-use-using)
  const auto fold = [](Vector<T> a, Vector<T> b)
                        BJ_LAMBDA { return Shuffle<T, Interleave<T, 0>>(a, b) + Shuffle<T, Interleave<T, 1>>(a, b); };
  const auto add = [](Vector<T> folded, double* to) BJ_LAMBDA {
    Piece pieces[kPieces];
    std::memcpy(pieces, &folded, sizeof folded);
    Unrolled<kPieces - 1>([&](auto p) BJ_LAMBDA { pieces[0] += pieces[p + 1]; });
    typedef double Wide __attribute__((vector_size(kPieceWidth<T> * 8)));  // NOLINT(modernize-use-using)
    Wide total;
    std::memcpy(&total, to, sizeof total);
    total += __builtin_convertvector(pieces[0], Wide);
    std::memcpy(to, &total, sizeof total);
  };
  if constexpr (kPieceWidth<T> == kSummedColumns) {
    add(fold(fold(sums[0], sums[2]), fold(sums[1], sums[3])), totals);
  } else {
    add(fold(sums[0], sums[1]), totals);
    add(fold(sums[2], sums[3]), totals + 2);
  }
}

// Adds `term(tile, column)` over the tiles and their lanes to `totals[column]`.
template <class L, class Term>
BJ_INLINE void AddTerms(int64_t tiles, int64_t columns, double* totals, Term term) {
  using T = typename L::Scalar;
  for (int64_t first = 0; first < columns; first += kSummedColumns) {
    Vector<T> sums[kSummedColumns] = {};
    for (int64_t tile = 0; tile < tiles; tile++) {
      Unrolled<kSummedColumns>([&](auto b) BJ_LAMBDA {
        const L value = term(tile, first + b);
        Vector<T> total = value.v[0];
        Unrolled<L::kVectors - 1>([&](auto v) BJ_LAMBDA { total += value.v[v + 1]; });
        sums[b] += total;
      });
    }
    if (totals) AddLanes<T>(sums, totals + first);
  }
}

template <class L>
__attribute__((noinline)) void AddColumns(const Tiles<L>& values, int64_t tiles, int64_t columns, double* totals) {
  if (totals) AddTerms<L>(tiles, columns, totals, [&](int64_t tile, int64_t j) BJ_LAMBDA { return values[tile][j]; });
}

// Which products are summed. In a staggered triangle, tile t is also 0 in the columns after t.
enum class Products : uint8_t { kDiagonal, kTriangle, kStaggeredTriangle, kRectangle };

// Adds `left[i] * right[j]` over the tiles and their lanes to row i and column j of the padded `totals`. A triangle
// is the lower one, and what lies above it is arbitrary. A diagonal is one row.
template <class L>
__attribute__((noinline)) void AddProducts(const Tiles<L>& left, const Tiles<L>& right, int64_t tiles, int64_t rows,
                                           int64_t columns, Products which, double* totals) {
  using T = typename L::Scalar;
  if (!totals) return;
  if (which == Products::kDiagonal) {
    return AddTerms<L>(tiles, columns, totals,
                       [&](int64_t tile, int64_t j) BJ_LAMBDA { return left[tile][j] * right[tile][j]; });
  }
  const int64_t width = Padded(columns), left_stride = left.stride(), right_stride = right.stride();
  ForEachBlock<3>(rows, [&](auto height, int64_t top) BJ_LAMBDA {
    constexpr int kHeight = height;
    const int64_t first_tile = which == Products::kStaggeredTriangle ? top : 0;
    const int64_t end = which == Products::kRectangle ? columns : top + kHeight;
    for (int64_t j = 0; j < end; j += kSummedColumns) {
      Vector<T> block[kHeight][kSummedColumns] = {};
      // One vector at a time leaves the compiler no reason to spill a sum.
      for (int v = 0; v < L::kVectors; v++) {
        const L *a = left[first_tile] + top, *b = right[first_tile] + j;
        for (const L* last = left[tiles]; a < last; a += left_stride, b += right_stride) {
          Vector<T> factors[kHeight];
          Unrolled<kHeight>([&](auto i) BJ_LAMBDA { factors[i] = InRegister(a[i].v[v]); });
          Unrolled<kSummedColumns>([&](auto k) BJ_LAMBDA {
            const Vector<T> value = InRegister(b[k].v[v]);
            Unrolled<kHeight>([&](auto i) BJ_LAMBDA { block[i][k] = Fma(factors[i], value, block[i][k]); });
          });
        }
      }
      Unrolled<kHeight>([&](auto i) BJ_LAMBDA { AddLanes<T>(block[i], totals + (top + i) * width + j); });
    }
  });
}

// Where the weighted sum of some vectors goes, and that of their products with the residuals. Either may be null.
struct MomentTotals {
  double* first;
  double* second;
};

// Sets `weighted` to the weights times the `values`, which it may overwrite, and adds both its moments.
template <class L>
__attribute__((noinline)) void AddMoments(Column<L> weights, const Tiles<L>& values, const Tiles<L>& residuals,
                                          const Tiles<L>& weighted, int64_t tiles, int64_t size, bool dense,
                                          MomentTotals totals) {
  const L* from = values[0];
  L* to = weighted[0];
  const int64_t stride = values.stride();
  AddTerms<L>(tiles, size, totals.first, [=](int64_t tile, int64_t j) BJ_LAMBDA {
    return to[tile * stride + j] = from[tile * stride + j] * weights[tile];
  });
  AddProducts(weighted, residuals, tiles, size, size, dense ? Products::kTriangle : Products::kDiagonal, totals.second);
}

}  // namespace bayes_jax
