// From the cotangents of the classes' scores to the weights with which each form sums the rows.
#pragma once

#include "cotangents.h"
#include "forms.h"

namespace bayes_jax {

// What the degrees of freedom of Student-t classes need for their cotangents.
template <class T>
struct DfSlopes {
  DfSlopes(const Call& call, const Forms<T>& forms, TaskSums<T>& sums)
      : totals(sums.Declare(call, "df", 1, 1, forms.forms)),
        peaks(call.Read<T>("peak_slopes", {forms.forms, forms.num_counts()})) {
    Require(!totals || (peaks && forms.df), "peak_slopes", "is missing");
  }

  SumPart totals;
  // The derivative of each log-density at its mean, for each number of features.
  const T* peaks;
};

// One thread's weights for a group of tiles.
template <class T>
class FormWeights {
  using L = Lanes<T>;

 public:
  FormWeights(const Forms<T>& forms, const DfSlopes<T>& df, const Head<T>& head, int64_t tiles)
      : forms_(forms),
        df_(df),
        differ_(forms.df || head.squared),
        densities_(tiles, forms.forms),
        distances_(differ_ ? tiles : 0, forms.forms),
        df_terms_(df.totals ? tiles : 0, forms.forms) {
    Require(!(head.squared && forms.log_proportions), "a mixture's distances", "have no backward pass");
  }

  // The cotangents of each form's log-density.
  const Tiles<L>& densities() const { return densities_; }
  // The cotangents of minus half its squared distance.
  const Tiles<L>& distances() const { return differ_ ? distances_ : densities_; }

  void Set(int64_t tile, const TileCotangents<T>& found, const typename Forms<T>::Scores& scores) {
    if (forms_.log_proportions) {
      ShareOut(found.relative, scores.by_component.data(), densities_[tile]);
    } else {
      std::copy_n(found.relative, forms_.forms, densities_[tile]);
    }
    for (int64_t k = 0; differ_ && k < forms_.forms; k++) {
      const L weight = forms_.df ? ThroughStudent(tile, k, scores) : densities_[tile][k];
      distances_[tile][k] = found.squared ? MultiplyAdd(found.squared[k], T(-2), weight) : weight;
    }
  }

  // Adds the cotangents of the log-densities to `counts`, and sums those of the degrees of freedom.
  void Add(int64_t tiles, const SumPart& counts, double* totals) const {
    AddColumns(densities_, tiles, forms_.forms, counts.In(totals));
    AddColumns(df_terms_, tiles, forms_.forms, df_.totals.In(totals));
  }

 private:
  // A component gets its class's cotangent times its responsibility.
  void ShareOut(const L* of_classes, const L* scores, L* to) const {
    const int64_t count = forms_.components;
    const T* log_proportions = forms_.log_proportions;
    for (int64_t c = 0; c < forms_.classes(); c++, scores += count, log_proportions += count, to += count) {
      L top = -kInfinity<T>, total = T(0);
      for (int64_t m = 0; m < count; m++) top = Max(to[m] = scores[m] + log_proportions[m], top);
      for (int64_t m = 0; m < count; m++) total = total + (to[m] = ExpOfNegative(to[m] - top));
      const L scale = of_classes[c] / Max(total, T(1));
      for (int64_t m = 0; m < count; m++) to[m] = to[m] * scale;
    }
  }

  L ThroughStudent(int64_t tile, int64_t k, const typename Forms<T>::Scores& scores) {
    const T df = forms_.df[k];
    const L weight = densities_[tile][k], squared = Where(IsFinite(scores.squared[k]), scores.squared[k], T(0));
    const L ratio = (scores.Dimensions() + df) / (squared + df);
    if (df_.totals) {
      const L relative = squared / df;
      df_terms_[tile][k] = weight * MultiplyAdd(ratio * relative - Log1p(relative), T(0.5), scores.At(df_.peaks, k));
    }
    return weight * ratio;
  }

  const Forms<T>& forms_;
  const DfSlopes<T>& df_;
  const bool differ_;
  Tiles<L> densities_, distances_, df_terms_;
};

}  // namespace bayes_jax
