// The sums of `form_sums.h` over rows with gaps or errors. Each row is replaced by what a form expects of it.
//
// With `L` the form's coloring and `Y` its whitened columns, a row whose whitened residual is `z` is expected to lie
// at `L Y' z` from the mean, with the covariance `L (I - Y' Y) L'`. So `Y' z` and the rows of `Y` are summed together.
#pragma once

#include "form_sums.h"
#include "gaps.h"
#include "observed_pair.h"

namespace bayes_jax {

template <class T>
struct ObservedParts : FormParts {
  ObservedParts(const Call& call, const ObservedForms<T>& forms, int64_t count, TaskSums<T>& sums)
      : FormParts(call, forms, count, sums),
        colorings(forms.ReadStack(call.Required("colorings"))),
        explained(sums.Declare(call, "explained", stack, forms.is_joint() ? forms.features : 1, forms.features)),
        inverse_blocks(sums.Declare(call, "inverse_blocks", stack, 1, 2 * forms.MatrixSize())),
        unfilled(sums.Declare(call, "unfilled", stack, 1, 1)) {}

  const T* colorings;
  SumPart explained, inverse_blocks, unfilled;
};

// One thread's sums over a pair of vectors.
template <class T, class Whitening>
class ObservedSums {
  using V = Pair<T>;
  static constexpr bool kIsFactored = std::is_same_v<Whitening, NoisyWhitening<T>>;
  static constexpr bool kHasGapsAlone = std::is_same_v<Whitening, GapWhitening<T>>;

 public:
  ObservedSums(const ObservedForms<T>& forms, const ObservedParts<T>& parts, ObservedPair<T, Whitening>& pair)
      : forms_(forms),
        parts_(parts),
        pair_(pair),
        size_(forms.features),
        fills_gaps_(kHasGapsAlone && !forms.num_sources),
        length_(fills_gaps_        ? 0
                : forms.is_joint() ? pair.length()
                                   : 1),
        columns_(length_ + 1, size_),
        weighted_columns_(length_ + 1, size_),
        column_(pair.length()),
        whitened_(1, size_),
        residuals_(1, size_),
        weighted_(1, size_) {
    if constexpr (kIsFactored) pair.whitening().KeepFactors(parts.stack);
  }

  // Gets ready for the rows' deviations from a form with this covariance, and for their weighted uncertainty.
  void AddUncertainty(int64_t form, int64_t place, const V& weights, double* totals) {
    pair_.Prepare(form);
    coloring_ = parts_.colorings + (forms_.tied ? 0 : form * forms_.MatrixSize());
    const int64_t matrix = forms_.tied ? 0 : place;
    if constexpr (kHasGapsAlone) {
      if (fills_gaps_) {
        if (!parts_.inverse_blocks || !parts_.unfilled) return;
        pair_.whitening().AddInverseBlocks(weights, parts_.inverse_blocks.In(totals, matrix));
        *parts_.unfilled.In(totals, matrix) += SumOfLanes(Where(pair_.whitening().fills(), T(0), weights));
        return;
      }
    }
    WhitenColoring();
    for (int64_t p = 0; parts_.explained && p < length_; p++) {
      const V* from = columns_[p];
      V* to = weighted_columns_[p];
      for (int64_t j = 0, end = IsStaggered() ? p + 1 : size_; j < end; j++) to[j] = from[j] * weights;
    }
    is_pending_ = true;
  }

  // Adds the moments of the expected deviations. It returns the whitened mean less the rows.
  const V* AddDeviations(int64_t form, int64_t place, const V& weights, double* totals) {
    const V* seen = pair_.WhitenFrom(pair_.x(), form);
    if constexpr (kHasGapsAlone) {
      if (fills_gaps_) {
        Fill(seen, weights);
        AddMoments(Column<V>(weights), parts_.whitened ? whitened_ : residuals_, residuals_, weighted_, 1, size_, true,
                   parts_.Moments(totals, place));
        return seen;
      }
    }
    // The first form of a matrix goes in one sum with its uncertainty.
    const bool is_pending = std::exchange(is_pending_, false);
    const Tiles<V>&left = is_pending ? weighted_columns_ : residuals_, &right = is_pending ? columns_ : whitened_;
    const int64_t tile = is_pending ? length_ : 0;
    Explain(seen, weights, right[tile], left[tile], parts_.deviations.In(totals, place));
    const Products joint = IsStaggered() && is_pending ? Products::kStaggeredTriangle : Products::kTriangle;
    AddProducts(left, right, tile + 1, size_, size_, forms_.is_joint() ? joint : Products::kDiagonal,
                parts_.explained.In(totals, forms_.tied ? 0 : place));
    return seen;
  }

