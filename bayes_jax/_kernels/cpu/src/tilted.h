// Two Gaussians in each lane, and the Gaussian `p₀^β p₁^(1-β)` that lies between them.
//
// Call the class with the smaller exponent w light, and the other heavy. With their inverse Cholesky factors L and H,
// the tilted precision is (1 - w) R'R, where R is the triangle of a QR factorization of H stacked on √(w / (1 - w)) L.
// No matrix is squared, so ill-conditioned classes keep their digits. The tilted mean solves the least-squares
// problem of that stack, and the residual is the part of k that comes from the means.
#pragma once

#include "elementary.h"
#include "rows.h"

namespace bayes_jax {

// A class's record has a row for each feature: its mean, and then its row of the factor, up to the diagonal.
constexpr int64_t RowStart(int64_t row) { return row * (row + 3) / 2; }

// After the rows comes the class's log-prior, and then padding.
template <class T>
constexpr int64_t RecordSize(int features) {
  return InWholePieces<T>(RowStart(features) + 1);
}

template <class V>
class Tilted {
  using T = typename V::Scalar;
  using Flags = typename V::Flags;
  // So many rows are solved at once, so that their sums do not wait for each other.
  static constexpr int kBlock = 4;

 public:
  // The first derivative of k in β, and minus the second.
  struct Bend {
    V slope, curvature;
  };

  explicit Tilted(int features)
      : features_(features), fields_(RecordSize<T>(features)), memory_(4 * fields_ + int64_t{6 + kBlock} * features) {
    V* next = memory_.data();
    for (V** record : {&light_, &heavy_, &root_, &rest_}) *record = std::exchange(next, next + fields_);
    for (V** vector : {&reflector_, &inverses_, &from_light_, &from_heavy_, &white_light_, &white_heavy_}) {
      *vector = std::exchange(next, next + features);
    }
    block_ = next;
  }

  // `first(lane)` and `second(lane)` are where the two records of a lane start.
  template <class First, class Second>
  void Load(First first, Second second) {
    bool is_one_class = true;
    for (int lane = 1; lane < V::kRows; lane++) is_one_class &= first(lane) == first(0);
    if (is_one_class) {
      std::copy_n(first(0), fields_, light_);
    } else {
      ToColumns(first, fields_, light_);
    }
    ToColumns(second, fields_, heavy_);
    is_swapped_ = V(T(0)) > T(0);
  }

  // Returns k, which is NaN unless both classes are valid. The methods below work at this β.
  V Factor(const V& beta) {
    Orient(beta > T(0.5));
    weight_ = Min(T(1) - beta, beta);
    const V complement = T(1) - weight_, root_odds = SquareRoot(weight_ / complement);
    ChooseOrigin(root_odds);
    Product<V> blend, ratios;
    V check = T(0);
    for (int j = features_ - 1; j >= 0; j--) {
      const V light = Diagonal(light_, j), heavy = Diagonal(heavy_, j);
      const V unit = UnitOf(Max(Abs(light * root_odds), Abs(heavy))), pivot = heavy * unit;
      // During the reflection, the heavy class's residual stands in the place of its mean.
      const V mean = std::exchange(heavy_[RowStart(j)], StartRow(j, root_odds));
      const V squared = Reflect(j, pivot, unit), inverse = T(1) / pivot, ratio = light * unit * inverse;
      heavy_[RowStart(j)] = mean;
      blend.Times(complement * squared * inverse);
      blend.Times(inverse);
      ratios.Times(ratio);
      check = Where(Abs(ratio) > T(0), MultiplyAdd(ratio, T(0), check), kNan<T>);
    }
    V residual = check;
    for (int i = 0; i < features_; i++) residual = MultiplyAdd(rest_[RowStart(i)], rest_[RowStart(i)], residual);
    log_ratio_ = ratios.Log();
    const V k = MultiplyAdd(-weight_, log_ratio_, MultiplyAdd(complement, residual, blend.Log()) * T(0.5));
    return Where(weight_ == T(0), residual * T(0), k);
  }

