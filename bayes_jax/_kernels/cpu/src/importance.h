// One row's draws and their weights, with a pair of draws in each lane. `sampling/importance.py` explains the method.
#pragma once

#include "posterior_fit.h"

namespace bayes_jax::sampling {

// So many pairs are drawn at once, and then weighed under every class.
constexpr int kRoundPairs = 128;

// Sums over the pairs go in stripes of this width, so that they have the same order in every instruction set.
template <class T>
using Stripe = Lanes<T, 64 / kVectorBytes>;

// One value for each pair of a round.
template <class T>
struct Round {
  static constexpr int kTiles = kRoundPairs / Lanes<T>::kRows;

  Lanes<T> tiles[kTiles];

  BJ_INLINE Lanes<T>& operator[](int64_t tile) { return tiles[tile]; }
  BJ_INLINE const Lanes<T>& operator[](int64_t tile) const { return tiles[tile]; }
  BJ_INLINE T* values() { return &tiles[0][0]; }
  BJ_INLINE Stripe<T>* stripes() { return reinterpret_cast<Stripe<T>*>(tiles); }
};

// A draw's weight is `exp(log_bound) / divisor`, and the divisor lies from 1 to 2.
template <class T>
struct Weights {
  Round<T> log_bounds, divisors;
};

template <class T>
class Weigher {
  using L = Lanes<T>;

 public:
  explicit Weigher(const NoisyRows<T>& given)
      : given_(given),
        layout_(given.features, given.entries),
        noise_(given.features),
        white_(given.features),
        moved_(given.features),
        zeros_(given.features) {}

  void Start(int64_t row) {
    row_ = row;
    count_ = 0;
    noise_peak_ = 0;
    df_ = given_.noise_df ? given_.noise_df + row * given_.features : nullptr;
    common_df_ = 0;
    for (int64_t j = 0; j < given_.features; j++) {
      if (!given_.Counts(row, j)) continue;
      noise_peak_ += given_.noise_peaks[row * given_.features + j];
      if (df_) common_df_ = count_ == 0 || df_[j] == common_df_ ? df_[j] : kNan<T>;
      count_++;
    }
  }

  // The first draw of a pair follows the noise, and the second a fit to the class. The classes share both.
  void Draw(int64_t first_pair, int64_t pairs) {
    const int64_t features = given_.features, size = given_.chunk_pairs;
    tiles_ = ((pairs + Stripe<T>::kRows - 1) / Stripe<T>::kRows * Stripe<T>::kRows + L::kRows - 1) / L::kRows;
    for (int64_t lane = 0, count = 0; lane < pairs; lane += count) {
      const int64_t place = (first_pair + lane) % size;
      const Key key = given_.KeyOf(row_).Split(uint32_t((first_pair + lane) / size));
      count = std::min(size - place, pairs - lane);
      noise_streams_.Set(lane, count, key.Split(0), uint32_t(place * features), uint32_t(features));
      white_streams_.Set(lane, count, key.Split(1), uint32_t(place), 1);
    }
    std::fill_n(log_tails_.tiles, tiles_, L(T(1)));
    std::fill_n(white_squares_.tiles, tiles_, L(T(0)));
    for (int64_t j = 0; j < features; j++) {
      if (!given_.Counts(row_, j)) {
        std::fill_n(noise_[j].tiles, tiles_, L(T(0)));
        std::fill_n(white_[j].tiles, tiles_, L(T(0)));
        continue;
      }
      DrawNoise(j);
      DrawStudent(white_streams_, j * size, T(given_.fitted_df), 1, white_[j]);
      for (int64_t t = 0; t < tiles_; t++) AddWhite(white_[j][t], log_tails_[t], white_squares_[t]);
    }
    for (int64_t t = 0; t < tiles_; t++) log_tails_[t] = LogTails(log_tails_[t]);
    LogNoise(noise_.data(), zeros_.data(), log_noise_);
  }

