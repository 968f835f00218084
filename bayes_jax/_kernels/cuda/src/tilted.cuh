// Two Gaussians, and the Gaussian `p₀^β p₁^(1-β)` between them. `cpu/src/tilted.h` explains the method.
//
// One thread's registers cannot hold two factors, so a team of threads takes each pair. A member has one column of
// the stack, and later one row of a factor. The last member has the residuals. All of a block's threads must make
// the same calls, because the methods have barriers.
#pragma once

#include "basics.cuh"

constexpr int kMembers = kFeatures + 1, kTriangle = Packed(kFeatures, 0);
// The threads that are left over make one more team, whose results are not used.
constexpr int kTeams = kThreads / kMembers, kSlots = (kThreads + kMembers - 1) / kMembers;

struct Reflection {
  float vector[kFeatures], pivot, inverse, spill;
};

struct TeamMemory {
  float light[kTriangle], heavy[kTriangle], root[kTriangle];
  // The inverses of R's diagonal, and the residuals that go with its rows.
  float inverses[kFeatures], residuals[kFeatures];
  // A point less each class's mean, and those differences whitened. It is the origin, and then the tilted mean.
  float from_light[kFeatures], from_heavy[kFeatures], white_light[kFeatures], white_heavy[kFeatures];
  // The steps take turns, so that each needs one barrier.
  Reflection reflections[2];
  float terms[kMembers];
};

struct Bend {
  float slope, curvature;
};

class Tilted {
 public:
  BJ_DEVICE explicit Tilted(TeamMemory* slots)
      : member_(int(threadIdx.x) % kMembers), shared_(slots[int(threadIdx.x) / kMembers]) {}