  // They are the mean and the variance of ln(p₁ / p₀) under the tilted density.
  Bend Derivatives() {
    FindMean();
    const V inflation = T(1) / (T(1) - weight_);
    V excess = T(0), spread = T(0), *pull = reflector_;
    std::fill_n(pull, features_, V(T(0)));
    for (int first = 0; first < features_; first += kBlock) {
      const int size = std::min(first + kBlock, features_);
      Unrolled<kBlock>([&](auto b) BJ_LAMBDA { CopyToBlock(light_, first + b, size, b); });
      DivideByRoot(size);
      for (int i = first; i < size; i++) {
        for (int j = 0; j <= i; j++) {
          const V entry = rest_[RowStart(i) + j] = block_[j * kBlock + i - first];
          pull[j] = MultiplyAdd(entry, white_light_[i], pull[j]);
        }
      }
      for (int i = 0; i < size; i++) {
        V products[kBlock];
        MultiplyBlock(rest_ + RowStart(i), i + 1, products);
        Unrolled<kBlock>([&](auto b) BJ_LAMBDA {
          const V entry = MultiplyAdd(products[b], inflation, T(first + b == i ? -1 : 0));
          if (first + b == i) excess = excess + entry;
          if (first + b >= i) spread = MultiplyAdd(entry * T(first + b == i ? 0.5 : 1), entry, spread);
        });
      }
    }
    for (int j = 0; j < features_; j++) spread = MultiplyAdd(pull[j] * inflation, pull[j], spread);
    return {Slope(excess), spread * inflation * inflation};
  }

  // Puts the gradient of `cotangent * k` in the place of each record, and returns its derivative in β.
  V Differentiate(const V& cotangent) {
    FindMean();
    const V complement = T(1) - weight_, inflation = T(1) / complement;
    const V of_light = cotangent * weight_, of_heavy = cotangent * complement;
    DifferentiateMeans(of_light, of_heavy);
    V excess = T(0);
    // A block has two rows of each class, which take turns.
    static_assert(kBlock == 4);
    for (int first = 0; first < features_; first += kBlock / 2) {
      const int size = std::min(first + kBlock / 2, features_);
      Unrolled<kBlock>([&](auto b) BJ_LAMBDA { CopyToBlock(b % 2 ? heavy_ : light_, first + b / 2, size, b); });
      DivideByRoot(size);
      V squared = T(0);
      for (const V* entries = block_; entries < block_ + int64_t{size} * kBlock; entries += kBlock) {
        squared = squared + MultiplyAdd(entries[0], entries[0], entries[2] * entries[2]);
      }
      excess = excess + MultiplyAdd(squared, inflation, T(first - size));
      DivideByTransposedRoot(size);
      for (int i = first; i < size; i++) {
        const V* solved = block_ + 2 * (i - first);
        DifferentiateRow(light_, i, solved, white_light_[i], from_light_, of_light, inflation);
        DifferentiateRow(heavy_, i, solved + 1, white_heavy_[i], from_heavy_, of_heavy, inflation);
      }
    }
    const V slope = Slope(excess);
    Orient(V(T(0)) > T(0));
    return cotangent * slope;
  }

  // The record of the first class or the second, between `Load` and `Factor`. After `Differentiate`, its gradient.
  V* Record(int side) const { return side == 0 ? light_ : heavy_; }

 private:
  static BJ_INLINE const V& Diagonal(const V* record, int row) { return record[RowStart(row + 1) - 1]; }

  // A power of two near the inverse. In such units a column's squares neither overflow nor underflow.
  static BJ_INLINE V UnitOf(const V& magnitude) {
    return PowerOfTwo(-Min(ExponentOf(magnitude), T(std::numeric_limits<T>::max_exponent - 2)));
  }

  void Orient(const Flags& second_is_light) {
    const Flags stays = (second_is_light & is_swapped_) | !(second_is_light | is_swapped_);
    is_swapped_ = second_is_light;
    if (All(stays)) return;
    for (int64_t field = 0; field < fields_; field++) {
      const V light = light_[field], heavy = heavy_[field];
      light_[field] = Where(stays, light, heavy);
      heavy_[field] = Where(stays, heavy, light);
    }
  }

  BJ_INLINE Flags LightIsNarrower(int j, const V& root_odds) const {
    return Abs(Diagonal(light_, j) * root_odds) > Abs(Diagonal(heavy_, j));
  }

  // In each feature the origin is the narrower class's mean. From the other, its long residual would cancel.
  BJ_INLINE void ChooseOrigin(const V& root_odds) {
    root_odds_ = root_odds;
    for (int j = 0; j < features_; j++) {
      const V gap = light_[RowStart(j)] - heavy_[RowStart(j)];
      from_heavy_[j] = Where(LightIsNarrower(j, root_odds), gap, T(0));
      from_light_[j] = from_heavy_[j] - gap;
    }
  }

