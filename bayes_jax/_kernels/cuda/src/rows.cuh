// Each thread scores `kRowsPerThread` rows, which it holds in registers. This file moves them in and out.
// If a warp has fewer rows than lanes, `kThreadsPerRow` neighbors have the same row, and write the same results.
#pragma once

#include "basics.cuh"

#define BJ_EACH_ROW(r) BJ_UNROLL for (int r = 0; r < kRowsPerThread; r++)

constexpr int kBlockRows = kThreads * kRowsPerThread / kThreadsPerRow;

BJ_DEVICE long long FirstRow() { return static_cast<long long>(blockIdx.x) * kBlockRows; }

// Neighboring threads have neighboring rows.
BJ_DEVICE int PlaceInBlock(int r) { return (r * kThreads + int(threadIdx.x)) / kThreadsPerRow; }

// A thread past the end reads the last row and writes nothing, since it must still reach every barrier.
BJ_DEVICE long long RowToRead(const Operands& operands, int place) {
  return Min(FirstRow() + place, operands.rows - 1);
}

template <class T, class Value>
BJ_DEVICE void WriteRow(const Operands& operands, T* to, int r, Value value) {
  const long long row = FirstRow() + PlaceInBlock(r);
  if (row < operands.rows) to[row] = value;
}

// Reads rows of `kWidth` values, and widens them. All threads of a block must call it together.
template <class Value, int kWidth, bool kIsPart = false>
class RowReader {
  static constexpr int kRowBytes = kWidth * sizeof(Value);
  static constexpr int kVectorLength = Min(kRowBytes & -kRowBytes, 16) / sizeof(Value);
  // A warp that read wide rows in small pieces would touch many cache lines with each instruction.
  static constexpr bool kIsDirect = !kIsPart && (kRowBytes % 16 == 0 || kRowBytes <= 32);
  static constexpr int kColumns = Min(kWidth, 16);

 public:
  // An odd stride puts the threads of a warp on different banks.
  struct Shared {
    float tile[kIsDirect ? 1 : kThreads][kColumns | 1];
  };

  BJ_DEVICE static float At(const Value* rows, long long row, int column) {
    return Widen(kIsPart ? rows[row * kRowLength + kColumnOf[column]] : rows[row * kWidth + column]);
  }

  // It gives the columns from `start` on, which is a multiple of 16. Those past the last are 0.
  template <int kCount>
  BJ_DEVICE static void Read(const Operands& operands, const Value* rows, Shared& shared, int r, int start,
                             float (&to)[kCount]) {
    Read(rows, [&](int place) { return RowToRead(operands, place); }, shared, r, start, to);
  }

  // `row_at` gives the row for each place in the block.
  template <class RowAt, int kCount>
  BJ_DEVICE static void Read(const Value* rows, RowAt row_at, Shared& shared, int r, int start, float (&to)[kCount]) {
    if constexpr (kIsDirect) {
      using Piece = Vector<Value, kVectorLength>;
      const auto* row = reinterpret_cast<const Piece*>(rows + row_at(PlaceInBlock(r)) * kWidth + start);
      BJ_UNROLL for (int j = 0; j < kCount; j += kVectorLength) {
        const Piece piece = start + j < kWidth ? row[j / kVectorLength] : Piece{};
        BJ_UNROLL for (int i = 0; i < kVectorLength; i++) to[j + i] = Widen(piece.at[i]);
      }
    } else {
      BJ_UNROLL for (int j = 0; j < kCount; j += kColumns) {
        __syncthreads();
        BJ_UNROLL for (int step = 0; step < kColumns; step++) {
          const int at = step * kThreads + int(threadIdx.x), place = at / kColumns, column = start + j + at % kColumns;
          shared.tile[place][at % kColumns] = column < kWidth ? At(rows, row_at(r * kThreads + place), column) : 0;
        }
        __syncthreads();
        BJ_UNROLL for (int i = 0; i < Min(kColumns, kCount - j); i++) to[j + i] = shared.tile[threadIdx.x][i];
      }
    }
  }
};

using Reader = RowReader<RowValue, kFeatures, (kRowLength > 0)>;

// Gathers a block's values for a few classes in shared memory, so that they are written in whole cache lines.
template <bool kIsUsed>
class ClassWriter {
  static constexpr int kColumns = Min(kClasses, 16);

 public:
  // All threads of a block must call it together, for each class in turn.
  template <class T>
  BJ_DEVICE void Write(const Operands& operands, T* to, int c, const float (&values)[kRowsPerThread]) {
    const int last = c % kColumns;
    BJ_EACH_ROW(r) tile_[PlaceInBlock(r)][last] = values[r];
    if (last < kColumns - 1 && c < kClasses - 1) return;
    __syncthreads();
    const int count = int(Min<long long>(operands.rows - FirstRow(), kBlockRows)) * kColumns;
    T* first = to + FirstRow() * kClasses + (c - last);
    for (int at = int(threadIdx.x); at < count; at += kThreads) {
      const int place = at / kColumns, column = at % kColumns;
      if (column <= last) first[static_cast<long long>(place) * kClasses + column] = T(tile_[place][column]);
    }
    __syncthreads();
  }

 private:
  float tile_[kIsUsed ? kBlockRows : 1][kColumns | 1];
};

template <int kCount>
BJ_DEVICE float NanIfUnusable(const float (&x)[kCount]) {
  bool usable = true;
  BJ_UNROLL for (int j = 0; j < kCount; j++) usable &= IsUsable(x[j]);
  return NanUnless(usable, 0);
}
