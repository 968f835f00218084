// The noise shapes of `sampling/shapes.py` in every lane: their draws, and the Gaussians that stand in for them.
#pragma once

#include <array>

#include "elementary.h"

namespace bayes_jax::sampling {

enum class Family : uint8_t { kGaussian, kLaplace, kUniform, kStudent };

constexpr double kPi = 3.141592653589793;

// `x` must be a positive normal number.
template <class L>
BJ_INLINE L LogOfNormal(const L& x) {
  Product<L> product;
  product.Times(x);
  return product.Log();
}

// `e^x` must be a normal number.
template <class L>
BJ_INLINE L Expm1(const L& x) {
  using T = typename L::Scalar;
  const L power = MultiplyAdd(x, T(1.4426950408889634), kRounder<T>) - kRounder<T>, scale = PowerOfTwo(power);
  const L rest = MultiplyAdd(power, -kLn2Low<T>, MultiplyAdd(power, -kLn2High<T>, x));
  return MultiplyAdd(ExpSeries<1>(rest), rest * scale, scale - T(1));
}

// The cosine of 0 to 1 whole turns. It is the sine of an angle that is a quarter turn at most.
template <class L>
BJ_INLINE L CosineOfTurns(const L& turns) {
  using T = typename L::Scalar;
  constexpr int kTerms = sizeof(T) == 4 ? 6 : 11;
  const L angle = (Abs(turns - T(0.5)) - T(0.25)) * T(2 * kPi), square = angle * angle;
  L series;
  Unrolled<kTerms>([&](auto done) BJ_LAMBDA {
    constexpr int kTerm = kTerms - 1 - done;
    constexpr T kCoefficient = T(InverseFactorial(2 * kTerm + 1) * (kTerm % 2 ? -1 : 1));
    series = done == 0 ? L(kCoefficient) : MultiplyAdd(series, square, kCoefficient);
  });
  return series * angle;
}

// `√2 erf⁻¹(x)`. Divided by x, it is so smooth in `ln(4 - ln(1 - x²))` that one Chebyshev series covers every float.
template <class T>
class NormalQuantile {
 public:
  NormalQuantile() {
    for (int node = 0; node < kTerms; node++) {
      const double angle = kPi * (node + 0.5) / kTerms;
      const double log_rest = kShift - std::exp(middle_ + std::cos(angle) / inverse_reach_);
      const double x = std::sqrt(-std::expm1(log_rest)), ratio = Bisect(std::exp(log_rest) / (1 + x)) / x;
      for (int k = 0; k < kTerms; k++) coefficients_[k] += ratio * std::cos(k * angle) * (k ? 2 : 1) / kTerms;
    }
  }

  template <class L>
  BJ_INLINE L operator()(const L& x) const {
    const L log_rest = LogOfNormal((T(1) - x) * (T(1) + x));
    const L place = (LogOfNormal(T(kShift) - log_rest) - middle_) * inverse_reach_, twice = place + place;
    L sum = T(0), before = T(0);
    BJ_UNROLL for (int k = kTerms - 1; k > 0; k--) {
      before = std::exchange(sum, MultiplyAdd(twice, sum, T(coefficients_[k]) - before));
    }
    return MultiplyAdd(place, sum, T(coefficients_[0]) - before) * x;
  }

 private:
  static constexpr int kTerms = sizeof(T) == 4 ? 16 : 44;
  static constexpr double kShift = 4;

  // The number of standard deviations beyond which both tails hold this much.
  static double Bisect(double tails) {
    double found = 0;
    for (int digit = 3; digit > -60; digit--) {
      const double next = found + std::ldexp(1, digit);
      if (std::erfc(next / std::sqrt(2)) > tails) found = next;
    }
    return found;
  }

  T middle_ = T(std::log(kShift * (kShift - std::log(kEpsilon<T>))) / 2);
  T inverse_reach_ = T(1 / (middle_ - std::log(kShift)));
  std::array<double, kTerms> coefficients_ = {};
};

// From a uniform draw in [0, 1) to one strictly between -1 and 1.
template <class L>
BJ_INLINE L Inside(const L& uniform) {
  using T = typename L::Scalar;
  return MultiplyAdd(uniform, T(2), kEpsilon<T> / 2 - 1);
}

template <class L>
BJ_INLINE L LaplaceDraw(const L& uniform) {
  using T = typename L::Scalar;
  const L inside = Inside(uniform), log_rest = LogOfNormal(T(1) - Abs(inside));
  return Where(inside < T(0), -log_rest, log_rest);
}

// The factor `exp(shift u - precision u² / 2)` stands in for one feature's noise.
template <class L>
struct Site {
  L precision, shift;
};

// Expectation propagation: match the moments of the rest of the posterior, cut to the box.
template <class L>
Site<L> RefineUniform(const Site<L>& site, const L& mean, const L& variance) {
  using T = typename L::Scalar;
  constexpr int kPoints = 24, kMiddle = kPoints / 2;
  const L whole = T(1) / variance, precision = Max(whole - site.precision, T(1e-6) * whole);
  const L pull = mean * site.precision - site.shift, mode = Min(Max(mean + pull / precision, T(-1)), T(1));
  const L slope = MultiplyAdd(mean - mode, precision, pull);
  const L reach = Min(T(4.5) / SquareRoot(precision), T(10) / Abs(slope));
  const L low = Max(T(-1) - mode, -reach), spacing = (Min(T(1) - mode, reach) - low) * (T(1) / kPoints);
  const L middle = MultiplyAdd(spacing, T(kMiddle + 0.5), low);
  // On an even grid, the ratio of neighboring Gaussian weights changes by a constant factor.
  const L bend = precision * spacing * spacing, factor = T(1) + Expm1(-bend);
  L up = T(1) + Expm1(MultiplyAdd(spacing, slope - precision * middle, bend * T(-0.5))), down = factor / up;
  L weights[kPoints + 1], total = T(0), offset = T(0), spread = T(0);
  weights[kMiddle] = T(1);
  for (int k = 1; k <= kMiddle; k++) {
    weights[kMiddle + k] = weights[kMiddle + k - 1] * std::exchange(up, up * factor);
    weights[kMiddle - k] = weights[kMiddle - k + 1] * std::exchange(down, down * factor);
  }
  Unrolled<kPoints>([&](auto k) BJ_LAMBDA {
    total = total + weights[k];
    offset = MultiplyAdd(weights[k], T(k - kMiddle), offset);
  });
  offset = offset / total;
  Unrolled<kPoints>([&](auto k) BJ_LAMBDA {
    const L distance = T(k - kMiddle) - offset;
    spread = MultiplyAdd(weights[k] * distance, distance, spread);
  });
  const L refined = Max(total / (spread * spacing * spacing) - precision, T(1e-3));
  const L step = MultiplyAdd(offset, spacing, middle);
  return {refined, refined * (mode + step) + precision * step - slope};
}

// A better stand-in, given the posterior moments that the last one led to.
template <class L>
BJ_INLINE Site<L> Refine(Family family, const Site<L>& site, const L& mean, const L& variance, const L& df) {
  using T = typename L::Scalar;
  if (family == Family::kUniform) return RefineUniform(site, mean, variance);
  const L square = MultiplyAdd(mean, mean, variance);
  if (family == Family::kLaplace) return {T(1) / SquareRoot(T(1) + square), site.shift};
  return {(df + T(1)) / (df + T(1) + square), site.shift};
}

}  // namespace bayes_jax::sampling
