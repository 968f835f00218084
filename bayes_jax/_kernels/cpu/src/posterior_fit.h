// A Gaussian that resembles a class's posterior of a row's noise `u`, with one such row and class in each lane.
// `sampling/posterior_fit.py` explains the steps.
#pragma once

#include "cholesky.h"
#include "noisy_rows.h"
#include "products.h"

namespace bayes_jax::sampling {

// What the draws need of one fit, side by side. Its matrices are in the order in which `ForEachProduct` reads them.
//
// With the precision `L L'`, the draw `u` has the whitened residual `offsets + slopes u`, and is `L' (u - mode) / √df`
// in the units of the fit. Upper triangles and their origins take the features backward, which makes them lower ones.
struct FitLayout {
  FitLayout(int64_t features, int64_t entries)
      : whitening(entries),
        coloring(2 * entries),
        offsets(3 * entries),
        at_mode(offsets + features),
        white_center(at_mode + features),
        mode(white_center + features),
        gradient(mode + features),
        bends(gradient + features),
        least(bends + features),
        can_expand(least + 1),
        log_peak(can_expand + 1),
        log_det(log_peak + 1),
        size(log_det + 1) {}

  int64_t slopes = 0, whitening, coloring, offsets, at_mode, white_center, mode;
  // A `step` from the mode has the squared distance `least + |L' step|² + Σ step (gradient + bends step)`. That saves
  // a product, where `can_expand` is not 0.
  int64_t gradient, bends, least, can_expand;
  int64_t log_peak, log_det, size;
};

template <class T>
class PosteriorFitter {
  using V = Pair<T>;

 public:
  static constexpr int64_t kLanes = V::kRows;

  explicit PosteriorFitter(const NoisyRows<T>& given)
      : given_(given),
        layout_(given.features, given.entries),
        size_(given.features),
        form_(InWholePieces<T>(2 * given.features + given.entries)),
        x_(size_),
        scales_(size_),
        df_(size_),
        counts_(size_),
        curvature_(given.entries),
        residuals_(size_),
        step_(size_),
        work_(size_),
        sites_(size_),
        cholesky_(given.dense ? size_ : 0),
        found_(layout_.size),
        factor_(&form_[2 * size_]),
        slopes_(&found_[layout_.slopes]),
        inverse_(&found_[layout_.coloring]),
        mode_(&found_[layout_.mode]) {
    OrderEntries();
  }

  // Each fit is written in whole tiles.
  int64_t Stride() const { return int64_t(order_.size()); }

  // Takes the classes from `first_class` on in turn, `classes` of them for each row from `first_row` on.
  void Fit(int64_t first_row, int64_t first_class, int64_t classes, int64_t count, T* fits) {
    for (int64_t first = 0; first < count; first += kLanes) {
      V forms;
      for (int lane = 0; lane < kLanes; lane++) {
        const int64_t place = std::min(first + lane, count - 1);
        forms[lane] = T(first_class + place % classes);
        ReadRow(first_row + place / classes, lane);
      }
      given_.forms.Gather(forms, form_.data());
      FitLanes();
      Write(std::min(kLanes, count - first), fits + first * Stride());
    }
  }

 private:
  // This keeps the factorization alive where the classes are far narrower than the noise.
  static constexpr T kJitter = 4 * kEpsilon<T>;
  // An expansion needs so many features to save time, and loses about a digit at this mean inflation.
  static constexpr int64_t kLeastExpanded = 6;
  static constexpr T kMostInflation = 8;