  void WeighNoiseDraws(const T* fit, int64_t form, Weights<T>& weights) const {
    Round<T>&log_ratios = weights.divisors, &squared = weights.log_bounds;
    ForEachProduct<true>(fit + layout_.whitening, fit + layout_.white_center, noise_.data(),
                         [&](int64_t t, int64_t first, const auto& white) BJ_LAMBDA {
                           L product = first ? log_ratios[t] : T(1), squares = first ? squared[t] : T(0);
                           BJ_UNROLL for (const L& value : white) AddWhite(value, product, squares);
                           log_ratios[t] = product;
                           squared[t] = squares;
                         });
    const T log_peak = LogFittedPeak(fit);
    for (int64_t t = 0; t < tiles_; t++) log_ratios[t] = (LogTails(log_ratios[t]) + log_peak) - log_noise_[t];
    // Student-t noise has draws so large that the terms of the expansion would cancel.
    if (fit[layout_.can_expand] != 0 && given_.family != Family::kStudent) {
      const T* mode = fit + layout_.mode;
      Expand(fit, squared, [&](int64_t j, int64_t t) BJ_LAMBDA { return noise_[j][t] - mode[j]; }, squared);
    } else {
      Distances(fit, fit + layout_.offsets, noise_.data(), squared);
    }
    Finish(fit, form, weights);
  }

  void WeighFittedDraws(const T* fit, int64_t form, Weights<T>& weights) const {
    Round<T>& log_ratios = weights.divisors;
    Round<T>* last = &moved_[given_.features - 1];
    ForEachProduct<true>(fit + layout_.coloring, zeros_.data(), white_.data(),
                         [&](int64_t t, int64_t first, const auto& steps) BJ_LAMBDA {
                           Round<T>* to = last - first;
                           BJ_UNROLL for (const L& step : steps)(*to--)[t] = step;
                         });
    LogNoise(moved_.data(), fit + layout_.mode, log_ratios);
    const T log_peak = LogFittedPeak(fit);
    for (int64_t t = 0; t < tiles_; t++) log_ratios[t] = (log_tails_[t] + log_peak) - log_ratios[t];
    if (fit[layout_.can_expand] != 0) {
      Expand(fit, white_squares_, [&](int64_t j, int64_t t) BJ_LAMBDA { return moved_[j][t]; }, weights.log_bounds);
    } else {
      Distances(fit, fit + layout_.at_mode, moved_.data(), weights.log_bounds);
    }
    Finish(fit, form, weights);
  }

 private:
  using Streams = UniformStreams<T, kRoundPairs>;

  void DrawNoise(int64_t j) {
    Round<T>& u = noise_[j];
    if (given_.family == Family::kStudent) return DrawStudent(noise_streams_, j, df_[j], df_[j], u);
    noise_streams_.Read(j, tiles_ * L::kRows, u.values());
    if (given_.family == Family::kLaplace) {
      for (int64_t t = 0; t < tiles_; t++) u[t] = LaplaceDraw(u[t]);
    } else if (given_.family == Family::kUniform) {
      for (int64_t t = 0; t < tiles_; t++) u[t] = MultiplyAdd(u[t], T(2), T(-1));
    } else {
      static const NormalQuantile<T> quantile;
      for (int64_t t = 0; t < tiles_; t++) u[t] = quantile(Inside(u[t]));
    }
  }

  // Bailey's polar formula, for a density that falls with `1 + draw² / spread`.
  // Each step has a loop of its own, so that the processor can overlap its tiles.
  __attribute__((noinline)) void DrawStudent(const Streams& streams, int64_t offset, T df, T spread,
                                             Round<T>& draws) const {
    const T rate = -2 / df, most = std::log(std::numeric_limits<T>::max()) / 2;
    Round<T> angles;
    streams.Read(offset, tiles_ * L::kRows, draws.values());
    streams.Read(offset + given_.chunk_pairs * given_.features, tiles_ * L::kRows, angles.values());
    for (int64_t t = 0; t < tiles_; t++) draws[t] = Min(LogOfNormal(T(1) - draws[t]) * rate, most);
    for (int64_t t = 0; t < tiles_; t++) draws[t] = Expm1(draws[t]) * spread;
    for (int64_t t = 0; t < tiles_; t++) draws[t] = SquareRoot(draws[t]) * CosineOfTurns(angles[t]);
  }

