// `linear` and `lookup`: scores that add one term for each visible feature.
#pragma once

#include <cmath>

#include "scoring.h"

namespace bayes_jax {

template <class T>
class Linear : public RowScorer<T> {
  using L = Lanes<T>;

 public:
  explicit Linear(const Call& call)
      : RowScorer<T>(call, "x"),
        features_(this->x_.columns),
        classes_(call.Required("weights").WithShape({kAny, features_}).shape[0]),
        missing_(call.Has("missing")),
        nonnegative_(call.Has("nonnegative")) {
    const int64_t size = classes_ * features_;
    const T *weights = call.Read<T>("weights", {classes_, features_}), *bias = call.Read<T>("bias", {classes_});
    const T* complement = call.Read<T>("complement", {classes_, features_});
    is_binary_ = complement != nullptr;
    const auto rules_out = [&](const T* values) { return values && std::count(values, values + size, -kInfinity<T>); };
    // Impossible values are counted in outputs of their own, because 0 times infinity is NaN.
    outputs_ = classes_ * (rules_out(weights) || rules_out(complement) ? 2 : 1);
    const auto entry = [&](const T* values, int64_t output, int64_t j) {
      const T value = values[output % classes_ * features_ + j];
      return output < classes_ ? (value == -kInfinity<T> ? T(0) : value) : T(value == -kInfinity<T>);
    };
    // Sums over whole binary rows start from the row of zeros, unless it is so improbable that digits would be lost.
    const Scratch<double> all_zeros(outputs_);
    double largest = 0;
    for (int64_t k = 0; k < outputs_; k++) {
      all_zeros[k] = 0;
      for (int64_t j = 0; complement && j < features_; j++) all_zeros[k] += entry(complement, k, j);
      largest = std::max(largest, std::abs(all_zeros[k]));
    }
    const T limit = *call.Required("max_rounding_error").As<T>({});
    counts_zeros_ = complement && (missing_ || largest * kEpsilon<T> >= limit);
    matrix_ = Scratch<T>(outputs_ * Terms());
    bias_ = Scratch<T>(outputs_);
    for (int64_t k = 0; k < outputs_; k++) {
      bias_[k] = (bias && k < classes_ ? bias[k] : T(0)) + (counts_zeros_ ? T(0) : T(all_zeros[k]));
      for (int64_t j = 0; j < features_; j++) {
        const T of_zero = complement ? entry(complement, k, j) : T(0);
        matrix_[k * Terms() + j] = entry(weights, k, j) - (counts_zeros_ ? T(0) : of_zero);
        if (counts_zeros_) matrix_[k * Terms() + features_ + j] = of_zero;
      }
    }
  }

  int64_t classes() const { return classes_; }
  int64_t Operations() const { return (outputs_ + 8) * Terms(); }

  class Worker {
   public:
    Worker(const Linear& linear, const Head<T>& /*head*/)
        : linear_(linear),
          reader_(linear.x_, MultiplySteps(linear.outputs_, linear.Terms())),
          terms_(linear.counts_zeros_ ? linear.Terms() : 0),
          sums_(linear.outputs_) {}

    TileScores<T> Score(int64_t start, int64_t /*count*/) { return ScoreRows(Read(start), start); }

    BJ_INLINE L* Read(int64_t start) { return reader_.Read(start); }

    // It may overwrite the rows.
    TileScores<T> ScoreRows(L* x, int64_t start) {
      const int64_t features = linear_.features_, classes = linear_.classes_;
      L *terms = linear_.counts_zeros_ ? terms_.data() : x, *sums = sums_.data();
      for (int64_t j = 0; (linear_.missing_ || linear_.counts_zeros_) && j < features; j++) {
        const L value = x[j];
        if (linear_.counts_zeros_) terms[features + j] = Where(value == T(0), L(T(1)), T(0));
        terms[j] = linear_.missing_ ? Where(IsNumber(value), value, T(0)) : value;
      }
      L nan_if_bad = linear_.is_binary_ ? NanIfNotBinary(terms) : NanIfUnusable(terms, features);
      if (linear_.nonnegative_) nan_if_bad = NanUnless(Least(terms) >= T(0), nan_if_bad);
      Multiply(Strided<T>{linear_.matrix_.data(), linear_.Terms(), 1}, linear_.outputs_, linear_.Terms(), terms, sums,
               false, reader_.Ahead(start));
      for (int64_t c = 0; c < classes; c++) {
        L sum = sums[c] + linear_.bias_[c];
        if (linear_.outputs_ > classes)
          sum = Where(sums[classes + c] == -linear_.bias_[classes + c], sum, sum - kInfinity<T>);
        sums[c] = sum + nan_if_bad;
      }
      return {sums, sums};
    }

   private:
    L Least(const L* x) const {
      L least = T(0);
      for (int64_t j = 0; j < linear_.features_; j++) least = Min(x[j], least);
      return least;
    }

    // x² - x is exactly 0 for 0 and 1, and for nothing else.
    L NanIfNotBinary(const L* x) const {
      L largest = T(0);
      for (int64_t j = 0; j < linear_.features_; j++)
        largest = MaxMagnitude(largest, Abs(MultiplyAdd(x[j], x[j], -x[j])));
      return NanUnless(largest == T(0), largest);
    }