  void OrderEntries() {
    const int64_t features = given_.features, last = features - 1;
    for (const int64_t matrix : {layout_.slopes, layout_.whitening, layout_.coloring}) {
      const auto add = [&](int64_t i, int64_t j) {
        if (matrix != layout_.slopes) i = last - std::exchange(j, last - i);
        order_.push_back(matrix + (given_.dense ? Packed(i, j) : i));
      };
      for (int64_t first = 0, end = last % kBlock + 1; first < features; first = std::exchange(end, end + kBlock)) {
        for (int64_t j = given_.dense ? 0 : first; j < end; j++) {
          for (int64_t i = std::max(first, j); i < (given_.dense ? end : j + 1); i++) add(i, j);
        }
      }
    }
    for (int64_t at = layout_.offsets; at < layout_.size; at++) order_.push_back(at);
    std::reverse(order_.begin() + layout_.white_center, order_.begin() + layout_.mode);
    order_.resize((layout_.size + kLanes - 1) / kLanes * kLanes);
  }

  void ReadRow(int64_t row, int lane) {
    for (int64_t j = 0, at = row * given_.features; j < given_.features; j++, at++) {
      const bool counts = given_.Counts(row, j);
      counts_[j][lane] = counts;
      x_[j][lane] = given_.x[at];
      scales_[j][lane] = counts ? given_.scales[at] : 0;
      df_[j][lane] = given_.noise_df ? given_.noise_df[at] : 0;
    }
  }

  void Write(int64_t count, T* fits) const {
    for (int64_t first = 0; first < Stride(); first += kLanes) {
      V by_fit[kLanes];
      ToColumns([&](int entry) BJ_LAMBDA { return &found_[order_[first + entry]][0]; }, kLanes, by_fit);
      for (int64_t fit = 0; fit < count; fit++) std::memcpy(fits + fit * Stride() + first, by_fit[fit].v, sizeof(V));
    }
  }

  void FitLanes() {
    const V *high = form_.data(), *low = high + size_;
    Product<V> determinant, peak;
    for (int64_t j = 0; j < size_; j++) {
      if (!All(counts_[j] > T(0))) IntegrateOut(j, counts_[j] == T(0));
      determinant.Times(Abs(factor_[Diagonal(j)]));
      residuals_[j] = ((x_[j] - high[j]) - low[j]) * counts_[j];
      mode_[j] = T(0);
      // From a wide start, heavy-tailed noise gets the blame for an outlier, if it deserves it.
      sites_[j] = {Where(counts_[j] > T(0), V(T(given_.refinements ? 1e-4 : 1)), T(1)), T(0)};
    }
    Times(factor_, residuals_.data(), &found_[layout_.offsets]);
    SetCurvature();
    for (int64_t round = 0; round <= given_.refinements; round++) {
      if (round > 0) RefineSites();
      Factor();
      for (int64_t left = round == 0 ? given_.newton_steps : 1; left > 0; left--) NewtonStep();
    }
    Times(factor_, residuals_.data(), &found_[layout_.at_mode]);
    Expand();
    V* root = &found_[layout_.whitening];
    if (given_.dense) std::copy_n(cholesky_.Row(0), given_.entries, root);
    for (int64_t j = 0; j < size_; j++) {
      peak.Times(inverse_[Diagonal(j)]);
      root[Diagonal(j)] = T(1) / inverse_[Diagonal(j)];
      work_[j] = -mode_[j];
    }
    const T unit = std::sqrt(T(given_.fitted_df));
    for (int64_t at = 0; at < given_.entries; at++) {
      root[at] = root[at] * (1 / unit);
      inverse_[at] = inverse_[at] * unit;
    }
    TransposeTimes(root, work_.data(), &found_[layout_.white_center]);
    found_[layout_.log_peak] = -peak.Log();
    found_[layout_.log_det] = determinant.Log();
  }

  BJ_INLINE int64_t Diagonal(int64_t j) const { return given_.dense ? Packed(j, j) : j; }

