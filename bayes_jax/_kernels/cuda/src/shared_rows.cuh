// Rows with gaps or error bars that are too wide for a thread's registers, and so lie in shared memory.
#pragma once

#include "observation.cuh"

enum Slot { kWork, kRow, kVariances, kToRow = kVariances + has::errors };

// An odd stride puts the threads of a warp on different banks.
struct SharedRows {
  float vectors[kToRow + kTied][kThreads][kFeatures | 1];
  unsigned char blocks[kThreads][kFeatures | 1];
};

template <Slot kSlot, class Rows = SharedRows>
struct SharedVector {
  BJ_DEVICE static float* Of(int thread) { return DynamicShared<Rows>().vectors[kSlot][thread]; }
  BJ_DEVICE float& operator[](int j) const { return Of(int(threadIdx.x))[j]; }
};

// `DiagonalWhitening` for such rows. It keeps no scales, and finds them again for each vector.
template <class Rows = SharedRows>
class SharedDiagonalWhitening {
  using Variances = SharedVector<kVariances, Rows>;

 public:
  BJ_DEVICE SharedDiagonalWhitening(const Operands& /*operands*/, const Observation& row) : visible_(row.visible) {
    BJ_UNROLL for (int j = 0; has::errors && j < kFeatures; j++) Variances{}[j] = row.WithNoise(0, j, j);
  }

  BJ_DEVICE void Prepare(const Observation& /*row*/, int /*form*/, Floats variances, float /*whole_log_det*/) {
    variances_ = variances;
  }

  BJ_DEVICE void Apply(SharedVector<kWork, Rows>& residuals) {
    LogProduct determinant;
    BJ_UNROLL_BY(8) for (int j = 0; j < kFeatures; j++) {
      const float scale = Contains(visible_, j) ? rsqrtf(variances_[j] + (has::errors ? Variances{}[j] : 0)) : 1;
      determinant.Times(scale);
      residuals[j] *= scale;
    }
    log_det = determinant.Value();
  }

  float log_det;

 private:
  const FeatureSet visible_;
  Floats variances_;
};
