// `quadratic` on tensor cores, for forms that each have a dense covariance. `tensor.py` explains the arithmetic.
//
// A warp holds stacks of 16 rows as A, and W passes by as B, in tiles of 16 outputs by 16 features. W is lower
// triangular, so band b of the outputs needs only the tiles 0 to b.
#pragma once

#include "forms.cuh"
#include "fragments.cuh"
#include "ptx.cuh"

constexpr int kBands = RoundUp(kFeatures, 16) / 16, kPaddedFeatures = 16 * kBands;
// Beyond this, the compiler would load so many tiles ahead that the rows would spill from the registers.
constexpr bool kUnrollsBands = kBands <= 6;
// A quad shares this many rows, two from each stack. Each of its lanes holds four features of each tile.
constexpr int kQuadRows = 4 * kRowsPerThread / kThreadsPerRow, kStacks = kQuadRows / 2;

// A sum may take its terms in any order. So a lane reads four neighboring features, and needs only that A and B
// agree on the place of each: the first pair in A's registers 0 and 1, and the second in 2 and 3.
__host__ __device__ constexpr bool PlacesAgree() {
  for (int lane = 0; lane < kLanes; lane++) {
    for (int i = 0; i < 8; i++) {
      const Cell a = CellOfA(lane, i), b = CellOfB(lane, i / 4 * 2 + i % 2), c = CellOfC(lane, i % 4);
      if (a.column != b.row || a.row != c.row || a.row != lane / 4 + i / 2 % 2 * 8) return false;
      if (b.column != lane / 4 || c.column != lane % 4 * 2 + i % 2) return false;
    }
  }
  return true;
}
static_assert(PlacesAgree());

// A lane's four entries of eight outputs' part of a tile, as two pairs of high halves and then two of low ones.
using Fragment = Vector<unsigned, 4>;
constexpr int kTileFragments = 2 * kLanes;

// Gives the tiles of each form in turn. If `kChunkTiles` is not 0, one chunk is copied to shared memory while the
// last is used. Otherwise they are few, and come through the cache.
class Tiles {
  static constexpr int kChunkFragments = Max(kChunkTiles, 1) * kTileFragments;
  static constexpr int kChunks = kFormTiles / Max(kChunkTiles, 1);
  using Buffers = Fragment[2][kChunkFragments];

 public:
  BJ_DEVICE explicit Tiles(const Operands& operands) : all_(reinterpret_cast<const Fragment*>(operands.tiles)) {}

  // All threads of a block must call it together, for each tile of each form.
  template <bool kIsStaged = (kChunkTiles > 0)>
  BJ_DEVICE const Fragment* Next(int form, int tile) {
    if constexpr (!kIsStaged) {
      return all_ + (static_cast<long long>(form) * kFormTiles + tile) * kTileFragments + Lane();
    } else {
      auto& buffers = DynamicShared<typename Either<kIsStaged, Buffers, char>::Type>();
      const int place = tile % Max(kChunkTiles, 1), chunk = form * kChunks + tile / Max(kChunkTiles, 1);
      if (place == 0) {
        if (chunk == 0) Stage(0, buffers[1 - current_]);
        WaitForCopies();
        __syncthreads();
        if (chunk + 1 < kRecords * kChunks) Stage(chunk + 1, buffers[current_]);
        current_ = 1 - current_;
      }
      return buffers[current_] + place * kTileFragments + Lane();
    }
  }

 private:
  BJ_DEVICE void Stage(int chunk, Fragment* to) const {
    const int thread = int(ReadThreadIndex());
    const Fragment* from = all_ + static_cast<long long>(chunk) * kChunkFragments + thread;
    to += thread;
    BJ_UNROLL for (int at = 0; at < kChunkFragments; at += kThreads) {
      if (at + kThreads <= kChunkFragments || thread < kChunkFragments - at) StartCopy(to + at, from + at);
    }
  }

  const Fragment* all_;
  int current_ = 0;
};

// After its fields, a record has the whitened step from the form's mean to the rows' center, in the order of C.
class TensorDistances {
 public:
  struct Shared {};
  struct Local {};

  BJ_DEVICE TensorDistances(const Operands& operands, Shared& /*shared*/, Local& /*local*/)
      : operands_(operands), tiles_(operands), shares_frame_(*operands.shares_frame) {
    BJ_EACH_ROW(r) count[r] = *operands.num_used;
  }

  BJ_DEVICE void Prepare(Records& /*records*/) {}