  // Rotations gather all of the factor's column j in one row, which then says nothing of the other features. That row
  // becomes one of the identity. No covariance is formed, so no digits are lost to its square.
  void IntegrateOut(int64_t j, const typename V::Flags& is_hidden) {
    if (!given_.dense) {
      factor_[j] = Where(is_hidden, T(1), factor_[j]);
      return;
    }
    V *gathered = work_.data(), *hidden_row = factor_ + Packed(j, 0);
    for (int64_t k = 0; k <= j; k++) {
      gathered[k] = hidden_row[k];
      hidden_row[k] = Where(is_hidden, T(k == j), hidden_row[k]);
    }
    for (int64_t i = j + 1; i < size_; i++) {
      V* row = factor_ + Packed(i, 0);
      const V tangent = Where(is_hidden, row[j] / gathered[j], T(0));
      const V cosine = T(1) / SquareRoot(MultiplyAdd(tangent, tangent, T(1))), sine = tangent * cosine;
      gathered[i] = T(0);
      for (int64_t k = 0; k <= i; k++) {
        const V entry = row[k];
        row[k] = MultiplyAdd(-sine, gathered[k], cosine * entry);
        gathered[k] = MultiplyAdd(sine, entry, cosine * gathered[k]);
      }
      row[j] = Where(is_hidden, T(0), row[j]);
    }
  }

  void SetCurvature() {
    for (int64_t i = 0, at = 0; i < size_; i++) {
      for (int64_t j = given_.dense ? 0 : i; j <= i; j++, at++) slopes_[at] = factor_[at] * scales_[j];
    }
    for (int64_t i = 0; i < size_; i++) {
      V& diagonal = curvature_[Diagonal(i)];
      if (given_.dense) {
        for (int64_t k = i; k < size_; k++) work_[k] = slopes_[Packed(k, i)];
        CombineRows(slopes_, i, work_.data(), i + 1, &curvature_[Packed(i, 0)]);
      } else {
        diagonal = slopes_[i] * slopes_[i];
      }
      diagonal = MultiplyAdd(diagonal, kJitter, diagonal);
    }
  }

  // Factors the precision, and inverts the factor.
  void Factor() {
    if (!given_.dense) {
      for (int64_t j = 0; j < size_; j++) inverse_[j] = T(1) / SquareRoot(curvature_[j] + sites_[j].precision);
      return;
    }
    std::copy_n(curvature_.data(), given_.entries, cholesky_.Row(0));
    for (int64_t j = 0; j < size_; j++) cholesky_.Row(j)[j] = cholesky_.Row(j)[j] + sites_[j].precision;
    cholesky_.Factor(size_);
    // A block of the inverse's columns stays in the cache while the factor goes by.
    ForEachBlock(size_, [&](auto size, int64_t first) BJ_LAMBDA {
      for (int64_t i = first; i < size_; i++) {
        const V *root = cholesky_.Row(i), pivot = -root[i];
        V *row = inverse_ + Packed(i, first), sums[size];
        SumRows(inverse_, first, i, root, first, sums);
        Unrolled<size>([&](auto b) BJ_LAMBDA {
          if (first + b < i) row[b] = sums[b] * pivot;
        });
        if (i < first + size) row[i - first] = root[i];
      }
    });
  }

  // A feature that does not count has no slope, and so never leaves 0.
  void NewtonStep() {
    Times(factor_, residuals_.data(), work_.data());
    TransposeTimes(slopes_, work_.data(), step_.data());
    for (int64_t j = 0; j < size_; j++) step_[j] = sites_[j].shift - sites_[j].precision * mode_[j] - step_[j];
    Times(inverse_, step_.data(), work_.data());
    TransposeTimes(inverse_, work_.data(), step_.data());
    for (int64_t j = 0; j < size_; j++) {
      mode_[j] = mode_[j] + step_[j];
      residuals_[j] = MultiplyAdd(step_[j], scales_[j], residuals_[j]);
    }
  }

  BJ_INLINE V Variance(int64_t j) const {
    V sum = T(0);
    for (int64_t i = j, at = Diagonal(j); i < (given_.dense ? size_ : j + 1); at += ++i) {
      sum = MultiplyAdd(inverse_[at], inverse_[at], sum);
    }
    return sum;
  }

