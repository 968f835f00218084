// `form_sums.cuh` for whole, exact rows. After its fields, a record has the mean, its remainder and W.
#pragma once

#include "block_sums.cuh"
#include "rows.cuh"

class WholeRow {
 public:
  template <class RowAt>
  BJ_DEVICE WholeRow(const Operands& operands, Reader::Shared& shared, RowAt row_at) : count_(*operands.num_used) {
    Reader::Read(operands.x, row_at, shared, 0, 0, x_);
    is_good_ = IsNumber(NanIfUnusable(x_));
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) x_[j] = is_good_ && operands.used[j] ? x_[j] : 0;
  }

  BJ_DEVICE bool IsGood() const { return is_good_; }
  BJ_DEVICE int Count() const { return count_; }

  BJ_DEVICE void WriteRow(const Operands& operands, long long row) const {
    if constexpr (has::of_x) {
      BJ_UNROLL for (int j = 0; j < kFeatures; j++) operands.of_x[row * kFeatures + j] = slopes_[j];
    }
  }

 protected:
  BJ_DEVICE float Residual(Floats record, int j) const {
    const Floats high = record.After(kFields);
    return (x_[j] - high[j]) - high.After(kFeatures)[j];
  }

  BJ_DEVICE static Floats Factor(Floats record) { return record.After(kFields).After(kFeatures).After(kFeatures); }

  // The row's cotangent so far.
  float slopes_[has::of_x ? kFeatures : 1] = {};

 private:
  float x_[kFeatures];
  int count_;
  bool is_good_;
};

// The totals are the scalars, the deviations, and their squares.
class DiagonalSummer : public WholeRow {
  using Sums = TermSums<kScalars + 2 * kFeatures>;

 public:
  static constexpr int kTotals = Sums::kTotals;
  union Shared {
    Reader::Shared rows;
    Sums::Shared sums;
  };

  template <class RowAt>
  BJ_DEVICE DiagonalSummer(const Operands& operands, Shared& shared, RowAt row_at)
      : WholeRow(operands, shared.rows, row_at), shared_(shared) {}

  BJ_DEVICE Measured Measure(Floats record) const {
    float squared = 0;
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
      const float whitened = Residual(record, j) * Factor(record)[j];
      squared = fmaf(whitened, whitened, squared);
    }
    return {squared, record[kLogDet]};
  }

  BJ_DEVICE void Add(Floats record, const Weights& weights, float* totals) {
    Sums sums(shared_.sums, weights, totals);
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
      const float factor = Factor(record)[j], value = Residual(record, j) * (kWhitened ? factor : 1);
      const float weighted = weights.Counts() ? value * weights.distance : 0;
      if constexpr (has::of_x) slopes_[j] = fmaf(-factor, weighted, slopes_[j]);
      if constexpr (has::totals) {
        sums.Add(kScalars + 2 * j, weighted);
        sums.Add(kScalars + 2 * j + 1, weighted * value);
      }
    }
  }

 private:
  Shared& shared_;
};

// The rows' deviations go to shared memory. Then each thread sums a square of 4 by 4 products, over some of the rows.
//
// The totals are the squares of a lower triangle, whose first four rows hold the scalars, and whose first column holds
// the sums of what its rows stand for. The features follow those four.
class DenseSummer : public WholeRow {
  static constexpr int kQuads = RoundUp(kFeatures, 4) / 4, kSquares = Packed(kQuads + 1, 0);
  static constexpr int kGroups = Max(1, kThreads / kSquares);
  // A row has a quad with 1 and its weight, one of scalars, and its deviations.
  enum Place { kOneAndWeight, kOfScalars, kOfDeviations };

 public:
  static constexpr int kTotals = 16 * kSquares;
  union Shared {
    Reader::Shared rows;
    struct {
      // An odd stride puts the threads of a warp on different banks.
      Quad rows[kThreads][(kOfDeviations + kQuads) | 1];
      float squares[kGroups > 1 ? kThreads : 1][17];
    } sums;
  };

