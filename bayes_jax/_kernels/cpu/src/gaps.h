// The whitening for dense covariances and gaps with no noise.
//
// Each row factors the block of its hidden or of its visible features, whichever is smaller. The hidden block of the
// precision gives the conditional mean of the gaps, and the row that is filled in with it is whitened as a whole one.
#pragma once

#include "whitening.h"

namespace bayes_jax {

template <class T>
class GapWhitening {
  using V = Pair<T>;
  static constexpr int kRows = V::kRows;

 public:
  // Each class has a table from which the blocks are gathered: 0, 1, its precision, and its covariance.
  class Shared {
   public:
    static constexpr int kZero = 0, kOne = 1, kPrecision = 2;

    explicit Shared(const ObservedForms<T>& forms)
        : stride_(kPrecision + 2 * forms.MatrixSize()), tables_(forms.Stack() * stride_) {
      Require(stride_ <= std::numeric_limits<int32_t>::max(), "x", "has too many features");
      for (int64_t k = 0; k < forms.Stack(); k++) {
        Table(k)[kZero] = 0;
        Table(k)[kOne] = 1;
        SetPrecision(forms.Factor(k), forms.features, Table(k) + kPrecision);
        std::copy_n(forms.Covariance(k), forms.MatrixSize(), Table(k) + kPrecision + forms.MatrixSize());
      }
    }

    T* Table(int64_t form) const { return tables_.data() + form * stride_; }

   private:
    // W' W is made a block of columns at a time, with a column in each lane.
    static void SetPrecision(const T* factor, int64_t size, T* precision) {
      const Scratch<V> columns(size), products(size);
      for (int64_t first = 0; first < size; first += kRows) {
        const int64_t count = std::min<int64_t>(kRows, size - first);
        for (int64_t i = 0; i < size; i++) {
          columns[i] = T(0);
          std::copy_n(factor + i * size + first, count, &columns[i][0]);
        }
        Multiply(Strided<T>{factor, 1, size}, size, size, columns.data(), products.data());
        for (int64_t i = 0; i < size; i++) std::copy_n(&products[i][0], count, precision + i * size + first);
      }
    }

    int64_t stride_;
    Scratch<T> tables_;
  };

  GapWhitening(const ObservedForms<T>& forms, const Shared& shared)
      : forms_(forms),
        shared_(shared),
        size_(int(forms.features)),
        cholesky_(size_ / 2),
        columns_(int64_t{size_ + 1} * kRows),
        entries_(int64_t{size_ / 2} * (size_ / 2 + 1) / 2 * kRows),
        places_(int64_t{size_ / 2} * kRows),
        picked_(size_ / 2),
        work_(size_ + 1),
        terms_(int64_t{size_ / 2} * (size_ / 2 + 1) / 2) {}

  // Lists where each entry of each row's block will come from, which is the same for every class.
  void Observe(const Observation<T>& rows) {
    V count = T(0);
    for (int j = 0; j < size_; j++) count = count + rows.visible[j];
    fills_ = Where(count + count >= T(size_), V(T(1)), T(0));
    int lengths[kRows] = {}, matrices[kRows];
    std::fill_n(columns_.data(), (size_ + 1) * kRows, 0);
    for (int j = 0; j < size_; j++) {
      for (int lane = 0; lane < kRows; lane++) {
        columns_[lengths[lane] * kRows + lane] = j;
        lengths[lane] += rows.visible[j][lane] != fills_[lane];
      }
    }
    longest_ = *std::max_element(lengths, lengths + kRows);
    any_fills_ = any_hidden_to_fill_ = false;
    all_fill_ = true;
    for (int lane = 0; lane < kRows; lane++) {
      const bool fills = fills_[lane] > 0;
      matrices[lane] = Shared::kPrecision + (fills ? 0 : size_ * size_);
      any_fills_ |= fills;
      all_fill_ &= fills;
      any_hidden_to_fill_ |= fills && lengths[lane] > 0;
    }
    ListSources(lengths, matrices);
    real_entries_.clear();
  }

  V Prepare(int64_t form) {
    factor_ = forms_.Factor(form);
    table_ = shared_.Table(form);
    Gather(table_, entries_.data(), int64_t{longest_} * (longest_ + 1) / 2, cholesky_.Row(0));
    return cholesky_.Factor(longest_) + Where(fills_ > T(0), forms_.WholeLogDet(form), V(T(0)));
  }

