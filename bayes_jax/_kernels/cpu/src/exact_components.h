// `component_moments` of whole, exact rows.
#pragma once

#include "components.h"
#include "distances.h"

namespace bayes_jax {

template <class T, class Distances>
class ExactComponents : public Forms<T> {
  using L = Lanes<T>;
  using V = Lanes<T, 1>;
  // A square block of products with this side stays in registers.
  static constexpr int kSide = kTileVectors == 4 ? 4 : 3;
  // The deviations of a group of tiles take about this much of the first cache.
  static constexpr int64_t kGroupBytes = 1 << 14, kMaxTiles = 8;

 public:
  explicit ExactComponents(const Call& call) : Forms<T>(call, false) {}

  void Prepare(const Members& members) {
    for (const auto& own : members) distances_.emplace_back(*this, own);
  }

  // What each row adds to an entry of the scatter, beyond the workers' sums.
  double LeftOut(int64_t /*form*/, int64_t /*entry*/) const { return 0; }

  class Worker {
   public:
    Worker(const ExactComponents& forms, const SortedRows& rows)
        : forms_(forms),
          rows_(rows),
          reader_(forms.x(), rows),
          size_(forms.features),
          stride_(InWholePieces<T>(size_)),
          width_((size_ + kSide - 1) / kSide * kSide),
          tiles_(std::clamp<int64_t>(kGroupBytes / (size_ * sizeof(L)), 2, kMaxTiles)),
          each_(SumsPerComponent(forms)),
          x_(tiles_ * stride_),
          residuals_(size_),
          roots_(tiles_ * forms.components),
          deviations_(tiles_ * kTileVectors * width_),
          sums_(forms.components * each_) {
      std::fill_n(deviations_.data(), tiles_ * kTileVectors * width_, V(T(0)));
    }

    // Writes the members' sums, and returns the log-likelihood.
    double Sum(const SortedRows::Segment& segment, const std::vector<int64_t>& members, double* sums) {
      const auto count = int64_t(members.size());
      std::fill_n(sums_.data(), count * each_, V(T(0)));
      L log_likelihood = T(0);
      for (int64_t start = segment.start; start < segment.end;) {
        int64_t tiles = 0;
        for (; tiles < tiles_ && start < segment.end; tiles++, start += L::kRows) {
          log_likelihood = log_likelihood + Share(segment, start, members, tiles);
        }
        for (int64_t m = 0; m < count; m++) Add(members[m], m, tiles);
      }
      for (int64_t i = 0; i < count * each_; i++) sums[i] = SumOfLanes(sums_[i]);
      return SumOfLanes(log_likelihood);
    }

   private:
    // Reads a tile into its place in the group, and shares its rows out among the members.
    L Share(const SortedRows::Segment& segment, int64_t start, const std::vector<int64_t>& members, int64_t tile) {
      L *x = x_.data() + tile * stride_, *scores = roots_.data() + tile * forms_.components;
      reader_.Read(start, segment.end, x);
      const L nan_if_bad = NanIfUnusable(x, size_);
      forms_.ZeroUnused(x);
      forms_.distances_[segment.owner].Measure(x, residuals_.data(), scores, Prefetcher(x, 0));
      const T normalizer = T(forms_.num_used) * T(kLogSqrt2Pi);
      for (size_t m = 0; m < members.size(); m++) {
        const T peak = forms_.log_proportions[members[m]] + forms_.WholeLogDet(members[m]) - normalizer;
        scores[m] = MultiplyAdd(scores[m], T(-0.5), peak) + nan_if_bad;
      }
      return ToRootsOfShares(scores, int64_t(members.size()), rows_.TileWeights<T>(start, segment.end));
    }

    __attribute__((noinline)) void Add(int64_t form, int64_t member, int64_t tiles) {
      const int64_t size = size_, width = width_;
      const bool dense = forms_.dense;
      const T *high = forms_.high + form * size, *low = forms_.low + form * size;
      V *sums = sums_.data() + member * each_, *products = sums + 1 + size;
      for (int64_t tile = 0; tile < tiles; tile++) {
        const L roots = roots_[tile * forms_.components + member], *x = x_.data() + tile * stride_;
        V* to = deviations_.data() + tile * kTileVectors * width;
        AddProducts(roots, roots, sums[0]);
        for (int64_t j = 0; j < size; j++) {
          const L deviations = ((x[j] - high[j]) - low[j]) * roots;
          AddProducts(deviations, roots, sums[1 + j]);
          if (dense) {
            BJ_UNROLL for (int v = 0; v < kTileVectors; v++) to[v * width + j].v[0] = deviations.v[v];
          } else {
            AddProducts(deviations, deviations, products[j]);
          }
        }
      }
      for (int64_t i = 0; dense && i < size; i += kSide) {
        for (int64_t j = 0; j < i; j += kSide) AddBlock<false>(i, j, tiles * kTileVectors, products);
        AddBlock<true>(i, i, tiles * kTileVectors, products);
      }
    }

    static BJ_INLINE void AddProducts(const L& a, const L& b, V& sum) {
      Vector<T> total = sum.v[0];
      BJ_UNROLL for (int v = 0; v < kTileVectors; v++) total = Fma(a.v[v], b.v[v], total);
      sum.v[0] = total;
    }

    template <bool kOnDiagonal>
    BJ_INLINE void AddBlock(int64_t top, int64_t left, int64_t vectors, V* triangle) const {
      const auto each_entry = [](auto step) BJ_LAMBDA {
        Unrolled<kSide>(
            [&](auto i) BJ_LAMBDA { Unrolled<kOnDiagonal ? i + 1 : kSide>([&](auto j) BJ_LAMBDA { step(i, j); }); });
      };
      V block[kSide][kSide];
      each_entry([&](auto i, auto j) BJ_LAMBDA { block[i][j] = T(0); });
      const int64_t width = width_;
      for (const V *row = deviations_.data(), *end = row + vectors * width; row < end; row += width) {
        each_entry([&](auto i, auto j)
                       BJ_LAMBDA { block[i][j] = MultiplyAdd(row[top + i], row[left + j], block[i][j]); });
      }
      each_entry([&](auto i, auto j) BJ_LAMBDA {
        if (top + i >= size_) return;
        V& sum = triangle[(top + i) * (top + i + 1) / 2 + left + j];
        sum = sum + block[i][j];
      });
    }

    const ExactComponents& forms_;
    const SortedRows& rows_;
    SortedReader<T> reader_;
    const int64_t size_, stride_, width_, tiles_, each_;
    Scratch<L> x_, residuals_, roots_;
    // Each vector of rows has `width_` deviations, times the roots of its shares. Those past the features are 0.
    Scratch<V> deviations_, sums_;
  };

 private:
  std::vector<Distances> distances_;
};

}  // namespace bayes_jax
