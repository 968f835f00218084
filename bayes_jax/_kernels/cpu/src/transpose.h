// Between rows in memory and columns in lanes. It moves whole pieces, which may reach past the end of a row.
#pragma once

#include <algorithm>

#include "lanes.h"

namespace bayes_jax {

template <class T>
constexpr int64_t InWholePieces(int64_t columns) {
  return (columns + kPieceWidth<T> - 1) / kPieceWidth<T> * kPieceWidth<T>;
}

// Takes turns between two vectors, from the lower or the upper half of each piece.
template <class T, int kHalf>
struct Interleave {
  static constexpr int At(int lane) {
    const int within = lane % kPieceWidth<T>;
    return lane - within + (within + kHalf * kPieceWidth<T>) / 2 + within % 2 * kWidth<T>;
  }
};

// The same piece of each vector makes a square, and every such square is transposed.
template <class T>
BJ_INLINE void TransposeSquares(Vector<T> (&vectors)[kPieceWidth<T>]) {
  constexpr int kSide = kPieceWidth<T>;
  Unrolled<kSide / 2>([&](auto /*stage*/) BJ_LAMBDA {
    Vector<T> next[kSide];
    Unrolled<kSide>([&](auto i) BJ_LAMBDA {
      next[i] = Shuffle<T, Interleave<T, i % 2>>(vectors[i / 2], vectors[(i + kSide) / 2]);
    });
    Unrolled<kSide>([&](auto i) BJ_LAMBDA { vectors[i] = next[i]; });
  });
}

// `row(lane)` is where a lane's values start. `to` has room for whole pieces of columns.
template <class Row, class L>
BJ_INLINE void ToColumns(Row row, int64_t columns, L* to) {
  using T = typename L::Scalar;
  constexpr int kSide = kPieceWidth<T>;
  for (int vector = 0; vector < L::kVectors; vector++) {
    for (int64_t j = 0; j < columns; j += kSide) {
      Vector<T> square[kSide];
      Unrolled<kSide>([&](auto i) BJ_LAMBDA {
        square[i] = LoadPieces<T>([&](int piece) BJ_LAMBDA { return row(vector * kWidth<T> + piece * kSide + i) + j; });
      });
      TransposeSquares<T>(square);
      Unrolled<kSide>([&](auto i) BJ_LAMBDA { to[j + i].v[vector] = square[i]; });
    }
  }
}

template <class T>
void ReadTile(const T* rows, int64_t stride, int64_t columns, Lanes<T>* to) {
  // One piece of columns is common, and needs no loop.
  if (stride == kPieceWidth<T>) {
    ToColumns([&](int64_t lane) BJ_LAMBDA { return rows + lane * kPieceWidth<T>; }, kPieceWidth<T>, to);
  } else {
    ToColumns([&](int64_t lane) BJ_LAMBDA { return rows + lane * stride; }, columns, to);
  }
}

// A short last piece spills into the next row. So it is written first, and the rows go in order.
template <class T>
void ToRows(const Lanes<T>* from, int64_t columns, T* rows) {
  constexpr int kSide = kPieceWidth<T>;
  for (int vector = 0; vector < kTileVectors; vector++, rows += kWidth<T> * columns) {
    for (int64_t j = InWholePieces<T>(columns) - kSide; j >= 0; j -= kSide) {
      Vector<T> square[kSide];
      Unrolled<kSide>([&](auto i) BJ_LAMBDA { square[i] = from[std::min(j + i, columns - 1)].v[vector]; });
      TransposeSquares<T>(square);
      Unrolled<kWidth<T>>([&](auto row) BJ_LAMBDA {
        std::memcpy(rows + row * columns + j, reinterpret_cast<const T*>(&square[row % kSide]) + row / kSide * kSide,
                    16);
      });
    }
  }
}

}  // namespace bayes_jax