  void Apply(V* residuals) {
    V *picked = picked_.data(), *work = work_.data();
    const int size = size_, longest = longest_;
    const auto fills = fills_ > T(0);
    if (any_hidden_to_fill_) Multiply(Strided<T>{table_ + Shared::kPrecision, size, 1}, size, size, residuals, work);
    for (int j = 0; j < size; j++) work[j] = any_hidden_to_fill_ ? Where(fills, work[j], residuals[j]) : residuals[j];
    work[size] = T(0);
    Gather(&work[0][0], places_.data(), longest, picked);
    cholesky_.Forward(picked);
    // A row that is not filled in is done, and keeps its result in the first entries.
    for (int j = 0; j < size; j++) {
      work[j] = residuals[j];
      residuals[j] = j < longest ? picked[j] : T(0);
    }
    if (!any_fills_) return;
    cholesky_.Backward(picked);
    Scatter(picked, &work[0][0]);
    Multiply(Strided<T>{factor_, size, 1}, size, size, work, whitened_.data(), true);
    for (int j = 0; j < size; j++) residuals[j] = Where(fills, whitened_[j], residuals[j]);
  }

  typename V::Flags fills() const { return fills_ > T(0); }

  // What `Apply` last found: the residuals with their gaps filled in, or else minus their product with the inverse of
  // their visible block.
  const V* Solved() {
    if (!any_fills_) {
      cholesky_.Backward(picked_.data());
      Scatter(picked_.data(), &work_[0][0]);
    }
    return work_.data();
  }

  // Each feature's variance given the visible ones, in the rows that are filled in. It needs room for one more.
  void VariancesOfGaps(V* variances) {
    std::fill_n(variances, size_, V(T(0)));
    if (!longest_) return;
    if (!inverse_) inverse_.emplace(size_ / 2);
    inverse_->Set(cholesky_, longest_, V(T(-1)));
    for (int i = 0; i < longest_; i++) picked_[i] = inverse_->Weighted(i, i);
    Scatter(picked_.data(), &variances[0][0]);
  }

  bool all_fill() const { return all_fill_; }

  // Adds the weighted inverse of each row's block to where that came from: the lower triangle of the first of two
  // matrices if it is the precision's, and otherwise of the second.
  void AddInverseBlocks(const V& weights, double* totals) {
    if (!longest_) return;
    if (!inverse_) inverse_.emplace(size_ / 2);
    if (real_entries_.empty()) {
      for (int32_t at = 0; at < longest_ * (longest_ + 1) / 2 * kRows; at++) {
        if (entries_[at] >= Shared::kPrecision) real_entries_.push_back(at);
      }
    }
    inverse_->Set(cholesky_, longest_, weights);
    V* term = terms_.data();
    for (int i = 0; i < longest_; i++) {
      for (int j = 0; j <= i; j++) *term++ = inverse_->Weighted(i, j);
    }
    const T* terms = &terms_[0][0];
    for (const int32_t at : real_entries_) totals[entries_[at] - Shared::kPrecision] += terms[at];
  }

 private:
  // A shorter block is padded with the identity, and its vectors with a spare entry after the last feature.
  void ListSources(const int* __restrict lengths, const int* __restrict matrices) {
    int32_t* __restrict entry = entries_.data();
    int32_t* __restrict places = places_.data();
    const int32_t* __restrict columns = columns_.data();
    const int size = size_;
    for (int i = 0; i < longest_; i++) {
      for (int j = 0; j <= i; j++, entry += kRows) {
        for (int lane = 0; lane < kRows; lane++) {
          const int source = matrices[lane] + columns[i * kRows + lane] * size + columns[j * kRows + lane];
          entry[lane] = i < lengths[lane] ? source : i == j ? Shared::kOne : Shared::kZero;
        }
      }
      for (int lane = 0; lane < kRows; lane++) {
        const int column = columns[i * kRows + lane];
        places[i * kRows + lane] = (i < lengths[lane] ? column : size) * kRows + lane;
      }
    }
  }

  static void Gather(const T* from, const int32_t* sources, int64_t count, V* to) {
    for (int64_t i = 0; i < count; i++) {
      for (int v = 0; v < V::kVectors; v++, sources += kWidth<T>) to[i].v[v] = LoadEach(from, sources);
    }
  }

  void Scatter(const V* picked, T* to) const {
    const int32_t* places = places_.data();
    for (int i = 0, longest = longest_; i < longest; i++, places += kRows) {
      const V negated = -picked[i];
      BJ_UNROLL for (int lane = 0; lane < kRows; lane++) to[places[lane]] = negated[lane];
    }
  }

  const ObservedForms<T>& forms_;
  const Shared& shared_;
  const int size_;
  LaneCholesky<T> cholesky_;
  // For each lane: the features of its block, their entries in a class's table, and their places in `work_`.
  Scratch<int32_t> columns_, entries_, places_;
  int longest_ = 0;
  // It is 1 for a row whose block is of its hidden features.
  V fills_;
  bool any_fills_ = false, all_fill_ = false, any_hidden_to_fill_ = false;
  const T *factor_ = nullptr, *table_ = nullptr;
  Scratch<V> picked_, work_, whitened_{size_};
  // These three serve the blocks' inverses. The entries that are no padding are listed on first use.
  std::optional<LaneInverse<T>> inverse_;
  Scratch<V> terms_;
  std::vector<int32_t> real_entries_;
};

}  // namespace bayes_jax