  BJ_DEVICE void Measure(int form, Floats record, Distance (&measured)[kRowsPerThread]) {
    if (form == 0 || !shares_frame_) SplitRows(form);
    float parts[kQuadRows] = {}, squared[kRowsPerThread];
    BJ_UNROLL_BY(kUnrollsBands ? kBands : 1) for (int band = 0; band < kBands; band++) {
      // An accumulator rounds toward zero. So the small products have their own, unless they all come first.
      float large[2][kStacks][4] = {}, small[2][kStacks][4] = {};
      const bool is_one_tile = kUnrollsBands && band == 0;
      const int halves = kUnrollsBands && 16 * band + 8 >= kFeatures ? 1 : 2;
      BJ_UNROLL for (int k = 0; k < kBands; k++) {
        if (k > band) break;
        const Fragment* tile = tiles_.Next(form, Packed(band, k));
        BJ_UNROLL for (int half = 0; half < halves; half++) {
          const Fragment w = tile[half * kLanes];
          BJ_UNROLL for (int s = 0; s < kStacks; s++) {
            Mma(small[half][s], low_[s][k], w.at[0], w.at[1]);
            Mma(small[half][s], high_[s][k], w.at[2], w.at[3]);
            Mma(is_one_tile ? small[half][s] : large[half][s], high_[s][k], w.at[0], w.at[1]);
          }
        }
      }
      const Quad steps = (record.After(kFields).quads + Lane() % 4)[4 * band];
      BJ_UNROLL for (int half = 0; half < halves; half++) {
        BJ_UNROLL for (int at = 0; at < 4 * kStacks; at++) {
          const int s = at / 4, i = at % 4, row = at / 2;
          const float product = is_one_tile ? small[half][s][i] : large[half][s][i] + small[half][s][i];
          const float whitened = fmaf(product, units_[row], steps.at[2 * half + i % 2]);
          parts[row] = fmaf(whitened, whitened, parts[row]);
        }
      }
    }
    SumOverQuad(parts, squared);
    // A NaN stands for an overflow here. Bad rows and invalid models bring their own.
    BJ_EACH_ROW(r) measured[r] = {fminf(squared[r], Infinity()), 0, record[kLogDet]};
  }

  float nan_if_bad[kRowsPerThread];
  int count[kRowsPerThread];

 private:
  // The lanes of a quad trade their parts, so that each ends with the sums of the rows that `rows.cuh` gives it.
  BJ_DEVICE static void SumOverQuad(const float (&parts)[kQuadRows], float (&sums)[kRowsPerThread]) {
    const auto trade = [](float first, float second, int bit) {
      const bool is_second = Lane() & bit;
      return (is_second ? second : first) + __shfl_xor_sync(kAllLanes, is_second ? first : second, bit);
    };
    BJ_EACH_ROW(r) {
      const float* four = parts + 4 * r;
      if constexpr (kThreadsPerRow == 2) {
        const float half = trade(four[0], four[1], 2);
        sums[r] = trade(half, half, 1);
      } else {
        const float first = trade(four[0], four[1], 1);
        sums[r] = trade(first, trade(four[2], four[3], 1), 2);
      }
    }
  }

  // Reads the rows, moves them into the form's frame, and splits them.
  BJ_DEVICE void SplitRows(int form) {
    const unsigned thread = ReadThreadIndex();
    const int part = int(thread % 4), first_place = int(thread / 4 * 4 / kThreadsPerRow);
    const Quad* centers =
        Floats::At(operands_.frames + static_cast<long long>(form) * 2 * kPaddedFeatures).quads + part;
    const Quad* scales = centers + kPaddedFeatures / 4;
    Quad values[kQuadRows][kBands];
    float largest[kQuadRows] = {}, flags[kQuadRows] = {};
    BJ_UNROLL for (int k = 0; k < kBands; k++) {
      const Quad center = centers[4 * k], scale = scales[4 * k];
      BJ_UNROLL for (int row = 0; row < kQuadRows; row++) {
        const long long index = RowToRead(operands_, row / 4 * kThreads + first_place + row % 4);
        // The constant comes last, so that all loads of a row share one address in the registers.
        const RowValue* first = operands_.x + index * kFeatures + 4 * part;
        const Quad given =
            ReadFour<kFeatures>(first + 16 * k, 16 * k + 16 <= kFeatures ? 4 : kFeatures - 16 * k - 4 * part);
        BJ_UNROLL for (int j = 0; j < 4; j++) {
          flags[row] = NanUnless(IsUsable(given.at[j]), flags[row]);
          values[row][k].at[j] = (given.at[j] - center.at[j]) * scale.at[j];
          largest[row] = fmaxf(largest[row], fabsf(values[row][k].at[j]));
        }
      }
    }
    SumOverQuad(flags, nan_if_bad);
    BJ_UNROLL for (int row = 0; row < kQuadRows; row++) Split(row, values[row], largest[row]);
  }

  BJ_DEVICE void Split(int row, const Quad (&values)[kBands], float largest) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
    const int exponent = int(__float_as_uint(fmaxf(largest, kLeastSize)) >> 23) - 127;
    const float factor = PowerOfTwo(kHalfExponent - exponent);
    units_[row] = PowerOfTwo(exponent - 2 * kHalfExponent);
    BJ_UNROLL for (int at = 0; at < 2 * kBands; at++) {
      const int k = at / 2, pair = at % 2, place = 2 * pair + row % 2;
      const float first = values[k].at[2 * pair] * factor, second = values[k].at[2 * pair + 1] * factor;
      float first_high, second_high;
      high_[row / 2][k][place] = NarrowPair(first, second);
      WidenPair(high_[row / 2][k][place], first_high, second_high);
      low_[row / 2][k][place] = NarrowPair(first - first_high, second - second_high);
    }
  }

  // Smaller rows would take the powers of two out of range, and lie at the center for all that a float can tell.
  static constexpr float kLeastSize = 0x1p-64F;

  const Operands& operands_;
  Tiles tiles_;
  const bool shares_frame_;
  unsigned high_[kStacks][kBands][4], low_[kStacks][kBands][4];
  // What each row's products must be multiplied by.
  float units_[kQuadRows];
};

using Scorer = FormScorer<TensorDistances>;

#include "scoring.cuh"