  // Takes in one feature of a draw in the units of the fit.
  BJ_INLINE static void AddWhite(const L& white, L& tails, L& squares) {
    tails = tails * MultiplyAdd(white, white, T(1));
    squares = MultiplyAdd(white, white, squares);
  }

  // The log-density of independent Student-t values, less its peak.
  BJ_INLINE L LogTails(const L& product) const { return Log(product) * (T(given_.fitted_df + 1) / -2); }

  T LogFittedPeak(const T* fit) const { return fit[layout_.log_peak] + T(count_) * given_.fitted_peak; }

  // The log-density of the noise at `origin + steps`.
  __attribute__((noinline)) void LogNoise(const Round<T>* steps, const T* origin, Round<T>& found) const {
    const auto fold = [&](int64_t t, auto add) BJ_LAMBDA {
      L sum = T(0);
      for (int64_t j = 0; j < given_.features; j++) sum = add(sum, steps[j][t] + origin[j], j);
      return sum;
    };
    for (int64_t t = 0; t < tiles_; t++) {
      if (given_.family == Family::kLaplace) {
        found[t] = noise_peak_ - fold(t, [](const L& sum, const L& u, int64_t) BJ_LAMBDA { return sum + Abs(u); });
      } else if (given_.family == Family::kGaussian) {
        const L squared = fold(t, [](const L& sum, const L& u, int64_t) BJ_LAMBDA { return MultiplyAdd(u, u, sum); });
        found[t] = MultiplyAdd(squared, T(-0.5), noise_peak_);
      } else if (given_.family == Family::kUniform) {
        const L largest = fold(t, [](const L& most, const L& u, int64_t) BJ_LAMBDA { return Max(most, Abs(u)); });
        found[t] = Where(largest <= T(1), L(noise_peak_), -kInfinity<T>);
      } else {
        // With one df, a single logarithm serves. The product is held less 1, which keeps its digits at any df.
        const T inverse = 1 / common_df_;
        const L excess = fold(t, [&](const L& before, const L& u, int64_t) BJ_LAMBDA {
          const L term = u * u * inverse;
          return MultiplyAdd(before, term + T(1), term);
        });
        L sum = Log1p(excess) * (common_df_ + 1);
        if (!All(IsFinite(sum))) {
          sum = Where(IsFinite(sum), sum, fold(t, [&](const L& before, const L& u, int64_t j) BJ_LAMBDA {
                        return MultiplyAdd(Log1p(u * u / df_[j]), df_[j] + 1, before);
                      }));
        }
        found[t] = MultiplyAdd(sum, T(-0.5), noise_peak_);
      }
    }
  }

  // The draws lie `steps` from the point whose whitened residual is `origin`.
  __attribute__((noinline)) void Distances(const T* fit, const T* origin, const Round<T>* steps,
                                           Round<T>& squared) const {
    ForEachProduct<false>(fit + layout_.slopes, origin, steps,
                          [&](int64_t t, int64_t first, const auto& whitened) BJ_LAMBDA {
                            L sum = first ? squared[t] : T(0);
                            BJ_UNROLL for (const L& value : whitened) sum = MultiplyAdd(value, value, sum);
                            squared[t] = sum;
                          });
  }

