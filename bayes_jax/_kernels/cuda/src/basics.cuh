// What every kernel uses. `program.py` writes the size of the launch before this file, and the other constants and
// the `Operands` after it.
//
// NVRTC has no standard library, so nothing here includes one. The compiler may not fuse any product by itself,
// which keeps equal classes tied, and lets a CPU repeat the arithmetic in the tests.
#pragma once

#define BJ_DEVICE __device__ __forceinline__

// An array stays in registers only if every index is known when it is compiled, so its loops are unrolled.
#ifdef __CUDACC__
#define BJ_UNROLL _Pragma("unroll")
#define BJ_LOOP _Pragma("unroll 1")
#define BJ_PRAGMA(text) _Pragma(#text)
#define BJ_UNROLL_BY(count) BJ_PRAGMA(unroll(count))
#else
#define BJ_UNROLL_BY(count)
#define BJ_UNROLL
#define BJ_LOOP
#endif

// The threads of a block share out the values of `at`.
#define BJ_SPREAD(at, count) for (int at = int(threadIdx.x); at < (count); at += kThreads)

// Every card of its kind can give a block this much shared memory. At most 48 KiB of it may be static.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr int kBlockSharedBytes = 64 * 1024;
#else
constexpr int kBlockSharedBytes = 99 * 1024;
#endif
constexpr int kSharedBytes =
    kBlockSharedBytes - kDynamicSharedBytes < 48 * 1024 ? kBlockSharedBytes - kDynamicSharedBytes : 48 * 1024;
constexpr int kLanes = 32;
constexpr unsigned kAllLanes = ~0U;
constexpr float kEpsilon = 1.1920929e-7F;
constexpr float kLn2 = 0.69314718F;
// Values near the largest float often stand for "no data", and spoil their row.
constexpr float kLargestUsable = 3.40282347e38F * kEpsilon;

// A scorer that reads only some columns of longer rows hides these two with its own. See `blocks.cuh`.
constexpr int kRowLength = 0;
__device__ const int kColumnOf[] = {0};

template <class T>
__host__ __device__ constexpr T Min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
__host__ __device__ constexpr T Max(T a, T b) {
  return a > b ? a : b;
}

__host__ __device__ constexpr int RoundUp(int count, int step) { return (count + step - 1) / step * step; }

template <bool kIsFirst, class First, class Second>
struct Either {
  using Type = First;
};

template <class First, class Second>
struct Either<false, First, Second> {
  using Type = Second;
};

// The place of an entry in a lower triangle that is stored row by row.
__host__ __device__ constexpr int Packed(int i, int j) { return i * (i + 1) / 2 + j; }

BJ_DEVICE float Infinity() { return __uint_as_float(0x7f800000U); }
BJ_DEVICE float Nan() { return __uint_as_float(0x7fc00000U); }
BJ_DEVICE bool IsNumber(float value) { return value == value; }
BJ_DEVICE bool IsFinite(float value) { return fabsf(value) < Infinity(); }
BJ_DEVICE bool IsUsable(float value) { return fabsf(value) < kLargestUsable; }
BJ_DEVICE float NanUnless(bool holds, float value) { return holds ? value : Nan(); }
BJ_DEVICE float PowerOfTwo(int exponent) { return __uint_as_float(unsigned(127 + exponent) << 23); }

struct Bfloat16 {
  unsigned short bits;
};

struct Float16 {
  unsigned short bits;
};

template <class T>
BJ_DEVICE float Widen(T value) {
  return static_cast<float>(value);
}

BJ_DEVICE float Widen(Bfloat16 value) { return __uint_as_float(unsigned{value.bits} << 16); }

BJ_DEVICE float Widen(Float16 value) {
  const unsigned rest = value.bits & 0x7fffU, rebias = rest >= 0x7c00U ? 0x70000000U : 0x38000000U;
  const float magnitude = rest < 0x400U ? float(rest) * 0x1p-24F : __uint_as_float((rest << 13) + rebias);
  return value.bits & 0x8000U ? -magnitude : magnitude;
}

// Neighboring values, which one instruction loads.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T at[kCount];
};

using Quad = Vector<float, 4>;

// Four values from a multiple of four on, in a row of `kWidth`. Only `count` lie within it, and the others are 0.
template <int kWidth, class Value>
BJ_DEVICE Quad ReadFour(const Value* first, int count) {
  constexpr int kAtOnce = Min(kWidth & -kWidth, Min<int>(4, 16 / sizeof(Value)));
  using Piece = Vector<Value, kAtOnce>;
  Quad values;
  BJ_UNROLL for (int j = 0; j < 4; j += kAtOnce) {
    const Piece piece = j < count ? *reinterpret_cast<const Piece*>(first + j) : Piece{};
    BJ_UNROLL for (int i = 0; i < kAtOnce; i++) values.at[j + i] = Widen(piece.at[i]);
  }
  return values;
}

#ifdef __CUDACC__
extern __shared__ Quad dynamic_shared[];
#endif

// The shared memory that the launch asks for, which may go beyond `kSharedBytes`.
template <class T>
BJ_DEVICE T& DynamicShared() {
  static_assert(sizeof(T) <= kDynamicSharedBytes);
  return *reinterpret_cast<T*>(dynamic_shared);
}

BJ_DEVICE int Lane() { return int(threadIdx.x % kLanes); }

// Floats that start on a 16-byte boundary, so that the compiler loads them four at a time.
struct Floats {
  const Quad* quads;

  BJ_DEVICE static Floats At(const float* first) { return {reinterpret_cast<const Quad*>(first)}; }
  BJ_DEVICE float operator[](int index) const { return quads[index / 4].at[index % 4]; }
  // `packing.py` pads each section of a record to a multiple of four.
  BJ_DEVICE Floats After(int count) const { return {quads + RoundUp(count, 4) / 4}; }
};

// The logarithm of a product of positive numbers, with the exponents added apart so that nothing overflows.
class LogProduct {
 public:
  BJ_DEVICE void Times(float factor) {
    const unsigned bits = __float_as_uint(factor);
    are_normal_ &= bits - 0x00800000U < 0x7f000000U;
    exponent_ += int(bits >> 23) - 127;
    mantissa_ *= __uint_as_float((bits & 0x007fffffU) | 0x3f800000U);
  }
  // It is NaN if a factor was 0, infinite or NaN.
  BJ_DEVICE float Value() const { return NanUnless(are_normal_, fmaf(float(exponent_), kLn2, logf(mantissa_))); }

 private:
  float mantissa_ = 1;
  int exponent_ = 0;
  bool are_normal_ = true;
};

// The largest of some logarithms and the sum of their exponentials, found in one pass.
struct LogSum {
  float largest = -Infinity(), second = -Infinity();
  // The sum of all terms but the largest, in units of that.
  float others = 0;
  // The first term that was the largest.
  int place = 0;
  bool has_nan = false;

  BJ_DEVICE void Add(int index, float term) {
    const bool leads = term > largest;
    const float ratio = term == -Infinity() ? 0 : expf(-fabsf(term - largest));
    others = leads ? fmaf(others, ratio, ratio) : others + ratio;
    second = leads ? largest : fmaxf(second, term);
    place = leads ? index : place;
    largest = leads ? term : largest;
    has_nan |= !IsNumber(term);
  }
  BJ_DEVICE float Top() const { return NanUnless(!has_nan, largest); }
  BJ_DEVICE float Total() const { return 1 + others; }
  BJ_DEVICE float Value() const { return Top() + log1pf(others); }
};
