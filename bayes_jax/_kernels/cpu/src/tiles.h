// Tiles of rows that are held together, to be summed.
#pragma once

#include "rows.h"

namespace bayes_jax {

// Columns are summed this many at a time, so both they and their totals are padded.
constexpr int kSummedColumns = 4;
// The tiles that are summed together. So many repay the adding up of the lanes.
constexpr int64_t kGroupTiles = 32 / kTileVectors;

constexpr int64_t Padded(int64_t columns) { return (columns + kSummedColumns - 1) / kSummedColumns * kSummedColumns; }

// Some tiles, each with the same columns. They start as zeros.
template <class L>
class Tiles {
 public:
  // An odd stride spreads the tiles over the sets of the cache.
  Tiles(int64_t tiles, int64_t columns) : stride_(Padded(columns) + 1), values_(tiles * stride_) {
    std::fill_n(values_.data(), tiles * stride_, L(typename L::Scalar(0)));
  }

  BJ_INLINE L* operator[](int64_t tile) const { return values_.data() + tile * stride_; }
  int64_t stride() const { return stride_; }

 private:
  int64_t stride_;
  Scratch<L> values_;
};

// One column of some tiles.
template <class L>
struct Column {
  const L* first;
  int64_t stride;

  Column(const Tiles<L>& tiles, int64_t column) : first(tiles[0] + column), stride(tiles.stride()) {}
  explicit Column(const L& only) : first(&only), stride(0) {}
  BJ_INLINE const L& operator[](int64_t tile) const { return first[tile * stride]; }
};

}  // namespace bayes_jax
