// The sums over rows under each form, which serve both a gradient and a step of EM. `form_sums.py` defines them.
#pragma once

#include "forms.h"
#include "task_sums.h"

namespace bayes_jax {

// A task sums for `count` forms. Tied ones share their matrices.
struct FormParts {
  template <class T>
  FormParts(const Call& call, const Forms<T>& forms, int64_t count, TaskSums<T>& sums)
      : whitened(call.Has("whitened")),
        tied(forms.tied),
        stack(tied ? 1 : count),
        counts(sums.Declare(call, "counts", 1, 1, count)),
        deviations(sums.Declare(call, "deviations", count, 1, forms.features)),
        products(sums.Declare(call, "products", stack, forms.dense ? forms.features : 1, forms.features)) {}

  MomentTotals Moments(double* totals, int64_t place) const {
    return {deviations.In(totals, place), products.In(totals, tied ? 0 : place)};
  }

  // Whether the deviations are multiplied by the form's factor.
  bool whitened;
  bool tied;
  int64_t stack;
  SumPart counts, deviations, products;
};

// Adds `W' vector` to `totals`, for a lower triangular or a diagonal W.
template <class T, class L>
__attribute__((noinline)) void AddTransposedProduct(const T* factor, bool dense, int64_t size, const L* vector,
                                                    L* totals) {
  if (!dense) {
    for (int64_t j = 0; j < size; j++) totals[j] = MultiplyAdd(vector[j], factor[j], totals[j]);
    return;
  }
  NoPrefetch ahead;
  ForEachBlock(size, [&](auto height, int64_t first) BJ_LAMBDA {
    constexpr int kHeight = height;
    L sums[kHeight];
    SumColumns(Strided<T>{factor + first * size, 1, size}, first, size - first, vector + first, sums, ahead);
    Unrolled<kHeight>([&](auto b) BJ_LAMBDA { totals[first + b] = totals[first + b] + sums[b]; });
  });
}

// Turns the lower triangle of `Σ z z'` into that of `Σ z r'`, where `z = W r`. That spares each row its second side.
template <class T>
void ColorRightSide(const T* factor, int64_t size, T* products) {
  // The transpose is solved for in the upper triangle, so that the work runs along rows.
  for (int64_t j = 0; j < size; j++) {
    T* row = products + j * size;
    for (int64_t i = j; i < size; i++) row[i] = products[i * size + j];
    for (int64_t p = 0; p < j; p++) {
      const T entry = factor[j * size + p], *above = products + p * size;
      for (int64_t i = j; i < size; i++) row[i] -= entry * above[i];
    }
    const T inverse = 1 / factor[j * size + j];
    for (int64_t i = j; i < size; i++) products[i * size + j] = row[i] *= inverse;
  }
}

// One thread's sums over a group of whole, exact rows.
template <class T>
class WholeSums {
  using L = Lanes<T>;

 public:
  WholeSums(int64_t size, bool dense, bool with_slopes)
      : x(kGroupTiles, size),
        slopes(with_slopes ? kGroupTiles : 0, size),
        size_(size),
        dense_(dense),
        with_slopes_(with_slopes),
        values_(dense ? kGroupTiles : 0, size),
        weighted_(dense ? kGroupTiles : 0, size) {}

  // A mean in two parts. The factor is null if the deviations are not whitened, and then no weight is negative.
  struct Origin {
    const T *high, *low, *factor;
  };

  // A dense form's whitened residuals may be given, if they are known. They are both sides of its products.
  void Add(Origin origin, Column<L> weights, int64_t tiles, MomentTotals totals, const Tiles<L>* whitened = nullptr) {
    if (dense_ && !origin.factor) return AddResiduals(origin, weights, tiles, totals);
    if (dense_) return AddDense(origin, weights, tiles, totals, whitened);
    if (with_slopes_) return AddDiagonal<true>(origin, weights, tiles, totals);
    AddDiagonal<false>(origin, weights, tiles, totals);
  }

  // The caller fills in the rows.
  Tiles<L> x;
  // Each call of `Add` adds `W' W (x - mean)` times the weights.
  Tiles<L> slopes;

