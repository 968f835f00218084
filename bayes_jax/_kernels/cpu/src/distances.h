// `|W (x - mean)|²` for each chosen form. The parameters are packed in the order of their use, to be read as one
// stream.
//
// A mean has a high and a low part. The rows are centered on the first, and the second is whitened in advance.
#pragma once

#include <numeric>

#include "forms.h"

namespace bayes_jax {

inline std::vector<int64_t> AllForms(int64_t count) {
  std::vector<int64_t> all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

// W is lower triangular. It goes in bands of rows, whose sums stay in registers, and no zero is multiplied.
template <class T>
class TriangularDistances {
  using L = Lanes<T>;

 public:
  TriangularDistances(const Forms<T>& forms, const std::vector<int64_t>& chosen)
      : forms_(int64_t(chosen.size())), size_(forms.features), packed_(forms_ * size_ * (size_ + 5) / 2) {
    T* to = packed_.data();
    for (const int64_t k : chosen) {
      const T *factor = forms.Factor(k), *high = forms.high + k * size_, *low = forms.low + k * size_;
      for (int64_t first = 0, end = (size_ - 1) % kBlock + 1; first < size_; first = end, end += kBlock) {
        for (int64_t i = first; i < end; i++) *to++ = -std::inner_product(low, low + i + 1, factor + i * size_, T(0));
        for (int64_t j = 0; j < end; j++) {
          if (j >= first) *to++ = high[j];
          for (int64_t i = std::max(first, j); i < end; i++) *to++ = factor[i * size_ + j];
        }
      }
    }
  }

  int64_t Steps() const { return forms_ * size_; }

  // `residuals` has room for a value of each feature.
  void Measure(const L* x, L* residuals, L* squared, Prefetcher ahead) const {
    MeasureAll<false>(x, residuals, squared, ahead, nullptr);
  }

  // Also writes each form's whitened residuals to its place.
  void MeasureAndKeep(const L* x, L* residuals, L* squared, Prefetcher ahead, L* const* places) const {
    MeasureAll<true>(x, residuals, squared, ahead, places);
  }

 private:
  template <bool kKeep>
  BJ_INLINE void MeasureAll(const L* x, L* residuals, L* squared, Prefetcher ahead, L* const* places) const {
    Unrolled<kBlock>([&](auto short_by) BJ_LAMBDA {
      if ((size_ + short_by) % kBlock == 0) MeasureEach<kBlock - short_by, kKeep>(x, residuals, squared, ahead, places);
    });
  }

  template <int kFirstHeight, bool kKeep>
  __attribute__((noinline)) void MeasureEach(const L* x, L* residuals, L* squared, Prefetcher ahead,
                                             L* const* places) const {
    const T* from = packed_.data();
    const int64_t size = size_;
    for (const L* end = squared + forms_; squared < end; squared++) {
      L total = T(0), *kept = kKeep ? *places++ : nullptr;
      AddBand<kFirstHeight, kKeep>(from, 0, x, residuals, total, ahead, kept);
      // The total waits in memory, since the sums of a band take all the registers.
      *squared = total;
      for (int64_t first = kFirstHeight; first < size; first += kBlock)
        AddBand<kBlock, kKeep>(from, first, x, residuals, *squared, ahead, kept);
    }
  }

  template <int kHeight, bool kKeep>
  static BJ_INLINE void AddBand(const T*& from, int64_t first, const L* x, L* residuals, L& total, Prefetcher& ahead,
                                L* kept) {
    L sums[kHeight];
    Unrolled<kHeight>([&](auto b) BJ_LAMBDA { sums[b] = *from++; });
    for (int64_t j = 0; j < first; j++) {
      const L residual = residuals[j];
      Unrolled<kHeight>([&](auto b) BJ_LAMBDA { sums[b] = MultiplyAdd(*from++, residual, sums[b]); });
    }
    Unrolled<kHeight>([&](auto k) BJ_LAMBDA {
      const L residual = x[first + k] - *from++;
      residuals[first + k] = residual;
      ahead.Step();
      Unrolled<kHeight - k>([&](auto b) BJ_LAMBDA { sums[k + b] = MultiplyAdd(*from++, residual, sums[k + b]); });
    });
    if constexpr (kKeep) Unrolled<kHeight>([&](auto b) BJ_LAMBDA { kept[first + b] = sums[b]; });
    L sum = total;
    Unrolled<kHeight>([&](auto b) BJ_LAMBDA { sum = MultiplyAdd(sums[b], sums[b], sum); });
    total = sum;
  }

  int64_t forms_, size_;
  Scratch<T> packed_;
};

// W is diagonal. Expanding the square into two products would cancel for narrow classes.
//
// Forms that all lie near one center share the subtraction of it, which leaves two operations for each of three.
template <class T>
class DiagonalDistances {
  using L = Lanes<T>;
  // This many forms share each load of a feature, and their sums do not wait for each other.
  static constexpr int kGroup = 4;
  // Within this many deviations of the center, a residual's rounding is that of a row a little farther out.
  static constexpr T kMaxOffset = 8;
  // A longer sum would lose digits.
  static constexpr int64_t kTerms = 2 * kPanel;

 public:
  DiagonalDistances(const Forms<T>& forms, const std::vector<int64_t>& chosen)
      : forms_(int64_t(chosen.size())),
        size_(forms.features),
        center_(CommonCenter(forms, chosen)),
        packed_((center_.empty() ? 3 : 2) * forms_ * size_) {
    T* to = packed_.data();
    ForEachBlock<kGroup>(forms_, [&](int count, int64_t first) {
      for (int64_t j = 0; j < size_; j++) {
        for (int64_t k = first; k < first + count; k++) {
          const T factor = forms.Factor(chosen[k])[j], high = forms.high[chosen[k] * size_ + j],
                  low = forms.low[chosen[k] * size_ + j];
          *to++ = factor;
          *to++ = -factor * (center_.empty() ? low : (high - center_[j]) + low);
          if (center_.empty()) *to++ = high;
        }
      }
    });
  }

  int64_t Steps() const { return (center_.empty() ? (forms_ + kGroup - 1) / kGroup : 1) * size_; }

  void Measure(const L* x, L* residuals, L* squared, Prefetcher ahead) const {
    if (center_.empty()) return MeasureEach<false>(x, squared, ahead);
    for (int64_t j = 0; j < size_; j++) residuals[j] = x[j] - center_[j];
    MeasureEach<true>(residuals, squared, ahead);
  }

 private:
  // It is empty if there is none, or too few forms to gain by one.
  static std::vector<T> CommonCenter(const Forms<T>& forms, const std::vector<int64_t>& chosen) {
    const int64_t size = forms.features;
    if (chosen.size() < 2 * size_t{kGroup}) return {};
    std::vector<T> center(size);
    for (const int64_t k : chosen) {
      for (int64_t j = 0; j < size; j++) center[j] += forms.high[k * size + j] / T(chosen.size());
    }
    for (const int64_t k : chosen) {
      const T *high = forms.high + k * size, *factor = forms.Factor(k);
      int32_t is_near = 1;
      for (int64_t j = 0; j < size; j++) is_near &= int32_t(std::abs((high[j] - center[j]) * factor[j]) <= kMaxOffset);
      if (!is_near) return {};
    }
    return center;
  }

  template <bool kCentered>
  __attribute__((noinline)) void MeasureEach(const L* x, L* squared, Prefetcher ahead) const {
    const T* from = packed_.data();
    const int64_t size = size_;
    ForEachBlock<kGroup>(forms_, [&](auto count, int64_t first) BJ_LAMBDA {
      constexpr int kCount = count;
      for (int64_t start = 0; start < size; start += kTerms) {
        L sums[kCount];
        Unrolled<kCount>([&](auto k) BJ_LAMBDA { sums[k] = T(0); });
        for (int64_t j = start, end = std::min(size, start + kTerms); j < end; j++) {
          const L value = x[j];
          if (!kCentered || first == 0) ahead.Step();
          Unrolled<kCount>([&](auto k) BJ_LAMBDA {
            const L whitened = MultiplyAdd(kCentered ? value : value - from[2], from[0], from[1]);
            sums[k] = MultiplyAdd(whitened, whitened, sums[k]);
            from += kCentered ? 2 : 3;
          });
        }
        Unrolled<kCount>([&](auto k)
                             BJ_LAMBDA { squared[first + k] = start ? squared[first + k] + sums[k] : sums[k]; });
      }
    });
  }

  int64_t forms_, size_;
  std::vector<T> center_;
  Scratch<T> packed_;
};

}  // namespace bayes_jax
