// Labeled rows, sorted by class and cut into segments, each of which is one task.
#pragma once

#include "rows.h"

namespace bayes_jax {

// A row of weight 0 is left out, and so is one whose class is out of range.
struct SortedRows {
  struct Segment {
    int64_t owner, start, end;
  };

  SortedRows() = default;

  SortedRows(const Call& call, int64_t rows, int64_t num_classes, int64_t length) {
    Require(rows <= std::numeric_limits<int32_t>::max(), "x", "has too many rows");
    if (const Operand* given = call.Input("weights")) {
      weights = Scratch<double>(rows);
      WidenerFor<double>(given->type)(given->WithShape({rows}).data, 0, rows, weights.data());
    }
    const int32_t* classes = call.Required("classes").As<int32_t>({rows});
    const auto is_read = [&](int64_t n) {
      return classes[n] >= 0 && classes[n] < num_classes && !(weights.data() && weights[n] == 0);
    };
    std::vector<int64_t> next(num_classes + 1);
    for (int64_t n = 0; n < rows; n++) {
      if (is_read(n)) next[classes[n] + 1]++;
    }
    for (int64_t c = 0; c < num_classes; c++) {
      next[c + 1] += next[c];
      for (int64_t start = next[c]; start < next[c + 1]; start += length) {
        segments.push_back({c, start, std::min(start + length, next[c + 1])});
      }
    }
    order = Scratch<int32_t>(rows);
    for (int64_t n = 0; n < rows; n++) {
      if (is_read(n)) order[next[classes[n]]++] = int32_t(n);
    }
  }

  // The weights of a tile from `start` on. They are 0 past the segment's `end`.
  template <class T>
  Lanes<T> TileWeights(int64_t start, int64_t end) const {
    Lanes<T> found = T(1);
    if (!weights.data() && start + Lanes<T>::kRows <= end) return found;
    for (int lane = 0; lane < Lanes<T>::kRows; lane++) {
      found[lane] = start + lane >= end ? T(0) : weights.data() ? T(weights[order[start + lane]]) : T(1);
    }
    return found;
  }

  // It is null if all are 1.
  Scratch<double> weights;
  Scratch<int32_t> order;
  std::vector<Segment> segments;
};

// One thread's view of a matrix, whose rows it takes in the sorted order.
template <class T>
class SortedReader {
  static constexpr int kRows = Lanes<T>::kRows;

 public:
  SortedReader(const Matrix& matrix, const SortedRows& rows)
      : matrix_(matrix),
        order_(rows.order.data()),
        last_in_place_(matrix.type == kTypeOf<T> && !matrix.ends ? matrix.rows - 1 - kPieceWidth<T> : -1),
        staging_(matrix.columns) {
    std::fill_n(staging_.data(), kRows * matrix.columns, T(0));
  }

  // Lanes past the segment's `end` repeat its last row. `to` has room for whole pieces of columns.
  const Lanes<T>* Read(int64_t start, int64_t end, Lanes<T>* to) const {
    const int64_t columns = matrix_.columns;
    const T* rows[kRows];
    for (int lane = 0; lane < kRows; lane++) {
      const int64_t row = order_[std::min(start + lane, end - 1)];
      const int64_t ahead = order_[std::min(start + kRows + lane, end - 1)];
      matrix_.Prefetch(ahead * columns, (ahead + 1) * columns);
      if (row <= last_in_place_) {
        rows[lane] = static_cast<const T*>(matrix_.data) + row * columns;
      } else {
        rows[lane] = staging_.data() + lane * columns;
        matrix_.WidenRow(row, staging_.data() + lane * columns);
      }
    }
    ToColumns([&](int lane) BJ_LAMBDA { return rows[lane]; }, columns, to);
    return to;
  }

 private:
  Matrix matrix_;
  const int32_t* order_;
  int64_t last_in_place_;
  Staging<T> staging_;
};

}  // namespace bayes_jax
