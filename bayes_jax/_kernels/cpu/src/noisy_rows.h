// The operands of `quadratic_sampled`, which `native/sampled.py` describes.
#pragma once

#include "noise.h"
#include "rows.h"
#include "threefry.h"

namespace bayes_jax::sampling {

// The place of an entry in a lower triangle that is stored row by row.
constexpr int64_t Packed(int64_t i, int64_t j) { return i * (i + 1) / 2 + j; }

template <class T>
class NoisyRows {
 public:
  explicit NoisyRows(const Call& call)
      : rows(call.Required("x").WithShape({kAny, kAny}).shape[0]),
        features(call.Required("x").shape[1]),
        classes(call.Required("means").WithShape({kAny, features}).shape[0]),
        dense(call.Has("dense")),
        entries(dense ? Packed(features, 0) : features),
        family(FamilyOf(call)),
        refinements(Count(call, "refinements", 0)),
        newton_steps(Count(call, "newton_steps")),
        fitted_df(Count(call, "fitted_df")),
        chunk_pairs(Count(call, "chunk_pairs")),
        pairs(Count(call, "chunks") * chunk_pairs),
        x(call.Required("x").As<T>({rows, features})),
        scales(call.Required("scales").As<T>({rows, features})),
        noise_df(family == Family::kStudent ? call.Required("df").As<T>({rows, features}) : nullptr),
        noise_peaks(call.Required("noise_peaks").As<T>({rows, features})),
        fitted_peak(*call.Required("fitted_peak").As<T>({})),
        class_df(call.Read<T>("class_df", {classes})),
        forms(ReadForms(call)),
        log_peaks_(call.Required("log_peaks").As<T>({class_df ? classes : 1, features + 1})),
        used_(call.Required("used").As<bool>({features})),
        visible_(call.Read<bool>("visible", {rows, features})),
        keys_(static_cast<const Key*>(call.Required("keys").WithShape({rows, 2}).data)) {
    Require(call.Required("keys").type == Type::kU32, "keys", "has the wrong dtype");
  }

  bool Counts(int64_t row, int64_t j) const { return used_[j] && (!visible_ || visible_[row * features + j]); }
  Key KeyOf(int64_t row) const { return keys_[row]; }
  // The log-density at the mean of a class with a unit scale, and `count` features.
  T LogPeak(int64_t form, int64_t count) const { return log_peaks_[(class_df ? form : 0) * (features + 1) + count]; }

  const int64_t rows, features, classes;
  const bool dense;
  // Those of a lower triangle, or of a diagonal.
  const int64_t entries;
  const Family family;
  const int64_t refinements, newton_steps, fitted_df, chunk_pairs, pairs;
  const T *const x, *const scales, *const noise_df, *const noise_peaks;
  const T fitted_peak;
  const T* const class_df;
  // Each class's mean, its remainder, and the entries of its factor.
  const RowTable<T> forms;

 private:
  static Family FamilyOf(const Call& call) {
    if (call.Has("gaussian")) return Family::kGaussian;
    if (call.Has("laplace")) return Family::kLaplace;
    if (call.Has("uniform")) return Family::kUniform;
    Require(call.Has("student_t"), "the family of the noise", "is missing");
    return Family::kStudent;
  }

  static int64_t Count(const Call& call, std::string_view name, int least = 1) {
    const int32_t count = *call.Required(name).As<int32_t>({});
    Require(count >= least, name, "is too small");
    return count;
  }

  RowTable<T> ReadForms(const Call& call) const {
    Require(classes > 0 && features > 0, "means", "has the wrong shape");
    const int64_t stack = call.Has("tied") ? 1 : classes, width = 2 * features + entries;
    const Operand& given = call.Required("factors");
    const T* factors = dense ? given.As<T>({stack, features, features}) : given.As<T>({stack, features});
    const T* high = call.Required("means").As<T>({classes, features});
    const T* low = call.Required("mean_remainders").As<T>({classes, features});
    const Scratch<T> table(classes * width);
    T* to = table.data();
    for (int64_t form = 0; form < classes; form++) {
      to = std::copy_n(high + form * features, features, to);
      to = std::copy_n(low + form * features, features, to);
      const T* factor = factors + form % stack * features * (dense ? features : 1);
      if (!dense) to = std::copy_n(factor, features, to);
      for (int64_t i = 0; dense && i < features; i++) to = std::copy_n(factor + i * features, i + 1, to);
    }
    return {table.data(), classes, width};
  }

  const T* log_peaks_;
  const bool *used_, *visible_;
  const Key* keys_;
};

}  // namespace bayes_jax::sampling
