// What every record of a Gaussian or Student-t form starts with, and the density that follows from it.
#pragma once

#include "basics.cuh"

enum Field { kLogDet, kDegreesOfFreedom, kLogProportion, kBias, kFields };

// `peak` is the log-density at the mean, and `count` is the number of features behind the distance.
BJ_DEVICE float LogDensity(Floats fields, float peak, float squared, int count) {
  if constexpr (!kStudent) return fmaf(squared, -0.5F, peak);
  const float df = fields[kDegreesOfFreedom];
  return peak - (df + float(count)) / 2 * log1pf(squared / df);
}