  // The last deviations, times their weights.
  const V* weighted() const { return weighted_[0]; }

 private:
  T Coloring(int64_t i, int64_t j) const {
    return forms_.dense ? coloring_[i * size_ + j] : i == j ? coloring_[j] : T(0);
  }

  bool IsStaggered() const { return kIsFactored && !forms_.num_sources; }

  // Finds `Y`, with a tile for each of its rows. A row that could not be factored is bad, and gets zeros.
  void WhitenColoring() {
    const V* visible = pair_.visible();
    const auto is_factored = IsNumber(pair_.log_det());
    if constexpr (kIsFactored) {
      if (!forms_.num_sources) {
        const auto entry = [&](int64_t i, int64_t j) BJ_LAMBDA { return visible[i] * Coloring(i, j); };
        return pair_.whitening().cholesky().ForwardTriangle(entry, is_factored, columns_);
      }
    }
    V* column = column_.data();
    const bool is_joint = forms_.is_joint();
    for (int64_t j = 0; j < (is_joint ? size_ : 1); j++) {
      for (int64_t i = 0; i < size_; i++) column[i] = visible[i] * Coloring(i, is_joint ? j : i);
      pair_.Whiten(column);
      for (int64_t p = 0; p < pair_.length(); p++) {
        (is_joint ? columns_[p][j] : columns_[0][p]) = Where(is_factored, column[p], T(0));
      }
    }
  }

  // Finds `Y' z`, also times minus the weights, and adds its weighted sum. `seen` is `-z`.
  void Explain(const V* seen, const V& weights, V* expected, V* negated, double* total) {
    // A row of no weight may be so far out that its values overflow.
    const auto is_ignored = weights == T(0);
    const bool is_joint = forms_.is_joint(), is_staggered = IsStaggered();
    V* weighted = weighted_[0];
    for (int64_t first = 0; first < size_; first += kSummedColumns) {
      V sums[kSummedColumns] = {T(0), T(0), T(0), T(0)};
      for (int64_t p = is_staggered ? first : 0; is_joint && p < length_; p++) {
        const V value = -seen[p], *row = columns_[p] + first;
        Unrolled<kSummedColumns>([&](auto b) BJ_LAMBDA { sums[b] = MultiplyAdd(row[b], value, sums[b]); });
      }
      Unrolled<kSummedColumns>([&](auto b) BJ_LAMBDA {
        const int64_t j = first + b;
        if (!is_joint && j < size_) sums[b] = -(columns_[0][j] * seen[j]);
        expected[j] = Where(is_ignored, T(0), sums[b]);
        weighted[j] = expected[j] * weights;
        negated[j] = -weighted[j];
      });
    }
    AddColumns(weighted_, 1, size_, total);
  }

  // A row with few gaps has been filled in already. One with many has been solved for, and is colored from that.
  void Fill(const V* seen, const V& weights) {
    V *whitened = whitened_[0], *residuals = residuals_[0];
    const auto fills = pair_.whitening().fills(), is_ignored = weights == T(0);
    const V* solved = pair_.whitening().Solved();
    if (!All(fills)) {
      std::fill_n(whitened, size_, V(T(0)));
      AddTransposedProduct(coloring_, true, size_, solved, whitened);
      Multiply(Strided<T>{coloring_, size_, 1}, size_, size_, whitened, residuals, true);
    }
    for (int64_t j = 0; j < size_; j++) {
      whitened[j] = Where(is_ignored, T(0), Where(fills, -seen[j], whitened[j]));
      residuals[j] = Where(is_ignored, T(0), Where(fills, -solved[j], residuals[j]));
    }
  }

  const ObservedForms<T>& forms_;
  const ObservedParts<T>& parts_;
  ObservedPair<T, Whitening>& pair_;
  const int64_t size_;
  const bool fills_gaps_;
  // The rows of `Y`. If the features stay independent, one holds its diagonal.
  const int64_t length_;
  Tiles<V> columns_, weighted_columns_;
  Scratch<V> column_;
  Tiles<V> whitened_, residuals_, weighted_;
  const T* coloring_ = nullptr;
  // Whether the rows of `Y` are yet to be summed.
  bool is_pending_ = false;
};

}  // namespace bayes_jax
