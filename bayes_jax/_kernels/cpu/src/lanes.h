// Arithmetic with one row in each SIMD lane. This is the only file that knows of instruction sets.
//
// Every lane goes through the same operations, and the compiler may not fuse any by itself. So a row's result
// does not depend on its neighbors, or on its place in the batch.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#ifdef __SANITIZE_ADDRESS__
// Inlined and unrolled, the instrumented code would take a quarter of an hour to compile.
#define BJ_INLINE inline
#define BJ_LAMBDA
#define BJ_UNROLL
#else
#define BJ_INLINE inline __attribute__((always_inline))
#define BJ_LAMBDA __attribute__((always_inline))
#define BJ_UNROLL _Pragma("GCC unroll 16")
#endif

namespace bayes_jax {

// Calls `step(i)` for i from 0 to N - 1, each as a constant. Arrays that only constants index can stay in registers.
template <class Step, int... I>
BJ_INLINE void Unrolled(Step step, std::integer_sequence<int, I...> /*indices*/) {
  (step(std::integral_constant<int, I>()), ...);
}

template <int N, class Step>
BJ_INLINE void Unrolled(Step step) {
  Unrolled(step, std::make_integer_sequence<int, N>());
}

// A tile has as many vectors as leave registers for six sums of each.
#ifdef __AVX512F__
constexpr int kVectorBytes = 64, kTileVectors = 4;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kTileVectors = 2;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kTileVectors = 4;
#elif defined(BJ_WIDE_PLAIN)
// Plain code with the tiles of AVX-512, so that any machine can test their edges.
constexpr int kVectorBytes = 64, kTileVectors = 4;
#else
constexpr int kVectorBytes = 16, kTileVectors = 2;
#endif

template <class T>
struct Simd {
  using Int = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  typedef T Vector __attribute__((vector_size(kVectorBytes)));  // NOLINT(modernize-use-using)
  typedef Int Bits __attribute__((vector_size(kVectorBytes)));  // NOLINT(modernize-use-using)
};

template <class T>
using Vector = typename Simd<T>::Vector;
template <class T>
using Bits = typename Simd<T>::Bits;
template <class T>
constexpr int kWidth = kVectorBytes / sizeof(T);

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
constexpr T kNan = std::numeric_limits<T>::quiet_NaN();
template <class T>
constexpr T kEpsilon = std::numeric_limits<T>::epsilon();

template <class T>
BJ_INLINE Vector<T> Load(const T* from) {
  Vector<T> loaded;
  std::memcpy(&loaded, from, sizeof loaded);
  return loaded;
}

template <class T>
BJ_INLINE void Store(Vector<T> value, T* to) {
  std::memcpy(to, &value, sizeof value);
}

#ifdef __AVX512F__
BJ_INLINE Vector<float> Fma(Vector<float> a, Vector<float> b, Vector<float> c) { return _mm512_fmadd_ps(a, b, c); }
BJ_INLINE Vector<double> Fma(Vector<double> a, Vector<double> b, Vector<double> c) { return _mm512_fmadd_pd(a, b, c); }
BJ_INLINE Vector<float> Sqrt(Vector<float> a) { return _mm512_maskz_sqrt_ps(0xffff, a); }
BJ_INLINE Vector<double> Sqrt(Vector<double> a) { return _mm512_maskz_sqrt_pd(0xff, a); }
#elif defined(__AVX2__)
BJ_INLINE Vector<float> Fma(Vector<float> a, Vector<float> b, Vector<float> c) { return _mm256_fmadd_ps(a, b, c); }
BJ_INLINE Vector<double> Fma(Vector<double> a, Vector<double> b, Vector<double> c) { return _mm256_fmadd_pd(a, b, c); }
BJ_INLINE Vector<float> Sqrt(Vector<float> a) { return _mm256_sqrt_ps(a); }
BJ_INLINE Vector<double> Sqrt(Vector<double> a) { return _mm256_sqrt_pd(a); }
#elif defined(__aarch64__)
BJ_INLINE Vector<float> Fma(Vector<float> a, Vector<float> b, Vector<float> c) { return vfmaq_f32(c, a, b); }
BJ_INLINE Vector<double> Fma(Vector<double> a, Vector<double> b, Vector<double> c) { return vfmaq_f64(c, a, b); }
BJ_INLINE Vector<float> Sqrt(Vector<float> a) { return vsqrtq_f32(a); }
BJ_INLINE Vector<double> Sqrt(Vector<double> a) { return vsqrtq_f64(a); }
#else
BJ_INLINE Vector<float> Fma(Vector<float> a, Vector<float> b, Vector<float> c) { return a * b + c; }
BJ_INLINE Vector<double> Fma(Vector<double> a, Vector<double> b, Vector<double> c) { return a * b + c; }
template <class V>
BJ_INLINE V Sqrt(V a) {
  for (size_t lane = 0; lane < sizeof a / sizeof a[0]; lane++) a[lane] = std::sqrt(a[lane]);
  return a;
}
#endif

// With few registers, GCC would rather load a vector again for each product that it is part of.
template <class V>
BJ_INLINE V InRegister(V value) {
#ifdef __AVX2__
  asm("" : "+v"(value));
#endif
  return value;
}

// Lane i of the result is `from[places[i]]`. Separate loads beat the gather instructions of many processors.
template <class T, int... I>
BJ_INLINE Vector<T> LoadEach(const T* from, const int32_t* places, std::integer_sequence<int, I...> /*lanes*/) {
  return Vector<T>{from[places[I]]...};
}

template <class T>
BJ_INLINE Vector<T> LoadEach(const T* from, const int32_t* places) {
  return LoadEach(from, places, std::make_integer_sequence<int, kWidth<T>>());
}

// A vector is made of pieces of 16 bytes. Shuffles within a piece are the cheapest.
template <class T>
constexpr int kPieceWidth = 16 / sizeof(T);
constexpr int kPieces = kVectorBytes / 16;

// Piece p of the result comes from `address(p)`.
template <class T, class Address>
BJ_INLINE Vector<T> LoadPieces(Address address) {
#ifdef __AVX2__
  const auto piece = [&](int p) BJ_LAMBDA { return _mm_loadu_ps(reinterpret_cast<const float*>(address(p))); };
  const auto pair = [&](int p) BJ_LAMBDA { return _mm256_set_m128(piece(p + 1), piece(p)); };
#ifdef __AVX512F__
  return (Vector<T>)_mm512_insertf32x8(_mm512_castps256_ps512(pair(0)), pair(2), 1);
#else
  return (Vector<T>)pair(0);
#endif
#else
  Vector<T> loaded;
  for (int p = 0; p < kPieces; p++) std::memcpy(reinterpret_cast<T*>(&loaded) + p * kPieceWidth<T>, address(p), 16);
  return loaded;
#endif
}

// Lane i of the result is lane Pick::At(i) of `a` and `b` side by side.
template <class T, class Pick, int... I>
BJ_INLINE Vector<T> Shuffle(Vector<T> a, Vector<T> b, std::integer_sequence<int, I...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::At(I)...);
#else
  return __builtin_shuffle(a, b, Bits<T>{Pick::At(I)...});
#endif
}

