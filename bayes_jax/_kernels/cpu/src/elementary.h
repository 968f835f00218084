// The exponential and the logarithm in every lane, to about one unit in the last place.
#pragma once

#include "lanes.h"

namespace bayes_jax {

template <class T>
constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
// Adding this rounds a small number to a whole one, which then stands in the lowest bits of the sum.
template <class T>
constexpr T kRounder = T(1.5) * T(int64_t{1} << kMantissaBits<T>);
// ln 2 in two parts, of which the first has so few digits that its multiples are exact.
template <class T>
constexpr T kLn2High = sizeof(T) == 4 ? T(0.693359375) : T(0.6931471803691238);
template <class T>
constexpr T kLn2Low = sizeof(T) == 4 ? T(-2.1219444005469057e-4) : T(1.9082149292705877e-10);

constexpr double InverseFactorial(int n) { return n < 2 ? 1 : InverseFactorial(n - 1) / n; }

template <int kPower, class L>
BJ_INLINE L ExpSeries(const L& r) {
  using T = typename L::Scalar;
  constexpr T kCoefficient = T(InverseFactorial(kPower));
  if constexpr (kPower == (sizeof(T) == 4 ? 7 : 13)) {
    return kCoefficient;
  } else {
    return MultiplyAdd(ExpSeries<kPower + 1>(r), r, kCoefficient);
  }
}

// `x` must be 0 or less. A result below the normal numbers is 0, and so is that for NaN.
template <class T, int N>
BJ_INLINE Lanes<T, N> ExpOfNegative(const Lanes<T, N>& x) {
  using L = Lanes<T, N>;
  constexpr T kLowest = sizeof(T) == 4 ? T(-87.336) : T(-708.396);
  const L clipped = Max(x, kLowest);
  const L rounded = MultiplyAdd(clipped, T(1.4426950408889634), kRounder<T>);
  const L power = rounded - kRounder<T>;
  const L rest = MultiplyAdd(power, -kLn2Low<T>, MultiplyAdd(power, -kLn2High<T>, clipped));
  L scale;
  BJ_UNROLL for (int i = 0; i < N; i++) {
    const Bits<T> whole = (Bits<T>)rounded.v[i] - (Bits<T>)L(kRounder<T>).v[i];
    scale.v[i] = (Vector<T>)((whole + (std::numeric_limits<T>::max_exponent - 1)) << kMantissaBits<T>);
  }
  return Where(x > kLowest, ExpSeries<0>(rest) * scale, T(0));
}

// The whole part of log2 x, for an `x` with no sign. For 0 it is below that of every normal number.
template <class T, int N>
BJ_INLINE Lanes<T, N> ExponentOf(const Lanes<T, N>& x) {
  const auto rounder = (Bits<T>)Lanes<T, N>(kRounder<T>).v[0];
  Lanes<T, N> biased;
  BJ_UNROLL for (int i = 0; i < N; i++) biased.v[i] = (Vector<T>)(((Bits<T>)x.v[i] >> kMantissaBits<T>)+rounder);
  return biased - (kRounder<T> + T(std::numeric_limits<T>::max_exponent - 1));
}

// The exponent must be whole, and the result a normal number.
template <class T, int N>
BJ_INLINE Lanes<T, N> PowerOfTwo(const Lanes<T, N>& exponent) {
  const auto rounder = (Bits<T>)Lanes<T, N>(kRounder<T>).v[0];
  Lanes<T, N> power = exponent + (kRounder<T> + T(std::numeric_limits<T>::max_exponent - 1));
  BJ_UNROLL for (int i = 0; i < N; i++) power.v[i] = (Vector<T>)(((Bits<T>)power.v[i] - rounder) << kMantissaBits<T>);
  return power;
}

// A product of positive numbers, held as `mantissa * 2^exponent` so that it neither overflows nor underflows.
template <class L>
class Product {
  using T = typename L::Scalar;

 public:
  // A factor that is not a positive normal number leaves an arbitrary value.
  BJ_INLINE void Times(const L& factor) {
    mantissa_ = mantissa_ * factor;
    const auto least = (Bits<T>)L(T(0.7071067811865476)).v[0], rounder = (Bits<T>)L(kRounder<T>).v[0];
    const L magnitude = Abs(mantissa_);
    BJ_UNROLL for (int i = 0; i < L::kRows / kWidth<T>; i++) {
      const Bits<T> offset = (Bits<T>)magnitude.v[i] - least;
      mantissa_.v[i] = (Vector<T>)((offset & ((int64_t{1} << kMantissaBits<T>)-1)) + least);
      exponent_.v[i] += (Vector<T>)((offset >> kMantissaBits<T>)+rounder) - kRounder<T>;
    }
  }

  // The mantissa lies between √½ and √2, where ln m = 2 atanh((m - 1) / (m + 1)) converges quickly.
  BJ_INLINE L Log() const {
    constexpr int kTerms = sizeof(T) == 4 ? 4 : 10;
    const L excess = mantissa_ - T(1), s = excess / (mantissa_ + T(1)), square = s * s;
    L series = T(0);
    BJ_UNROLL for (int k = kTerms; k > 0; k--) series = MultiplyAdd(series, square, T(2) / T(2 * k + 1));
    const L log_mantissa = MultiplyAdd(s, MultiplyAdd(series, square, -excess), excess);
    return MultiplyAdd(exponent_, kLn2High<T>, MultiplyAdd(exponent_, kLn2Low<T>, log_mantissa));
  }

 private:
  L mantissa_ = T(1);
  L exponent_ = T(0);
};

// `x` must be positive, infinite or NaN.
template <class L>
BJ_INLINE L Log(const L& x) {
  Product<L> product;
  product.Times(x);
  return Where(IsFinite(x), product.Log(), x);
}

// The second term puts back what rounding took off `1 + x`.
template <class L>
BJ_INLINE L Log1p(const L& x) {
  using T = typename L::Scalar;
  const L sum = x + T(1);
  return Log(sum) + Where(IsFinite(sum), (x - (sum - T(1))) / sum, T(0));
}

}  // namespace bayes_jax
