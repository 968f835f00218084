// The cotangent of the rows of `moments`: each row's weight times an affine map of its class. A thread has one value.
#pragma once

#include "basics.cuh"

constexpr int kBlockRows = Max(1, kThreads / kFeatures);

extern "C" __global__ void __launch_bounds__(kThreads) bayes_jax_kernel(const Operands operands) {
  __shared__ float deviations[kBlockRows][kFeatures];
  const int place = int(threadIdx.x) / kFeatures, j = int(threadIdx.x) % kFeatures;
  const long long row = static_cast<long long>(blockIdx.x) * kBlockRows + place;
  const bool is_inside = place < kBlockRows && row < operands.rows;
  const long long c = is_inside ? operands.classes[row] : -1;
  const float weight = is_inside && has::weights ? operands.weights[row] : 1;
  const bool counts = c >= 0 && c < kClasses && weight != 0;
  if (counts) deviations[place][j] = Widen(operands.x[row * kFeatures + j]) - operands.means[c * kFeatures + j];
  __syncthreads();
  float found = 0;
  if (counts) {
    // The slopes are symmetric, so neighboring threads can read neighboring values.
    const float* slopes = operands.slopes + (kTied ? 0 : c) * (kDense ? kFeatures * kFeatures : kFeatures) + j;
    for (int i = 0; kDense && i < kFeatures; i++) found = fmaf(slopes[i * kFeatures], deviations[place][i], found);
    found = weight * ((kDense ? found : *slopes * deviations[place][j]) + operands.offsets[c * kFeatures + j]);
  }
  if (is_inside) operands.of_x[row * kFeatures + j] = found;
}