template <class T, class Pick>
BJ_INLINE Vector<T> Shuffle(Vector<T> a, Vector<T> b) {
  return Shuffle<T, Pick>(a, b, std::make_integer_sequence<int, kWidth<T>>());
}

// The body sets `result.v[i]` for each vector.
#define BJ_EACH(Result, expression)                               \
  Result result;                                                  \
  BJ_UNROLL for (int i = 0; i < N; i++) result.v[i] = expression; \
  return result

// One truth value for each row.
template <class T, int N>
struct Mask {
  Bits<T> v[N];

  Mask() = default;
  BJ_INLINE Mask(const Mask& other) { *this = other; }
  BJ_INLINE Mask& operator=(const Mask& other) {  // NOLINT(bugprone-unhandled-self-assignment)
    BJ_UNROLL for (int i = 0; i < N; i++) v[i] = other.v[i];
    return *this;
  }

  friend BJ_INLINE Mask operator&(const Mask& a, const Mask& b) { BJ_EACH(Mask, a.v[i] & b.v[i]); }
  friend BJ_INLINE Mask operator|(const Mask& a, const Mask& b) { BJ_EACH(Mask, a.v[i] | b.v[i]); }
  friend BJ_INLINE Mask operator!(const Mask& a) { BJ_EACH(Mask, ~a.v[i]); }
  friend BJ_INLINE bool All(const Mask& a) {
    Bits<T> all = a.v[0];
    BJ_UNROLL for (int i = 1; i < N; i++) all &= a.v[i];
    typename Simd<T>::Int holds = -1;
    for (int lane = 0; lane < kWidth<T>; lane++) holds &= all[lane];
    return holds != 0;
  }
};

// One number for each row of N vectors. A plain number converts to the same in every lane.
template <class T, int N = kTileVectors>
struct Lanes {
  using Scalar = T;
  static constexpr int kVectors = N;
  using Flags = Mask<T, N>;
  static constexpr int kRows = N * kWidth<T>;