    const Linear& linear_;
    TileReader<T> reader_;
    Scratch<L> terms_, sums_;
  };

 private:
  int64_t Terms() const { return features_ * (counts_zeros_ ? 2 : 1); }

  int64_t features_, classes_, outputs_ = 0;
  bool missing_, nonnegative_, is_binary_ = false;
  // Whether `1 - x` has terms of its own.
  bool counts_zeros_ = false;
  Scratch<T> matrix_, bias_;
};

// Rows differ in which entries they read, so here the classes take the lanes, and the sums are transposed.
template <class T>
class Lookup : public RowScorer<T> {
  using L = Lanes<T>;
  using V = Lanes<T, 1>;
  static constexpr int kWide = V::kRows;

 public:
  explicit Lookup(const Call& call)
      : RowScorer<T>(call, "x"),
        features_(this->x_.columns),
        classes_(call.Required("entries").WithShape({kAny, kAny}).shape[0]),
        vectors_((classes_ + kWide - 1) / kWide),
        missing_(call.Has("missing")),
        sizes_(call.Required("sizes").As<int32_t>({features_})) {
    for (int64_t j = 0; j < features_; j++) {
      Require(sizes_[j] > 0, "sizes", "must be positive");
      values_ += sizes_[j];
    }
    Require(values_ < (1 << 24), "entries", "has too many values");
    const T* entries = call.Read<T>("entries", {classes_, values_});
    // One more value, which adds 0, stands for a gap.
    table_ = Scratch<V>((values_ + 1) * vectors_);
    std::fill_n(table_.data(), (values_ + 1) * vectors_, V(T(0)));
    for (int64_t c = 0; c < classes_; c++) {
      for (int64_t value = 0; value < values_; value++) {
        const T entry = entries[c * values_ + value];
        table_[c / kWide * (values_ + 1) + value][int(c % kWide)] = entry;
        if (std::isnan(entry)) nan_if_invalid_ = entry;
      }
    }
  }

  int64_t classes() const { return classes_; }
  int64_t features() const { return features_; }
  int64_t values() const { return values_; }
  int64_t Operations() const { return features_ * (vectors_ * kWide + 16); }

  class Worker {
   public:
    Worker(const Lookup& lookup, const Head<T>& /*head*/)
        : lookup_(lookup),
          reader_(lookup.x_),
          places_(lookup.features_ * L::kRows),
          block_(L::kRows),
          sums_(lookup.vectors_ * kWide) {}

    TileScores<T> Score(int64_t start, int64_t /*count*/) {
      const L nan_if_bad = FindPlaces(reader_.Read(start));
      for (int64_t block = 0; block < lookup_.vectors_; block++) {
        for (int vector = 0; vector < kTileVectors; vector++) AddEntries(block, vector);
        ReadTile(&block_[0][0], kWide, kWide, sums_.data() + block * kWide);
      }
      for (int64_t c = 0; c < lookup_.classes_; c++) sums_[c] = sums_[c] + nan_if_bad;
      return {sums_.data(), sums_.data()};
    }

    // For each feature, the place among the values of each row of the last tile.
    const int32_t* places() const { return places_.data(); }

   private:
    L FindPlaces(const L* x) {
      L nan_if_bad = lookup_.nan_if_invalid_;
      T first = 0;
      for (int64_t j = 0; j < lookup_.features_; first += T(lookup_.sizes_[j++])) {
        const L code = x[j];
        constexpr T kWhole = T(int64_t{1} << kMantissaBits<T>);
        const auto is_whole = ((code + kWhole) - kWhole == code) | (code >= kWhole);
        const auto known = is_whole & (code >= T(0)) & (code < T(lookup_.sizes_[j]));
        nan_if_bad = NanUnless(lookup_.missing_ ? known | (code == T(-1)) | !IsNumber(code) : known, nan_if_bad);
        WriteColumn(Where(known, code + first, T(lookup_.values_)), L::kRows, places_.data() + j * L::kRows);
      }
      return nan_if_bad;
    }

    void AddEntries(int64_t block, int vector) {
      const V* table = lookup_.table_.data() + block * (lookup_.values_ + 1);
      Vector<T> sums[kWide] = {};
      for (int64_t j = 0; j < lookup_.features_; j++) {
        const int32_t* places = places_.data() + j * L::kRows + int64_t{vector} * kWide;
        BJ_UNROLL for (int row = 0; row < kWide; row++) sums[row] += table[places[row]].v[0];
      }
      BJ_UNROLL for (int row = 0; row < kWide; row++) block_[vector * kWide + row].v[0] = sums[row];
    }

    const Lookup& lookup_;
    TileReader<T> reader_;
    Scratch<int32_t> places_;
    // It holds each row's sums for one vector of classes.
    Scratch<V> block_;
    Scratch<L> sums_;
  };

 private:
  int64_t features_, classes_, vectors_, values_ = 0;
  bool missing_;
  const int32_t* sizes_;
  Scratch<V> table_;
  T nan_if_invalid_ = 0;
};

}  // namespace bayes_jax