  // The same from the squared lengths in the units of the fit. `step(j, t)` gives a feature's step from the mode.
  template <class Step>
  BJ_INLINE void Expand(const T* fit, const Round<T>& white_squares, Step step, Round<T>& squared) const {
    const T *gradient = fit + layout_.gradient, *bends = fit + layout_.bends, least = fit[layout_.least];
    ForEachBlock<4>(tiles_, [&](auto size, int64_t first) BJ_LAMBDA {
      L sums[size];
      Unrolled<size>([&](auto b) BJ_LAMBDA { sums[b] = white_squares[first + b] * T(given_.fitted_df); });
      for (int64_t j = 0; j < given_.features; j++) {
        Unrolled<size>([&](auto b) BJ_LAMBDA {
          const L value = step(j, first + b);
          sums[b] = MultiplyAdd(value, MultiplyAdd(value, bends[j], gradient[j]), sums[b]);
        });
      }
      Unrolled<size>([&](auto b) BJ_LAMBDA { squared[first + b] = sums[b] + least; });
    });
  }

  // The weights come in as the squared distances, and the logarithms of the fit's density over that of the noise.
  __attribute__((noinline)) void Finish(const T* fit, int64_t form, Weights<T>& weights) const {
    Round<T>& squared = weights.log_bounds;
    const T peak = given_.LogPeak(form, count_) + fit[layout_.log_det];
    T slope = -0.5;
    if (given_.class_df) {
      const T df = given_.class_df[form];
      slope *= df + T(count_);
      for (int64_t t = 0; t < tiles_; t++) squared[t] = Log1p(squared[t] / df);
    }
    for (int64_t t = 0; t < tiles_; t++) {
      const L log_ratio = weights.divisors[t];
      weights.log_bounds[t] = MultiplyAdd(squared[t], slope, peak) - Max(T(0), log_ratio);
      weights.divisors[t] = T(1) + ExpOfNegative(-Abs(log_ratio));
    }
  }

  // Calls `take(tile, first, values)` with the entries of `origin + matrix x` from `first` on, a block at a time.
  template <bool kIsBackward, class Take>
  BJ_INLINE void ForEachProduct(const T* matrix, const T* origin, const Round<T>* x, Take take) const {
    constexpr int64_t kStep = kIsBackward ? -1 : 1;
    const bool dense = given_.dense;
    const int64_t tiles = tiles_;
    if (kIsBackward) x += given_.features - 1;
    ForEachBlock(given_.features, [&](auto size, int64_t first) BJ_LAMBDA {
      constexpr int kSize = size;
      const T* start = matrix;
      for (int64_t t = 0; t < tiles; t++) {
        L sums[kSize];
        const Round<T>* column = x + (dense ? 0 : first * kStep);
        matrix = start;
        Unrolled<kSize>([&](auto b) BJ_LAMBDA { sums[b] = origin[first + b]; });
        const auto add = [&](auto begin, auto end) BJ_LAMBDA {
          const L value = (*column)[t];
          column += kStep;
          Unrolled<end - begin>([&](auto b)
                                    BJ_LAMBDA { sums[begin + b] = MultiplyAdd(*matrix++, value, sums[begin + b]); });
        };
        if (dense) {
          for (int64_t j = 0; j < first; j++) add(std::integral_constant<int, 0>(), size);
          Unrolled<kSize>([&](auto b) BJ_LAMBDA { add(b, size); });
        } else {
          Unrolled<kSize>([&](auto b) BJ_LAMBDA { add(b, std::integral_constant<int, b + 1>()); });
        }
        take(t, first, sums);
      }
    });
  }

  const NoisyRows<T>& given_;
  const FitLayout layout_;
  // The row, and how many of its features count.
  int64_t row_ = 0, count_ = 0, tiles_ = 0;
  const T* df_ = nullptr;
  // The df is NaN if the features differ in it.
  T noise_peak_ = 0, common_df_ = 0;
  Streams noise_streams_, white_streams_;
  Scratch<Round<T>> noise_, white_, moved_;
  Round<T> log_noise_, log_tails_, white_squares_;
  std::vector<T> zeros_;
};

}  // namespace bayes_jax::sampling