  Vector<T> v[N];

  Lanes() = default;
  // GCC would copy the whole struct in small pieces, through integer registers.
  BJ_INLINE Lanes(const Lanes& other) { *this = other; }
  BJ_INLINE Lanes& operator=(const Lanes& other) {  // NOLINT(bugprone-unhandled-self-assignment)
    BJ_UNROLL for (int i = 0; i < N; i++) v[i] = other.v[i];
    return *this;
  }
  BJ_INLINE Lanes(T value) {  // NOLINT(google-explicit-constructor)
    BJ_UNROLL for (int i = 0; i < N; i++) v[i] = value - Vector<T>{};
  }

  BJ_INLINE T& operator[](int row) { return reinterpret_cast<T*>(v)[row]; }
  BJ_INLINE T operator[](int row) const { return reinterpret_cast<const T*>(v)[row]; }

  friend BJ_INLINE Lanes operator-(const Lanes& a) { BJ_EACH(Lanes, -a.v[i]); }
  friend BJ_INLINE Lanes operator+(const Lanes& a, const Lanes& b) { BJ_EACH(Lanes, a.v[i] + b.v[i]); }
  friend BJ_INLINE Lanes operator-(const Lanes& a, const Lanes& b) { BJ_EACH(Lanes, a.v[i] - b.v[i]); }
  friend BJ_INLINE Lanes operator*(const Lanes& a, const Lanes& b) { BJ_EACH(Lanes, a.v[i] * b.v[i]); }
  friend BJ_INLINE Lanes operator/(const Lanes& a, const Lanes& b) { BJ_EACH(Lanes, a.v[i] / b.v[i]); }
  friend BJ_INLINE Flags operator<(const Lanes& a, const Lanes& b) { BJ_EACH(Flags, (Bits<T>)(a.v[i] < b.v[i])); }
  friend BJ_INLINE Flags operator<=(const Lanes& a, const Lanes& b) { BJ_EACH(Flags, (Bits<T>)(a.v[i] <= b.v[i])); }
  friend BJ_INLINE Flags operator==(const Lanes& a, const Lanes& b) { BJ_EACH(Flags, (Bits<T>)(a.v[i] == b.v[i])); }
  friend BJ_INLINE Flags operator>(const Lanes& a, const Lanes& b) { return b < a; }
  friend BJ_INLINE Flags operator>=(const Lanes& a, const Lanes& b) { return b <= a; }

  friend BJ_INLINE Lanes Where(const Flags& mask, const Lanes& a, const Lanes& b) {
    BJ_EACH(Lanes, mask.v[i] ? a.v[i] : b.v[i]);
  }
  // These two give `b` if either is NaN.
  friend BJ_INLINE Lanes Max(const Lanes& a, const Lanes& b) { BJ_EACH(Lanes, a.v[i] > b.v[i] ? a.v[i] : b.v[i]); }
  friend BJ_INLINE Lanes Min(const Lanes& a, const Lanes& b) { BJ_EACH(Lanes, a.v[i] < b.v[i] ? a.v[i] : b.v[i]); }
  friend BJ_INLINE Lanes MultiplyAdd(const Lanes& a, const Lanes& b, const Lanes& c) {
    BJ_EACH(Lanes, Fma(a.v[i], b.v[i], c.v[i]));
  }
  friend BJ_INLINE Lanes SquareRoot(const Lanes& a) { BJ_EACH(Lanes, Sqrt(a.v[i])); }
  friend BJ_INLINE Lanes Abs(const Lanes& a) {
    BJ_EACH(Lanes, (Vector<T>)((Bits<T>)a.v[i] & std::numeric_limits<typename Simd<T>::Int>::max()));
  }
  // The larger of two values with no sign. Their bits are compared as integers, so NaN is largest of all.
  friend BJ_INLINE Lanes MaxMagnitude(const Lanes& a, const Lanes& b) {
    BJ_EACH(Lanes, (Vector<T>)((Bits<T>)a.v[i] > (Bits<T>)b.v[i] ? (Bits<T>)a.v[i] : (Bits<T>)b.v[i]));
  }
  friend BJ_INLINE Flags IsNumber(const Lanes& a) { return a == a; }  // NOLINT(misc-redundant-expression)
  friend BJ_INLINE Flags IsFinite(const Lanes& a) { return Abs(a) < kInfinity<T>; }
  friend BJ_INLINE Lanes NanUnless(const Flags& mask, const Lanes& a) { return Where(mask, a, kNan<T>); }
};

}  // namespace bayes_jax