  // The expansion goes through the precision, whose rounding grows with the features' variance inflation factors.
  // A narrow stand-in adds to that, because its terms cancel for the draws that follow the noise.
  void Expand() {
    const V* at_mode = &found_[layout_.at_mode];
    V inflation = T(0);
    TransposeTimes(slopes_, at_mode, step_.data());
    for (int64_t j = 0; j < size_; j++) {
      const V curvature = curvature_[Diagonal(j)];
      found_[layout_.gradient + j] = step_[j] + step_[j];
      found_[layout_.bends + j] = -MultiplyAdd(curvature, kJitter, sites_[j].precision);
      inflation = MultiplyAdd(curvature + sites_[j].precision, Variance(j), inflation + sites_[j].precision);
    }
    found_[layout_.least] = SumOfSquares(at_mode, size_);
    const bool repays = given_.dense && size_ >= kLeastExpanded;
    found_[layout_.can_expand] = Where(inflation < T(size_) * kMostInflation, V(T(repays)), T(0));
  }

  void RefineSites() {
    for (int64_t j = 0; j < size_; j++) {
      const Site<V> refined = Refine(given_.family, sites_[j], mode_[j], Variance(j), df_[j]);
      const auto counts = counts_[j] > T(0);
      sites_[j] = {Where(counts, refined.precision, T(1)), Where(counts, refined.shift, T(0))};
    }
  }

  void Times(const V* matrix, const V* x, V* product) const {
    if (given_.dense) {
      for (int64_t i = 0; i < size_; matrix += ++i) product[i] = Dot(matrix, x, i + 1);
    } else {
      for (int64_t i = 0; i < size_; i++) product[i] = matrix[i] * x[i];
    }
  }

  void TransposeTimes(const V* matrix, const V* x, V* product) const {
    if (given_.dense) return CombineRows(matrix, 0, x, size_, product);
    Times(matrix, x, product);
  }

  // Sums `weights[k]` times row k of a triangle, for each k from `begin` on. It gives the first `columns` entries.
  __attribute__((noinline)) void CombineRows(const V* lower, int64_t begin, const V* weights, int64_t columns,
                                             V* combined) const {
    ForEachBlock(columns, [&](auto size, int64_t first) BJ_LAMBDA {
      V sums[size];
      SumRows(lower, std::max(begin, first), size_, weights, first, sums);
      Unrolled<size>([&](auto b) BJ_LAMBDA { combined[first + b] = sums[b]; });
    });
  }

  // The same for the rows from k to `end`, and B columns from `first` on. The first rows may end within those.
  template <int B>
  BJ_INLINE static void SumRows(const V* lower, int64_t k, int64_t end, const V* weights, int64_t first, V (&sums)[B]) {
    Unrolled<B>([&](auto b) BJ_LAMBDA { sums[b] = T(0); });
    const V* row = lower + Packed(k, first);
    const auto add = [&](auto count) BJ_LAMBDA {
      const V weight = weights[k];
      Unrolled<count>([&](auto b) BJ_LAMBDA { sums[b] = MultiplyAdd(weight, row[b], sums[b]); });
      row += k + 1;
    };
    Unrolled<B>([&](auto b) BJ_LAMBDA {
      if (k != first + b || k == end) return;
      add(std::integral_constant<int, b + 1>());
      k++;
    });
    for (; k < end; k++) add(std::integral_constant<int, B>());
  }

  const NoisyRows<T>& given_;
  const FitLayout layout_;
  const int64_t size_;
  Scratch<V> form_, x_, scales_, df_, counts_, curvature_, residuals_, step_, work_;
  Scratch<Site<V>> sites_;
  LaneCholesky<T> cholesky_;
  // It has the sections of a `FitLayout`, with every triangle stored row by row.
  Scratch<V> found_;
  // They are parts of `form_` and `found_`. The inverse is that of the precision's factor.
  V *const factor_, *const slopes_, *const inverse_, *const mode_;
  // Where each entry of a written fit lies in `found_`.
  std::vector<int64_t> order_;
};

}  // namespace bayes_jax::sampling
