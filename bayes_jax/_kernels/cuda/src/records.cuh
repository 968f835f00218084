// The classes' parameters pass through shared memory a few records at a time, so any number of classes works.
// All threads read the same value at once, which shared memory broadcasts.
#pragma once

#include "scores.cuh"

class Records {
  static constexpr int kQuads = kRecordLength / 4;
  // Where dynamic memory leaves less than usual, the tiles of the rows and the results must still fit.
  static constexpr int kRoom = kSharedBytes / 2 - 4 * 1024;
  static constexpr int kAtOnce = Min(kRecords, Max(1, kRoom / (4 * kRecordLength)));

 public:
  struct Shared {
    Quad quads[kAtOnce * kQuads];
  };

  BJ_DEVICE Records(const Operands& operands, Shared& shared)
      : all_(Floats::At(operands.records).quads), staged_(shared.quads) {
    if constexpr (kAtOnce == kRecords) Stage(0);
  }

  // Calls `visit(index, record)` for each in turn. All threads of a block must call it together.
  template <class Visit>
  BJ_DEVICE void ForEach(Visit visit) {
    BJ_LOOP for (int first = 0; first < kRecords; first += kAtOnce) {
      if constexpr (kAtOnce < kRecords) {
        __syncthreads();
        Stage(first);
      }
      BJ_LOOP for (int k = 0; k < Min(kAtOnce, kRecords - first); k++) visit(first + k, Floats{staged_ + k * kQuads});
    }
  }

 private:
  BJ_DEVICE void Stage(int first) {
    const Quad* from = all_ + static_cast<long long>(first) * kQuads;
    const int count = Min(kAtOnce, kRecords - first) * kQuads;
    for (int at = int(threadIdx.x); at < count; at += kThreads) staged_[at] = from[at];
    __syncthreads();
  }

  const Quad* all_;
  Quad* staged_;
};