  // Returns k, which is NaN unless both classes are valid. The methods below work at this β.
  BJ_DEVICE float Factor(const Operands& operands, long long pair, float beta) {
    is_swapped_ = beta > 0.5F;
    weight_ = is_swapped_ ? 1 - beta : beta;
    const float complement = 1 - weight_, root_odds = sqrtf(weight_ / complement);
    Load(operands, operands.index[2 * pair + is_swapped_], operands.index[2 * pair + !is_swapped_], root_odds);
    Whiten();
    float rest[kFeatures], term = 0;
    BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
      rest[i] = root_odds * (!HasFeature()  ? shared_.white_light[i]
                             : i >= member_ ? shared_.light[Packed(i, member_)]
                                            : 0);
    }
    BJ_UNROLL for (int j = kFeatures - 1; j >= 0; j--) {
      if (member_ == j) term = Publish(rest, j);
      __syncthreads();
      if (member_ < j || !HasFeature()) Reflect(rest, j);
    }
    if (HasFeature()) {
      const float ratio = fabsf(shared_.light[Packed(member_, member_)] / shared_.heavy[Packed(member_, member_)]);
      log_ratio_ = logf(ratio);
      term = NanUnless(IsFinite(log_ratio_), fmaf(-weight_, log_ratio_, logf(term * sqrtf(complement))));
    } else {
      BJ_UNROLL for (int i = 0; i < kFeatures; i++) term = fmaf(rest[i], rest[i], term);
      term *= complement / 2;
    }
    const float k = Total(term);
    return weight_ == 0 ? 0 * k : k;
  }

  // The first derivative of k in β, and minus the second.
  BJ_DEVICE Bend Derivatives() {
    FindMean();
    const float inflation = 1 / (1 - weight_);
    float row[kFeatures], spread = 0, pull = 0;
    SolveRow(shared_.light, row);
    const float slope = Slope(row);
    // The solved rows take the place of the heavy factor, which `Factor` loads again.
    float* solved = shared_.heavy;
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
      if (HasFeature() && j <= member_) solved[Packed(member_, j)] = row[j];
    }
    __syncthreads();
    BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
      float product = 0;
      BJ_UNROLL for (int j = 0; j <= i; j++) product = fmaf(row[j], solved[Packed(i, j)], product);
      const float entry = fmaf(product, inflation, i == member_ ? -1.0F : 0.0F);
      spread = fmaf(entry, entry, spread);
      if (i >= member_) pull = fmaf(solved[Packed(i, member_)], shared_.white_light[i], pull);
    }
    return {slope, Total(HasFeature() ? fmaf(pull * inflation, pull, spread / 2) : 0) * inflation * inflation};
  }

  BJ_DEVICE bool IsLight(int side) const { return side == int(is_swapped_); }

  // Adds the gradient of `cotangent * k` in one class of the pair to this member's row and mean.
  // For the light class, it returns the derivative of k in β.
  BJ_DEVICE float AddGradient(int side, float cotangent, float (&of_row)[kFeatures], float& of_mean) {
    FindMean();
    const bool is_light = IsLight(side);
    const float* factor = is_light ? shared_.light : shared_.heavy;
    float row[kFeatures];
    SolveRow(factor, row);
    if (HasFeature() && cotangent != 0) of_mean += (is_light ? cotangent : -cotangent) * LightMeanGradient();
    const float slope = Slope(row);
    if (!HasFeature() || cotangent == 0) return slope;
    const float share = cotangent * (is_light ? weight_ : 1 - weight_), of_solved = share / (1 - weight_);
    const float of_from = share * (is_light ? shared_.white_light : shared_.white_heavy)[member_];
    const float of_diagonal = share / factor[Packed(member_, member_)];
    const float* from = is_light ? shared_.from_light : shared_.from_heavy;
    BJ_UNROLL for (int j = 0; j < kFeatures; j++) {
      BJ_UNROLL for (int i = 0; i < j; i++) row[j] = fmaf(-row[i], shared_.root[Packed(j, i)], row[j]);
      row[j] *= shared_.inverses[j];
      const float entry = fmaf(of_solved, row[j], of_from * from[j]) - (j == member_ ? of_diagonal : 0);
      of_row[j] += j <= member_ ? entry : 0;
    }
    return slope;
  }

  BJ_DEVICE int Member() const { return member_; }
  BJ_DEVICE bool HasFeature() const { return member_ < kFeatures; }

 private:
  // Every member gets the same sum, added in the same order.
  BJ_DEVICE float Total(float term) {
    shared_.terms[member_] = term;
    __syncthreads();
    float total = 0;
    BJ_UNROLL for (int i = 0; i < kMembers; i++) total += shared_.terms[i];
    __syncthreads();
    return total;
  }

  BJ_DEVICE void Load(const Operands& operands, long long light, long long heavy, float root_odds) {
    // A slower member may still be reading the last pair.
    __syncthreads();
    if (HasFeature()) {
      const float* of_light = operands.factors + light * kFeatures * kFeatures + member_;
      const float* of_heavy = operands.factors + heavy * kFeatures * kFeatures + member_;
      for (int i = member_; i < kFeatures; i++) {
        shared_.light[Packed(i, member_)] = of_light[i * kFeatures];
        shared_.heavy[Packed(i, member_)] = of_heavy[i * kFeatures];
      }
      const int diagonal = Packed(member_, member_);
      light_is_narrower_ = fabsf(shared_.light[diagonal] * root_odds) > fabsf(shared_.heavy[diagonal]);
      const float gap = operands.means[light * kFeatures + member_] - operands.means[heavy * kFeatures + member_];
      shared_.from_heavy[member_] = light_is_narrower_ ? gap : 0;
      shared_.from_light[member_] = shared_.from_heavy[member_] - gap;
    }
    __syncthreads();
  }

  BJ_DEVICE void Whiten() {
    if (HasFeature()) {
      float of_light = 0, of_heavy = 0;
      for (int j = 0; j <= member_; j++) {
        of_light = fmaf(shared_.light[Packed(member_, j)], shared_.from_light[j], of_light);
        of_heavy = fmaf(shared_.heavy[Packed(member_, j)], shared_.from_heavy[j], of_heavy);
      }
      shared_.white_light[member_] = of_light;
      shared_.white_heavy[member_] = of_heavy;
    }
    __syncthreads();
  }

  // Makes the reflection that moves column j into row j of R. Returns how much longer that is than its pivot.
  BJ_DEVICE float Publish(const float (&rest)[kFeatures], int j) {
    Reflection& reflection = shared_.reflections[j % 2];
    // In this unit, a power of two, the squares neither overflow nor underflow.
    const float heavy = shared_.heavy[Packed(j, j)];
    const unsigned exponent = Min(__float_as_uint(fmaxf(fabsf(heavy), fabsf(rest[j]))) >> 23, 253U);
    const float unit = __uint_as_float((254 - exponent) << 23), pivot = heavy * unit;
    float squared = pivot * pivot;
    BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
      if (i < j) continue;
      const float scaled = reflection.vector[i] = rest[i] * unit;
      squared = fmaf(scaled, scaled, squared);
    }
    const float diagonal = pivot < 0 ? -sqrtf(squared) : sqrtf(squared), inverse = 1 / diagonal;
    reflection.pivot = pivot;
    reflection.inverse = inverse;
    reflection.spill = -1 / (pivot + diagonal);
    shared_.inverses[j] = inverse * unit;
    return diagonal / pivot;
  }

  BJ_DEVICE void Reflect(float (&rest)[kFeatures], int j) {
    const Reflection& reflection = shared_.reflections[j % 2];
    const float top = HasFeature() ? shared_.heavy[Packed(j, member_)] : shared_.white_heavy[j];
    float sum = reflection.pivot * top;
    BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
      if (i >= j) sum = fmaf(reflection.vector[i], rest[i], sum);
    }
    const float reflected = sum * reflection.inverse, spilled = (top + reflected) * reflection.spill;
    (HasFeature() ? shared_.root[Packed(j, member_)] : shared_.residuals[j]) = reflected;
    BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
      if (i >= j) rest[i] = fmaf(reflection.vector[i], spilled, rest[i]);
    }
  }

  BJ_DEVICE void FindMean() {
    if (!HasFeature()) {
      float shift[kFeatures];
      BJ_UNROLL for (int i = 0; i < kFeatures; i++) {
        float sum = shared_.residuals[i];
        BJ_UNROLL for (int j = 0; j < i; j++) sum = fmaf(shared_.root[Packed(i, j)], shift[j], sum);
        shift[i] = -sum * shared_.inverses[i];
        shared_.from_light[i] += shift[i];
        shared_.from_heavy[i] += shift[i];
      }
    }
    __syncthreads();
    Whiten();
  }

  // This member's row of `factor` R⁻¹.
  BJ_DEVICE void SolveRow(const float* factor, float (&row)[kFeatures]) const {
    BJ_UNROLL for (int j = kFeatures - 1; j >= 0; j--) {
      float sum = HasFeature() && j <= member_ ? factor[Packed(member_, j)] : 0;
      BJ_UNROLL for (int i = kFeatures - 1; i > j; i--) sum = fmaf(-row[i], shared_.root[Packed(i, j)], sum);
      row[j] = sum * shared_.inverses[j];
    }
  }

  // `row` is the solved one of the light class.
  BJ_DEVICE float Slope(const float (&row)[kFeatures]) {
    float term = 0;
    if (HasFeature()) {
      const float inflation = 1 / (1 - weight_), light = shared_.white_light[member_],
                  heavy = shared_.white_heavy[member_];
      BJ_UNROLL for (int j = 0; j < kFeatures; j++) term = fmaf(row[j], row[j], term);
      term = fmaf(light - heavy, light + heavy, fmaf(term, inflation, -1) * inflation) / 2 - log_ratio_;
    }
    const float slope = Total(term);
    return is_swapped_ ? -slope : slope;
  }

  // The heavy class's is the opposite. The wider class gives it to more digits.
  BJ_DEVICE float LightMeanGradient() const {
    const float* factor = light_is_narrower_ ? shared_.heavy : shared_.light;
    const float* white = light_is_narrower_ ? shared_.white_heavy : shared_.white_light;
    float sum = 0;
    for (int i = member_; i < kFeatures; i++) sum = fmaf(factor[Packed(i, member_)], white[i], sum);
    return sum * (light_is_narrower_ ? 1 - weight_ : -weight_);
  }

  int member_;
  TeamMemory& shared_;
  float weight_ = 0;
  bool is_swapped_ = false;
  // These two belong to this member's feature.
  float log_ratio_ = 0;
  bool light_is_narrower_ = false;
};