  // Brings the light class's row j into the stack, with its residual at the origin first. Returns the heavy one's.
  BJ_INLINE V StartRow(int j, const V& root_odds) {
    const V *light = light_ + RowStart(j) + 1, *heavy = heavy_ + RowStart(j) + 1;
    const V *from_light = from_light_, *from_heavy = from_heavy_;
    V *rest = rest_ + RowStart(j), of_light = T(0), of_heavy = T(0);
    for (int c = 0; c <= j; c++) {
      const V below = rest[c + 1] = light[c] * root_odds;
      of_light = MultiplyAdd(below, from_light[c], of_light);
      of_heavy = MultiplyAdd(heavy[c], from_heavy[c], of_heavy);
    }
    rest[0] = of_light;
    return of_heavy;
  }

  // Householder's reflection moves all of column j into row j of R. Returns its squared length, in `unit`.
  BJ_INLINE V Reflect(int j, const V& pivot, const V& unit) {
    V squared = pivot * pivot, *reflector = reflector_;
    const V* entry = rest_ + RowStart(j) + j + 1;
    for (int i = j, end = features_; i < end; entry += i++ + 2) {
      const V scaled = reflector[i] = *entry * unit;
      squared = MultiplyAdd(scaled, scaled, squared);
    }
    const V length = SquareRoot(squared), diagonal = Where(pivot < T(0), -length, length);
    const V inverse = T(1) / diagonal, spill = T(-1) / (pivot + diagonal);
    inverses_[j] = inverse * unit;
    int column = 0;
    for (; column + 4 <= j + 1; column += 4) ReflectColumns<4>(j, column, pivot, inverse, spill);
    if (column + 2 <= j + 1) ReflectColumns<2>(j, std::exchange(column, column + 2), pivot, inverse, spill);
    if (column <= j) ReflectColumns<1>(j, column, pivot, inverse, spill);
    return squared;
  }

  template <int B>
  BJ_INLINE void ReflectColumns(int j, int column, const V& pivot, const V& inverse, const V& spill) {
    V *root = root_ + RowStart(j) + column, *first = rest_ + RowStart(j) + column, *row = first, sums[B];
    const V *top = heavy_ + RowStart(j) + column, *reflector = reflector_;
    const int end = features_;
    Unrolled<B>([&](auto b) BJ_LAMBDA { sums[b] = pivot * top[b]; });
    for (int i = j; i < end; row += i++ + 2) {
      const V entry = reflector[i];
      Unrolled<B>([&](auto b) BJ_LAMBDA { sums[b] = MultiplyAdd(entry, row[b], sums[b]); });
    }
    Unrolled<B>([&](auto b) BJ_LAMBDA {
      const V reflected = sums[b] * inverse;
      sums[b] = (top[b] + reflected) * spill;
      root[b] = reflected;
    });
    row = first;
    for (int i = j; i < end; row += i++ + 2) {
      const V entry = reflector[i];
      Unrolled<B>([&](auto b) BJ_LAMBDA { row[b] = MultiplyAdd(entry, sums[b], row[b]); });
    }
  }

  // Finds the tilted mean less each class's, and whitens each difference by its class.
  void FindMean() {
    V *shift = reflector_, *from_light = from_light_, *from_heavy = from_heavy_;
    for (int i = 0; i < features_; i++) {
      const V *root = root_ + RowStart(i) + 1, *light = light_ + RowStart(i) + 1, *heavy = heavy_ + RowStart(i) + 1;
      V sum = root[-1], of_light = T(0), of_heavy = T(0);
      for (int j = 0; j < i; j++) {
        sum = MultiplyAdd(root[j], shift[j], sum);
        of_light = MultiplyAdd(light[j], from_light[j], of_light);
        of_heavy = MultiplyAdd(heavy[j], from_heavy[j], of_heavy);
      }
      const V moved = shift[i] = -sum * inverses_[i];
      from_light[i] = from_light[i] + moved;
      from_heavy[i] = from_heavy[i] + moved;
      white_light_[i] = MultiplyAdd(light[i], from_light[i], of_light);
      white_heavy_[i] = MultiplyAdd(heavy[i], from_heavy[i], of_heavy);
    }
  }

  // `excess` is the trace of the tilted covariance, whitened by the light class, less the number of features.
  V Slope(const V& excess) const {
    V sum = excess / (T(1) - weight_);
    for (int i = 0; i < features_; i++) {
      sum = MultiplyAdd(white_light_[i] - white_heavy_[i], white_light_[i] + white_heavy_[i], sum);
    }
    const V slope = MultiplyAdd(sum, T(0.5), -log_ratio_);
    return Where(is_swapped_, -slope, slope);
  }