 private:
  __attribute__((noinline)) void AddDense(Origin origin, Column<L> weights, int64_t tiles, MomentTotals totals,
                                          const Tiles<L>* whitened) {
    const int64_t size = size_;
    for (int64_t tile = 0; !whitened && tile < tiles; tile++) {
      const L* from = x[tile];
      L* residuals = weighted_[0];
      for (int64_t j = 0; j < size; j++) residuals[j] = (from[j] - origin.high[j]) - origin.low[j];
      Multiply(Strided<T>{origin.factor, size, 1}, size, size, residuals, values_[tile], true);
    }
    const Tiles<L>& values = whitened ? *whitened : values_;
    AddMoments(weights, values, values, weighted_, tiles, size, true, totals);
    for (int64_t tile = 0; with_slopes_ && tile < tiles; tile++) {
      AddTransposedProduct(origin.factor, true, size, weighted_[tile], slopes[tile]);
    }
  }

  // The residuals times the roots of the weights serve as both sides of the products.
  __attribute__((noinline)) void AddResiduals(Origin origin, Column<L> weights, int64_t tiles, MomentTotals totals) {
    L roots[kGroupTiles];
    for (int64_t tile = 0; tile < tiles; tile++) roots[tile] = SquareRoot(weights[tile]);
    const L* from = x[0];
    L* to = values_[0];
    const int64_t last = size_ - 1, stride = x.stride();
    AddTerms<L>(tiles, size_, totals.first, [=, &roots](int64_t tile, int64_t j) BJ_LAMBDA {
      const int64_t at = tile * stride + j, feature = std::min(j, last);
      const L root = roots[tile], value = ((from[at] - origin.high[feature]) - origin.low[feature]) * root;
      to[at] = value;
      return value * root;
    });
    AddProducts(values_, values_, tiles, size_, size_, Products::kTriangle, totals.second);
  }

  // Each value is used only twice, so nothing is stored on the way. Whitened squares cannot overflow in any unit.
  template <bool kWithSlopes>
  __attribute__((noinline)) void AddDiagonal(Origin origin, Column<L> weights, int64_t tiles, MomentTotals totals) {
    for (int64_t first = 0; first < size_; first += kSummedColumns) {
      Vector<T> sums[kSummedColumns] = {}, squares[kSummedColumns] = {};
      T factors[kSummedColumns];
      Unrolled<kSummedColumns / 2>([&](auto half) BJ_LAMBDA {
        Lanes<T, 1> high[2], shift[2], factor[2];
        Unrolled<2>([&](auto b) BJ_LAMBDA {
          const int64_t j = std::min(first + 2 * half + b, size_ - 1);
          const T value = factors[2 * half + b] = origin.factor ? origin.factor[j] : T(1);
          high[b] = origin.high[j];
          shift[b] = -origin.low[j] * value;
          factor[b] = value;
        });
        for (int64_t tile = 0; tile < tiles; tile++) {
          const L* from = x[tile] + first + 2 * half;
          Unrolled<kTileVectors>([&](auto v) BJ_LAMBDA {
            const Vector<T> weight = weights[tile].v[v];
            Unrolled<2>([&](auto b) BJ_LAMBDA {
              const Vector<T> whitened = Fma(from[b].v[v] - high[b].v[0], factor[b].v[0], shift[b].v[0]);
              const Vector<T> weighted = whitened * weight;
              sums[2 * half + b] += weighted;
              squares[2 * half + b] = Fma(weighted, whitened, squares[2 * half + b]);
              if constexpr (kWithSlopes) {
                Vector<T>& slope = slopes[tile][first + 2 * half + b].v[v];
                slope = Fma(weighted, factor[b].v[0], slope);
              }
            });
          });
        }
      });
      if (totals.first) AddLanes<T>(sums, totals.first + first);
      if (!totals.second) continue;
      double found[kSummedColumns] = {};
      AddLanes<T>(squares, found);
      for (int b = 0; b < kSummedColumns; b++) totals.second[first + b] += found[b] / factors[b];
    }
  }

  const int64_t size_;
  const bool dense_, with_slopes_;
  Tiles<L> values_, weighted_;
};

}  // namespace bayes_jax
