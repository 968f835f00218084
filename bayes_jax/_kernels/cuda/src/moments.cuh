// `moments`: each block reads its share of the rows once, and writes their counts, means and scatter.
//
// Every sum belongs to one thread, which takes the rows in order. So there are no atomic additions, and a fit
// gives the same bits on every run.
#pragma once

#include "basics.cuh"

constexpr int kEntries = kDense ? Packed(kFeatures, 0) : kFeatures;
constexpr int kMatrices = kTied ? 1 : kClasses;

// Welford's running mean of one feature in one class. It is measured from the class's first value, so an offset
// costs no digits, and a constant column has a scatter of exactly 0.
struct RunningMean {
  float count, first, shift;
};

struct SharedMemory {
  // A row's values become its deviations from the running mean.
  float tile[kTileRows][kFeatures];
  // A row's weight, and then the weight of its deviations' products.
  float weights[kTileRows], product_weights[kTileRows];
  // It is -1 for a row that does not count.
  int classes[kTileRows];
  RunningMean means[kClasses * kFeatures];
  float scatter[kMatrices * kEntries];
};

static_assert(sizeof(SharedMemory) <= kSharedBytes && kFeatures <= kThreads);

BJ_DEVICE void ReadTile(const Operands& operands, SharedMemory& shared, long long start, int rows) {
  const RowValue* x = operands.x + start * kFeatures;
  BJ_SPREAD(at, rows * kFeatures) shared.tile[at / kFeatures][at % kFeatures] = Widen(x[at]);
  BJ_SPREAD(row, rows) {
    const int own = operands.classes[start + row];
    shared.weights[row] = has::weights ? operands.weights[start + row] : 1;
    shared.classes[row] = own >= 0 && own < kClasses && shared.weights[row] != 0 ? own : -1;
  }
}

BJ_DEVICE void UpdateMeans(SharedMemory& shared, int rows, int j) {
  for (int row = 0; row < rows; row++) {
    if (shared.classes[row] < 0) continue;
    RunningMean& stored = shared.means[shared.classes[row] * kFeatures + j];
    const RunningMean mean = stored;
    const float x = shared.tile[row][j], first = mean.count == 0 ? x : mean.first;
    const float count = mean.count + shared.weights[row], share = shared.weights[row] / count;
    const float deviation = (x - first) - mean.shift;
    stored = {count, first, fmaf(deviation, share, mean.shift)};
    shared.tile[row][j] = deviation;
    if (j == 0) shared.product_weights[row] = mean.count * share;
  }
}

BJ_DEVICE void UpdateScatter(SharedMemory& shared, int rows, int entry) {
  int i = kDense ? 0 : entry;
  while (kDense && Packed(i + 1, 0) <= entry) i++;
  const int j = kDense ? entry - Packed(i, 0) : entry;
  for (int row = 0; row < rows; row++) {
    if (shared.classes[row] < 0) continue;
    float& sum = shared.scatter[(kTied ? 0 : shared.classes[row]) * kEntries + entry];
    sum = fmaf(shared.product_weights[row] * shared.tile[row][i], shared.tile[row][j], sum);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) bayes_jax_kernel(const Operands operands) {
  __shared__ SharedMemory shared;
  BJ_SPREAD(at, kClasses * kFeatures) shared.means[at] = {};
  BJ_SPREAD(at, kMatrices * kEntries) shared.scatter[at] = 0;
  const long long block = blockIdx.x, share = (operands.rows + gridDim.x - 1) / gridDim.x;
  const long long end = Min(operands.rows, (block + 1) * share);
  for (long long start = block * share; start < end; start += kTileRows) {
    const int rows = int(Min<long long>(end - start, kTileRows));
    ReadTile(operands, shared, start, rows);
    __syncthreads();
    if (threadIdx.x < kFeatures) UpdateMeans(shared, rows, int(threadIdx.x));
    __syncthreads();
    BJ_SPREAD(entry, kEntries) UpdateScatter(shared, rows, entry);
    __syncthreads();
  }
  // Each thread zeroed the values that it now writes, so a block with no rows needs no barrier.
  BJ_SPREAD(at, kClasses * kFeatures) {
    operands.means[block * kClasses * kFeatures + at] = shared.means[at].first + shared.means[at].shift;
    if (at % kFeatures == 0) operands.counts[block * kClasses + at / kFeatures] = shared.means[at].count;
  }
  BJ_SPREAD(at, kMatrices * kEntries) operands.scatter[block * kMatrices * kEntries + at] = shared.scatter[at];
}
