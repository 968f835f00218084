// `quadratic_sampled`: a block takes one row, and as many of the classes as it has room for.
// `sampling/importance.py` explains the method.
//
// The block fits a proposal to each class in shared memory. Then each thread makes one pair of draws at a time, in
// its registers, and weighs it under every class. Only the sums of the weights are written. All of a row's blocks
// make the same draws.
#pragma once

#include "cholesky.cuh"
#include "fields.cuh"
#include "noise.cuh"

constexpr int kPairs = kChunks * kChunkPairs, kEntries = Packed(kFeatures, 0);
// A block has a slot for each class of one group, or of two.
constexpr int kSlots = kIsPaired ? 2 * kGroup : kGroup;
constexpr int kErrorsPerSlot = has::products ? kSlots : has::batches ? kBatches : 0;

// One class's posterior of the noise `u`, with the noise taken as a Gaussian.
struct alignas(16) Fit {
  // W, for the features that count.
  float factor[kEntries];
  // It factors the precision.
  Cholesky root;
  Features pivots, mode;
  // W (x - mean).
  Features offsets;
  // The true row at the mode, less the mean. It is whitened once the fit is done.
  Features at_mode;
  // The highest log-densities of the fit and of the class.
  float log_peak, class_peak;
};

// What only the fitting needs.
struct Fitting {
  Site sites[kFeatures];
  float curvature[kEntries];
};

// The log-weights of each thread's two draws, and then their weights. The odd stride spreads them over the banks.
struct Weights {
  float from_noise[kSlots][kThreads + 1], from_fit[kSlots][kThreads + 1];
};

struct SharedMemory {
  Fit fits[kSlots];
  Features scales, df;
  float noise_peak;
  union {
    Fitting fittings[kSlots];
    Weights weights;
  };
  // These are the `Sums`. The earlier ones are multiplied by `rescale` when the scale rises.
  float scale[kSlots], rescale[kSlots], total[kSlots], squares[kSlots];
  // The products or the batches.
  float errors[Max(kSlots * kErrorsPerSlot, 1)];
};

static_assert(sizeof(SharedMemory) <= kSharedBytes);

// After its fields, a record has the mean, its remainder, and the lower triangle of W.
struct Form {
  Floats fields, high, low, factor;

  BJ_DEVICE Form(const Operands& operands, int index)
      : fields(Floats::At(operands.records + static_cast<long long>(index) * kRecordLength)),
        high(fields.After(kFields)),
        low(high.After(kFeatures)),
        factor(low.After(kFeatures)) {}
};

class Sampler {
 public:
  BJ_DEVICE Sampler(const Operands& operands, SharedMemory& shared)
      : operands_(operands),
        shared_(shared),
        row_(blockIdx.x / kRowBlocks),
        group_(int(blockIdx.x % kRowBlocks)),
        used_(*operands.used) {
    // The pairs of groups are numbered as the entries below a diagonal are.
    while (kIsPaired && group_ >= second_group_) group_ -= second_group_++;
    if constexpr (has::visible) {
      for (int j = 0; j < kFeatures; j++) used_ &= ~(FeatureSet{!operands.visible[row_ * kFeatures + j]} << j);
    }
  }

  BJ_DEVICE void Start() {
    BJ_SPREAD(j, kFeatures) {
      shared_.scales[j] = Contains(used_, j) ? operands_.scales[row_ * kFeatures + j] : 0;
      shared_.df[j] = has::df ? operands_.df[row_ * kFeatures + j] : 0;
    }
    if (threadIdx.x == 0) {
      float sum = 0;
      for (int j = 0; j < kFeatures; j++) sum += Contains(used_, j) ? operands_.noise_peaks[row_ * kFeatures + j] : 0;
      shared_.noise_peak = sum;
    }
    BJ_SPREAD(at, kSlots * kEntries) {
      shared_.fits[at / kEntries].factor[at % kEntries] = FormOf(at / kEntries).factor[at % kEntries];
    }
    BJ_SPREAD(at, kSlots * kErrorsPerSlot) shared_.errors[at] = 0;
    __syncthreads();
    BJ_SPREAD(c, kSlots) StartClass(c);
    __syncthreads();
    BJ_SPREAD(at, kSlots * kFeatures) StartFeature(at / kFeatures, at % kFeatures);
    __syncthreads();
  }

  // `sampling/posterior_fit.py` explains the steps.
  BJ_DEVICE void FitProposals() {
    BJ_LOOP for (int round = 0;; round++) {
      BJ_SPREAD(c, kSlots) Factor(c);
      BJ_LOOP for (int left = round == 0 ? kNewtonSteps : 1; left > 0; left--) {
        BJ_SPREAD(c, kSlots) NewtonStep(c);
        __syncthreads();
      }
      if (round == kRefinements) break;
      BJ_SPREAD(at, kSlots * kFeatures) RefineSite(at / kFeatures, at % kFeatures);
      __syncthreads();
    }
    BJ_SPREAD(c, kSlots) WhitenMode(c);
    __syncthreads();
  }