  // The two gradients are opposite. In each feature, the wider class gives theirs to more digits.
  BJ_INLINE void DifferentiateMeans(const V& of_light, const V& of_heavy) {
    for (int j = 0; j < features_; j++) {
      V by_light = T(0), by_heavy = T(0);
      for (int64_t i = j, at = RowStart(j) + j + 1; i < features_; at += i++ + 2) {
        by_light = MultiplyAdd(light_[at], white_light_[i], by_light);
        by_heavy = MultiplyAdd(heavy_[at], white_heavy_[i], by_heavy);
      }
      const V gradient = Where(LightIsNarrower(j, root_odds_), of_heavy * by_heavy, -of_light * by_light);
      light_[RowStart(j)] = gradient;
      heavy_[RowStart(j)] = -gradient;
    }
  }

  // For a factor W it is the lower triangle of W (C + r r') - W⁻ᵀ, with the tilted covariance C and r = `from`.
  BJ_INLINE void DifferentiateRow(V* record, int i, const V* solved, const V& white, const V* from, const V& share,
                                  const V& inflation) {
    V* row = record + RowStart(i) + 1;
    const V of_diagonal = share / row[i], of_solved = share * inflation, of_from = share * white;
    for (int j = 0; j <= i; j++, solved += kBlock) row[j] = MultiplyAdd(of_solved, *solved, of_from * from[j]);
    row[i] = row[i] - of_diagonal;
  }

  // Pads a row of a factor with zeros, up to `size`. A row past that is all zeros.
  BJ_INLINE void CopyToBlock(const V* record, int row, int size, int place) {
    const int length = row < size ? row + 1 : 0;
    V* entry = block_ + place;
    for (int j = 0; j < length; j++, entry += kBlock) *entry = record[RowStart(row) + 1 + j];
    for (int j = length; j < size; j++, entry += kBlock) *entry = T(0);
  }

  BJ_INLINE void MultiplyBlock(const V* vector, int size, V (&sums)[kBlock]) const {
    const V* entries = block_;
    Unrolled<kBlock>([&](auto b) BJ_LAMBDA { sums[b] = T(0); });
    for (int j = 0; j < size; j++, entries += kBlock) {
      const V entry = vector[j];
      Unrolled<kBlock>([&](auto b) BJ_LAMBDA { sums[b] = MultiplyAdd(entry, entries[b], sums[b]); });
    }
  }

  // Each row x of the block becomes x R⁻¹.
  void DivideByRoot(int size) {
    V* solved = block_ + int64_t{kBlock} * (size - 1);
    const V* last = solved;
    for (int j = size - 1; j >= 0; j--, solved -= kBlock) {
      const V *root = root_ + RowStart(size - 1) + 1 + j, *known = last;
      V sums[kBlock];
      Unrolled<kBlock>([&](auto b) BJ_LAMBDA { sums[b] = solved[b]; });
      for (int i = size - 1; i > j; root -= i-- + 1, known -= kBlock) {
        const V entry = *root;
        Unrolled<kBlock>([&](auto b) BJ_LAMBDA { sums[b] = MultiplyAdd(-entry, known[b], sums[b]); });
      }
      const V inverse = inverses_[j];
      Unrolled<kBlock>([&](auto b) BJ_LAMBDA { solved[b] = sums[b] * inverse; });
    }
  }

  // Each row x becomes the first `size` entries of x R⁻ᵀ.
  void DivideByTransposedRoot(int size) {
    V* solved = block_;
    for (int j = 0; j < size; j++, solved += kBlock) {
      V sums[kBlock];
      MultiplyBlock(root_ + RowStart(j) + 1, j, sums);
      const V inverse = inverses_[j];
      Unrolled<kBlock>([&](auto b) BJ_LAMBDA { solved[b] = (solved[b] - sums[b]) * inverse; });
    }
  }

  int features_;
  int64_t fields_;
  Scratch<V> memory_;
  // These four are laid out as records. `root_` holds R, and `rest_` what is left of the stack below it.
  V *light_, *heavy_, *root_, *rest_;
  // These have an entry for each feature. `inverses_` are those of R's diagonal.
  V *reflector_, *inverses_, *from_light_, *from_heavy_, *white_light_, *white_heavy_;
  // The entries of `kBlock` rows take turns.
  V* block_;
  V weight_, root_odds_, log_ratio_;
  Flags is_swapped_;
};

}  // namespace bayes_jax
