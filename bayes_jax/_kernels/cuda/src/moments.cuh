// `moments`: the rows are sorted by class and cut into spans. A block reads a span once, and writes its count, mean
// and scatter. Under a tied covariance it takes `kBlockSpans` of them, and adds up their scatter.
//
// Every sum has a fixed order and there are no atomic additions, so a fit gives the same bits on every run.
#pragma once

#include "basics.cuh"

constexpr int kQuads = RoundUp(kFeatures, 4) / 4, kColumns = 4 * kQuads;
// A thread sums a square of 4 × 4 entries, or four on the diagonal, over one slice of the rows.
constexpr int kPatches = kDense ? Packed(kQuads, 0) : kQuads, kPatchSize = kDense ? 16 : 4;
constexpr int kSlices = kThreads / kPatches, kColumnSlices = kThreads / kColumns;

static_assert(kSlices > 0 && kColumnSlices > 0);

struct SharedMemory {
  // The rows less the span's first, so that an offset costs no digits and a constant column has no scatter at all.
  Quad tile[kTileRows + 1][kQuads | 1];
  float weights[kTileRows + 1];
  Quad first_row[kQuads], tile_mean[kQuads];
  float partial_sums[kThreads], partial_weights[kThreads];
};

static_assert(sizeof(SharedMemory) <= kSharedBytes);

class SpanSummer {
 public:
  BJ_DEVICE SpanSummer(const Operands& operands, SharedMemory& shared) : operands_(operands), shared_(shared) {
    const int patch = thread_ % kPatches;
    while (kDense && Packed(i_ + 1, 0) <= patch) i_++;
    j_ = patch - Packed(i_, 0);
  }

  BJ_DEVICE void Sum(long long span) {
    const int begin = operands_.starts[span], end = operands_.ends[span];
    count_ = mean_ = 0;
    if (thread_ < kQuads) shared_.first_row[thread_] = begin < end ? Read(operands_.order[begin], thread_) : Quad{};
    __syncthreads();
    for (int start = begin, rows = 0; start < end; start += rows) {
      rows = Min(end - start, kTileRows);
      ReadTile(start, rows);
      __syncthreads();
      SumColumns(rows);
      __syncthreads();
      if (thread_ < kColumns) MergeMean(rows);
      __syncthreads();
      if (thread_ < kSlices * kPatches) AddProducts(rows + 1);
      __syncthreads();
    }
    if (thread_ < kFeatures) operands_.means[span * kFeatures + thread_] = Column(shared_.first_row) + mean_;
    if (thread_ == 0) operands_.counts[span] = count_;
    __syncthreads();
  }

  BJ_DEVICE void WriteScatter() {
    BJ_UNROLL for (int at = 0; at < kPatchSize; at++) {
      shared_.partial_sums[thread_] = sums_[at];
      __syncthreads();
      if (thread_ < kPatches) {
        const long long patch = static_cast<long long>(blockIdx.x) * kPatches + thread_;
        operands_.scatter[patch * kPatchSize + at] = OverSlices(shared_.partial_sums, kSlices, kPatches);
      }
      __syncthreads();
    }
  }

 private:
  BJ_DEVICE Quad Read(long long row, int quad) const {
    return ReadFour<kFeatures>(operands_.x + row * kFeatures + 4 * quad, kFeatures % 4 == 0 ? 4 : kFeatures - 4 * quad);
  }

  BJ_DEVICE float& Column(Quad* row) const { return row[thread_ % kColumns / 4].at[thread_ % 4]; }

  BJ_DEVICE float OverSlices(const float* partial, int slices, int stride) const {
    float sum = 0;
    for (int slice = 0; slice < slices; slice++) sum += partial[slice * stride + thread_];
    return sum;
  }

  BJ_DEVICE void ReadTile(int start, int rows) {
    BJ_UNROLL_BY(4) BJ_SPREAD(at, rows * kQuads) {
      const int row = at / kQuads, quad = at % kQuads, index = operands_.order[start + row];
      Quad values = Read(index, quad);
      BJ_UNROLL for (int j = 0; j < 4; j++) values.at[j] -= shared_.first_row[quad].at[j];
      shared_.tile[row][quad] = values;
      if (quad == 0) shared_.weights[row] = has::weights ? operands_.weights[index] : 1;
    }
  }

  BJ_DEVICE void SumColumns(int rows) {
    float sum = 0, weight = 0;
    for (int row = thread_ / kColumns; thread_ < kColumnSlices * kColumns && row < rows; row += kColumnSlices) {
      sum = fmaf(shared_.weights[row], Column(shared_.tile[row]), sum);
      weight += shared_.weights[row];
    }
    shared_.partial_sums[thread_] = sum;
    shared_.partial_weights[thread_] = weight;
  }

  // This is Chan's update. The step between the two means enters the scatter as one more row.
  BJ_DEVICE void MergeMean(int rows) {
    const float weight = OverSlices(shared_.partial_weights, kColumnSlices, kColumns);
    const float mean = OverSlices(shared_.partial_sums, kColumnSlices, kColumns) / weight;
    const float step = mean - mean_, share = weight / (count_ + weight);
    Column(shared_.tile_mean) = mean;
    Column(shared_.tile[rows]) = mean_;
    if (thread_ == 0) shared_.weights[rows] = count_ * share;
    mean_ = fmaf(step, share, mean_);
    count_ += weight;
  }

  BJ_DEVICE void AddProducts(int rows) {
    const int i = kDense ? i_ : j_;
    const Quad left_mean = shared_.tile_mean[i], right_mean = shared_.tile_mean[j_];
    for (int row = thread_ / kPatches; row < rows; row += kSlices) {
      Quad left = shared_.tile[row][i], right = shared_.tile[row][j_];
      BJ_UNROLL for (int k = 0; k < 4; k++) {
        left.at[k] = (left.at[k] - left_mean.at[k]) * shared_.weights[row];
        right.at[k] -= right_mean.at[k];
      }
      BJ_UNROLL for (int at = 0; at < kPatchSize; at++) {
        sums_[at] = fmaf(left.at[kDense ? at / 4 : at], right.at[at % 4], sums_[at]);
      }
    }
  }

  const Operands& operands_;
  SharedMemory& shared_;
  const int thread_ = int(threadIdx.x);
  // The quads whose products this thread sums.
  int i_ = 0, j_;
  float sums_[kPatchSize] = {};
  // The first threads each keep the running mean of one column.
  float count_, mean_;
};

extern "C" __global__ void __launch_bounds__(kThreads) bayes_jax_kernel(const Operands operands) {
  __shared__ SharedMemory shared;
  SpanSummer summer(operands, shared);
  BJ_LOOP for (int k = 0; k < kBlockSpans; k++) summer.Sum(static_cast<long long>(blockIdx.x) * kBlockSpans + k);
  summer.WriteScatter();
}