  BJ_DEVICE void Sample() {
    BJ_LOOP for (int first = 0; first < kPairs; first += kThreads) {
      const int count = Min(kThreads, kPairs - first);
      if (int(threadIdx.x) < count) WeighPair(first + int(threadIdx.x));
      __syncthreads();
      BJ_SPREAD(c, kSlots) RaiseScale(c, count);
      __syncthreads();
      if (int(threadIdx.x) < count) Exponentiate();
      __syncthreads();
      AddWeights(count);
      __syncthreads();
    }
  }

  // Blocks that share a class write the same bits for it.
  BJ_DEVICE void Write() const {
    BJ_SPREAD(c, kSlots) {
      const long long at = row_ * kClasses + ClassOf(c);
      operands_.scale[at] = shared_.scale[c];
      operands_.total[at] = shared_.total[c];
      WriteIf<has::squares>(operands_.squares, at, shared_.squares[c]);
    }
    BJ_SPREAD(at, kSlots * kErrorsPerSlot) {
      const int place = at % Max(kErrorsPerSlot, 1);
      const long long first = row_ * kClasses + ClassOf(at / Max(kErrorsPerSlot, 1));
      WriteIf<has::products>(operands_.products, first * kClasses + ClassOf(place), shared_.errors[at]);
      WriteIf<has::batches>(operands_.batches, first * kBatches + place, shared_.errors[at]);
    }
  }

 private:
  template <bool kIsWanted>
  BJ_DEVICE static void WriteIf(float* to, long long at, float value) {
    if constexpr (kIsWanted) to[at] = value;
  }

  // The last class fills up the last group.
  BJ_DEVICE int ClassOf(int c) const {
    return Min((kIsPaired && c >= kGroup ? second_group_ - 1 : group_) * kGroup + c, kClasses - 1);
  }

  BJ_DEVICE Form FormOf(int c) const { return {operands_, ClassOf(c)}; }

  // The product lets the NaN of an invalid model through, even if nothing is visible.
  BJ_DEVICE float Residual(const Form& form, int j) const {
    return ((operands_.x[row_ * kFeatures + j] - form.high[j]) - form.low[j]) * float(Contains(used_, j));
  }

  BJ_DEVICE void StartClass(int c) {
    Fit& fit = shared_.fits[c];
    LogProduct determinant;
    BJ_LOOP for (int j = 0; j < kFeatures; j++) {
      if (has::visible && !Contains(used_, j)) IntegrateOut(j, fit.factor, fit.offsets);
      determinant.Times(fabsf(fit.factor[Packed(j, j)]));
    }
    const int peaks = (kStudent ? ClassOf(c) : 0) * (kFeatures + 1);
    fit.class_peak = operands_.log_peaks[peaks + __popc(used_)] + determinant.Value();
    shared_.scale[c] = -Infinity();
    shared_.total[c] = shared_.squares[c] = 0;
  }

  // Rotations gather all of the factor's column j in one row, which then says nothing of the other features. That row
  // becomes one of the identity.
  BJ_DEVICE static void IntegrateOut(int j, float* factor, float* gathered) {
    BJ_LOOP for (int k = 0; k < kFeatures; k++) gathered[k] = k <= j ? factor[Packed(j, k)] : 0;
    BJ_LOOP for (int k = 0; k <= j; k++) factor[Packed(j, k)] = k == j;
    BJ_LOOP for (int i = j + 1; i < kFeatures; i++) {
      float* row = factor + Packed(i, 0);
      const float tangent = row[j] / gathered[j], cosine = rsqrtf(fmaf(tangent, tangent, 1)), sine = tangent * cosine;
      for (int k = 0; k <= i; k++) {
        const float entry = row[k];
        row[k] = k == j ? 0 : fmaf(-sine, gathered[k], cosine * entry);
        gathered[k] = fmaf(sine, entry, cosine * gathered[k]);
      }
    }
  }

  // It has no units, so its square does not overflow where that of W would.
  BJ_DEVICE float Slope(const Fit& fit, int i, int j) const { return fit.factor[Packed(i, j)] * shared_.scales[j]; }

  BJ_DEVICE void StartFeature(int c, int i) {
    const Form form = FormOf(c);
    Fit& fit = shared_.fits[c];
    float offset = 0;
    BJ_LOOP for (int j = 0; j <= i; j++) {
      offset = fmaf(fit.factor[Packed(i, j)], Residual(form, j), offset);
      float curvature = 0;
      for (int k = i; k < kFeatures; k++) curvature = fmaf(Slope(fit, k, i), Slope(fit, k, j), curvature);
      shared_.fittings[c].curvature[Packed(i, j)] = i == j ? fmaf(curvature, 4 * kEpsilon, curvature) : curvature;
    }
    fit.offsets[i] = offset;
    fit.mode[i] = 0;
    fit.at_mode[i] = Residual(form, i);
    // From a wide start, heavy-tailed noise gets the blame for an outlier, if it deserves it.
    shared_.fittings[c].sites[i] = {kRefinements > 0 ? 1e-4F : 1, 0};
  }