  template <class RowAt>
  BJ_DEVICE DenseSummer(const Operands& operands, Shared& shared, RowAt row_at)
      : WholeRow(operands, shared.rows, row_at), shared_(shared), mine_(shared.sums.rows[threadIdx.x]) {}

  BJ_DEVICE Measured Measure(Floats record) {
    float residuals[4 * kQuads] = {}, squared = 0;
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) residuals[j] = Residual(record, j);
    const Floats factor = Factor(record);
    BJ_UNROLL for (int quad = 0; quad < kQuads; quad++) {
      Quad found;
      BJ_UNROLL for (int i = 4 * quad; i < 4 * quad + 4; i++) {
        float whitened = 0;
        BJ_UNROLL for (int j = 0; j <= i; j++) {
          if (i < kFeatures) whitened = fmaf(factor[Packed(i, j)], residuals[j], whitened);
        }
        squared = fmaf(whitened, whitened, squared);
        found.at[i % 4] = kWhitened ? whitened : residuals[i];
      }
      mine_[kOfDeviations + quad] = found;
    }
    return {squared, record[kLogDet]};
  }

  BJ_DEVICE void Add(Floats record, const Weights& weights, float* totals) {
    if (!weights.Counts()) {
      BJ_UNROLL for (int quad = 0; quad < kQuads; quad++) mine_[kOfDeviations + quad] = {};
    }
    if constexpr (has::of_x) {
      const Floats factor = Factor(record), whitened{mine_ + kOfDeviations};
      BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
        const float weighted = -weights.distance * whitened[i];
        BJ_UNROLL for (int j = 0; j <= i; j++) slopes_[j] = fmaf(factor[Packed(i, j)], weighted, slopes_[j]);
      }
    }
    if constexpr (has::totals) {
      mine_[kOneAndWeight] = {{1, weights.distance, 0, 0}};
      mine_[kOfScalars] = {{weights.density, weights.df, weights.log_likelihood, 0}};
      __syncthreads();
      BJ_SPREAD(item, kGroups * kSquares) AddSquare(item % kSquares, item / kSquares, totals);
      __syncthreads();
      if constexpr (kGroups > 1) {
        BJ_SPREAD(at, kTotals) {
          float sum = 0;
          for (int group = 0; group < kGroups; group++)
            sum += shared_.sums.squares[group * kSquares + at / 16][at % 16];
          totals[at] += sum;
        }
      }
    }
  }

 private:
  BJ_DEVICE void AddSquare(int square, int group, float* totals) {
    int top = 0;
    while (Packed(top + 1, 0) <= square) top++;
    const int left = square - Packed(top, 0);
    float sums[4][4] = {};
    for (int row = group; row < kThreads; row += kGroups) {
      const Quad* quads = shared_.sums.rows[row];
      const Quad first = quads[kOfScalars + top], second = quads[left ? kOfScalars + left : kOneAndWeight];
      const float weight = top ? quads[kOneAndWeight].at[1] : 1;
      BJ_UNROLL for (int i = 0; i < 4; i++) {
        const float weighted = first.at[i] * weight;
        BJ_UNROLL for (int j = 0; j < 4; j++) sums[i][j] = fmaf(weighted, second.at[j], sums[i][j]);
      }
    }
    BJ_UNROLL for (int at = 0; at < 16; at++) {
      if constexpr (kGroups > 1) {
        shared_.sums.squares[threadIdx.x][at] = sums[at / 4][at % 4];
      } else {
        totals[16 * square + at] += sums[at / 4][at % 4];
      }
    }
  }

  Shared& shared_;
  Quad* mine_;
};

using Summer = Either<kDense, DenseSummer, DiagonalSummer>::Type;
static_assert(Summer::kTotals == kTotals);

#include "form_sums.cuh"
