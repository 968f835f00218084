// The weighted sums of `form_sums.py`, for a backward pass or a step of EM, and the cotangents of the rows.
//
// A block takes its rows a tile at a time, with a row in each thread. It has totals of its own, and each belongs to one
// thread. So there are no atomic additions, and the sums have the same bits on every run.
//
// The file that includes this one defines `Summer`, which holds a thread's row. It can `Measure` that under a form, and
// then `Add` it to the form's `kTotals` totals.
#pragma once

struct SharedMemory {
  Summer::Shared summer;
};

static_assert(sizeof(SharedMemory) <= kSharedBytes);

// In EM the rows come sorted, and a block has those of one class. In a backward pass it meets every class.
constexpr bool kIsSorted = has::order;
constexpr int kBlockForms = kComponents * (kIsSorted ? 1 : kClasses);

BJ_DEVICE void AddClass(const Operands& operands, Summer& summer, int c, float weight, float of_squared,
                        float* totals) {
  LogSum mixture;
  // A mixture's first pass finds the total, by which the second shares the weight out.
  BJ_LOOP for (int step = kComponents > 1 ? 0 : 1; step < 2 * kComponents; step++) {
    const int m = step % kComponents;
    const long long form = static_cast<long long>(c) * kComponents + m;
    const Floats record = Floats::At(operands.records + form * kRecordLength);
    const Measured measured = summer.Measure(record);
    const long long entry = (kStudent ? form : 0) * kCounts + (kCounts > 1 ? summer.Count() : 0);
    const float peak = operands.log_peaks[entry] + measured.log_det;
    const float score = LogDensity(record, peak, measured.squared, summer.Count()) + record[kLogProportion];
    if (step < kComponents) {
      mixture.Add(m, score);
      continue;
    }
    Weights weights = {weight, 0, 0, 0};
    if (weight != 0) {
      if constexpr (kComponents > 1) weights.density *= expf(score - mixture.largest) / mixture.Total();
      weights.distance = weights.density;
      if (kIsSorted && m == 0) weights.log_likelihood = weight * (kComponents > 1 ? mixture.Value() : score);
      if constexpr (kStudent) {
        const float df = record[kDegreesOfFreedom], squared = IsFinite(measured.squared) ? measured.squared : 0;
        const float ratio = (df + float(summer.Count())) / (df + squared), relative = squared / df;
        weights.distance *= ratio;
        if constexpr (has::peak_slopes) {
          weights.df = weights.density * fmaf(ratio * relative - log1pf(relative), 0.5F, operands.peak_slopes[entry]);
        }
      }
    }
    weights.distance = fmaf(of_squared, -2, weights.distance);
    summer.Add(record, weights, totals + m * kTotals);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) bayes_jax_kernel(const Operands operands) {
  __shared__ SharedMemory shared;
  const long long block = blockIdx.x, share = RoundUp(int((operands.rows + gridDim.x - 1) / gridDim.x), kThreads);
  long long first = block * share, end = Min(first + share, operands.rows);
  float* totals = nullptr;
  if constexpr (kIsSorted) {
    first = operands.starts[block];
    end = operands.ends[block];
  }
  if constexpr (has::totals) {
    totals = operands.totals + block * kBlockForms * kTotals;
    BJ_SPREAD(at, kBlockForms * kTotals) totals[at] = 0;
  }
  BJ_LOOP for (long long start = first; start < end; start += kThreads) {
    const auto row_at = [&](int place) {
      const long long at = Min(start + place, end - 1);
      return kIsSorted ? static_cast<long long>(operands.order[at]) : at;
    };
    __syncthreads();
    Summer summer(operands, shared.summer, row_at);
    __syncthreads();
    const long long row = row_at(int(threadIdx.x));
    const bool is_inside = start + threadIdx.x < end;
    if constexpr (kIsSorted) {
      // A bad row spoils its class's sums.
      const float weight = NanUnless(summer.IsGood(), has::weights ? operands.weights[row] : 1);
      AddClass(operands, summer, int(operands.owners[block]), is_inside ? weight : 0, 0, totals);
    } else {
      const auto read = [&](const float* cotangents, int c) {
        return cotangents && is_inside && summer.IsGood() ? cotangents[row * kClasses + c] : 0;
      };
      BJ_LOOP for (int c = 0; c < kClasses; c++) {
        AddClass(operands, summer, c, read(operands.of_scores, c), has::of_squared ? read(operands.of_squared, c) : 0,
                 has::totals ? totals + c * kComponents * kTotals : nullptr);
      }
      if (is_inside) summer.WriteRow(operands, row);
    }
  }
}