  BJ_DEVICE void Factor(int c) {
    const Fitting& fitting = shared_.fittings[c];
    Fit& fit = shared_.fits[c];
    const auto entry = [&](int i, int j) {
      const float curvature = fitting.curvature[Packed(i, j)];
      return i == j ? curvature + fitting.sites[i].precision : curvature;
    };
    fit.root.Factor(entry, ~0U);
    LogProduct determinant;
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
      fit.pivots[j] = 1 / fit.root.InversePivot(j);
      determinant.Times(Contains(used_, j) ? fit.pivots[j] : 1);
    }
    fit.log_peak = fmaf(float(__popc(used_)), *operands_.fitted_peak, determinant.Value());
  }

  BJ_DEVICE static float Whitened(const Fit& fit, const Features& residuals, int i) {
    float sum = 0;
    BJ_UNROLL for (int j = 0; j <= i; j++) sum = fmaf(fit.factor[Packed(i, j)], residuals[j], sum);
    return sum;
  }

  BJ_DEVICE void NewtonStep(int c) {
    Fit& fit = shared_.fits[c];
    Features step = {};
    BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
      const float whitened = Whitened(fit, fit.at_mode, i);
      BJ_UNROLL for (int j = 0; j <= i; j++) step[j] = fmaf(Slope(fit, i, j), whitened, step[j]);
    }
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
      const Site site = shared_.fittings[c].sites[j];
      step[j] = fmaf(-site.precision, fit.mode[j], site.shift) - step[j];
    }
    fit.root.Forward(step);
    fit.root.Backward(step);
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
      fit.mode[j] += Contains(used_, j) ? step[j] : 0;
      fit.at_mode[j] = fmaf(shared_.scales[j], step[j], fit.at_mode[j]);
    }
  }

  // An entry reads only those before it, so the last goes first.
  BJ_DEVICE void WhitenMode(int c) {
    Fit& fit = shared_.fits[c];
    BJ_UNROLL for (int i = kFeatures - 1; i >= 0; i--) fit.at_mode[i] = Whitened(fit, fit.at_mode, i);
  }

  BJ_DEVICE void RefineSite(int c, int j) {
    const Fit& fit = shared_.fits[c];
    Features column;
    BJ_UNROLL for (int i = 0; i < kFeatures; i++) column[i] = i == j;
    fit.root.Forward(column);
    Site& site = shared_.fittings[c].sites[j];
    site = Refine(site, fit.mode[j], SumOfSquares(column), shared_.df[j]);
  }

  // The first draw of a pair follows the noise, and the second a fit to the class. The classes share both.
  // Each draw has its own loop over the classes, or the compiler would keep a class's matrices in registers.
  BJ_DEVICE void WeighPair(int pair) {
    const Key key = Key{{operands_.keys[2 * row_], operands_.keys[2 * row_ + 1]}}.Split(pair / kChunkPairs);
    WeighNoiseDraw(key.Split(0), pair % kChunkPairs);
    WeighFittedDraw(key.Split(1), pair % kChunkPairs);
  }

  BJ_DEVICE void WeighNoiseDraw(Key key, int index) {
    Features u;
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
      const float noise = DrawNoise(key, index * kFeatures + j, kChunkPairs * kFeatures, shared_.df[j]);
      u[j] = Contains(used_, j) ? noise : 0;
    }
    const float log_noise = LogNoiseOf(u);
    BJ_LOOP for (int c = 0; c < kSlots; c++) {
      const Fit& fit = shared_.fits[c];
      Features white;
      BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
        const float step = u[i] - fit.mode[i];
        white[i] = fit.pivots[i] * step;
        BJ_UNROLL for (int j = 0; j < i; j++) white[j] = fmaf(fit.root.Below(i, j), step, white[j]);
      }
      shared_.weights.from_noise[c][threadIdx.x] =
          LogWeight(c, fit.offsets, u, log_noise, fit.log_peak + LogTails(white));
    }
  }

  BJ_DEVICE void WeighFittedDraw(Key key, int index) {
    Features white;
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
      const float tail = DrawStudent(key, j * kChunkPairs + index, kChunkPairs * kFeatures, kFittedDf);
      white[j] = Contains(used_, j) ? tail : 0;
    }
    const float log_tails = LogTails(white);
    BJ_LOOP for (int c = 0; c < kSlots; c++) {
      const Fit& fit = shared_.fits[c];
      Features steps, u;
      BJ_UNROLL for (int j = 0; j < kFeatures; j++) steps[j] = white[j];
      fit.root.Backward(steps);
      BJ_UNROLL for (int j = 0; j < kFeatures; j++) u[j] = fit.mode[j] + steps[j];
      shared_.weights.from_fit[c][threadIdx.x] =
          LogWeight(c, fit.at_mode, steps, LogNoiseOf(u), fit.log_peak + log_tails);
    }
  }

  BJ_DEVICE float LogNoiseOf(const Features& u) const {
    float sum = shared_.noise_peak;
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) sum += LogNoise(u[j], shared_.df[j]);
    return sum;
  }

  // The log-density of independent Student-t values, less its peak.
  BJ_DEVICE static float LogTails(const Features& white) {
    float product = 1;
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) product *= fmaf(white[j] * white[j], 1.F / kFittedDf, 1);
    return -(kFittedDf + 1) / 2.F * logf(product);
  }

  // The draw lies `u` from the point whose whitened residual is `origin`.
  BJ_DEVICE float LogWeight(int c, const Features& origin, const Features& u, float log_noise, float log_fitted) const {
    const Fit& fit = shared_.fits[c];
    Features steps, whitened;
    BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
      steps[i] = shared_.scales[i] * u[i];
      whitened[i] = origin[i];
      BJ_UNROLL for (int j = 0; j <= i; j++) whitened[i] = fmaf(fit.factor[Packed(i, j)], steps[j], whitened[i]);
    }
    const float log_both = fmaxf(log_noise, log_fitted) + log1pf(expf(-fabsf(log_noise - log_fitted)));
    return log_noise + LogDensity(FormOf(c).fields, fit.class_peak, SumOfSquares(whitened), __popc(used_)) - log_both;
  }

  BJ_DEVICE float Unit(int c) const { return shared_.scale[c] == -Infinity() ? 0 : shared_.scale[c]; }

  BJ_DEVICE void RaiseScale(int c, int count) {
    const Weights& weights = shared_.weights;
    const float before = shared_.scale[c];
    float scale = before;
    for (int i = 0; i < count; i++) scale = fmaxf(scale, fmaxf(weights.from_noise[c][i], weights.from_fit[c][i]));
    shared_.scale[c] = scale;
    shared_.rescale[c] = expf(before - Unit(c));
  }

  // `from_noise` gets the sum of a pair's weights, and `from_fit` that of their squares.
  BJ_DEVICE void Exponentiate() {
    BJ_LOOP for (int c = 0; c < kSlots; c++) {
      float &first = shared_.weights.from_noise[c][threadIdx.x], &second = shared_.weights.from_fit[c][threadIdx.x];
      const float a = expf(first - Unit(c)), b = expf(second - Unit(c));
      first = a + b;
      second = fmaf(a, a, b * b);
    }
  }

  BJ_DEVICE void AddWeights(int count) {
    const Weights& weights = shared_.weights;
    BJ_SPREAD(c, kSlots) {
      float total = 0, squares = 0;
      for (int i = 0; i < count; i++) {
        total += weights.from_noise[c][i];
        squares += weights.from_fit[c][i];
      }
      shared_.total[c] = fmaf(shared_.total[c], shared_.rescale[c], total);
      if constexpr (has::squares) {
        shared_.squares[c] = fmaf(shared_.squares[c], shared_.rescale[c] * shared_.rescale[c], squares);
      }
    }
    BJ_SPREAD(at, has::products ? kSlots * kSlots : 0) {
      const int c = at / kSlots, other = at % kSlots;
      float sum = 0;
      for (int i = 0; i < count; i++) sum = fmaf(weights.from_noise[c][i], weights.from_noise[other][i], sum);
      shared_.errors[at] = fmaf(shared_.errors[at], shared_.rescale[c] * shared_.rescale[other], sum);
    }
    // Every round starts with the first batch.
    static_assert(kThreads % kBatches == 0 || kPairs <= kThreads);
    BJ_SPREAD(at, has::batches ? kSlots * kBatches : 0) {
      float sum = 0;
      for (int i = at % kBatches; i < count; i += kBatches) sum += weights.from_noise[at / kBatches][i];
      shared_.errors[at] = fmaf(shared_.errors[at], shared_.rescale[at / kBatches], sum);
    }
  }

  const Operands& operands_;
  SharedMemory& shared_;
  const long long row_;
  int group_, second_group_ = 1;
  // The features that the model uses and the row shows.
  FeatureSet used_;
};

extern "C" __global__ void __launch_bounds__(kThreads) bayes_jax_kernel(const Operands operands) {
  __shared__ SharedMemory shared;
  Sampler sampler(operands, shared);
  sampler.Start();
  sampler.FitProposals();
  sampler.Sample();
  sampler.Write();
}
