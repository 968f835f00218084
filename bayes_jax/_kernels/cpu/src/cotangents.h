// From the cotangents of a head's outputs back to those of a tile's class scores, and of the log-priors.
#pragma once

#include "decision.h"
#include "task_sums.h"

namespace bayes_jax {

// The call of the forward pass, with each cotangent in the place of its output.
inline Call WithCotangentsAsOutputs(Call call) {
  constexpr std::string_view kPrefix = "cotangent_";
  call.outputs.clear();
  for (Operand operand : call.inputs) {
    if (operand.name.substr(0, kPrefix.size()) != kPrefix) continue;
    operand.name.remove_prefix(kPrefix.size());
    call.outputs.push_back(operand);
  }
  return call;
}

// One value for each class, which is 0 for a bad row.
template <class T>
struct TileCotangents {
  // These two are one array, which has the sum of both, unless they were asked for apart.
  const Lanes<T>*relative, *log_likelihood;
  // It is null if it is 0.
  const Lanes<T>* squared;
};

// Writes a tile's columns to the rows of an output, if that was asked for.
template <class T>
class TileWriter {
 public:
  TileWriter(T* output, int64_t columns) : output_(output), columns_(columns), staging_(output ? columns : 0) {}

  explicit operator bool() const { return output_; }
  void Write(const Lanes<T>* from, int64_t start, int64_t count) const {
    if (output_) WriteRows(from, columns_, count, staging_, output_ + start * columns_);
  }

 private:
  T* output_;
  int64_t columns_;
  Staging<T> staging_;
};

// One thread's backward pass through a head that has no calibration. The head's outputs hold their cotangents.
template <class T>
class HeadBackward {
  using L = Lanes<T>;
  using Flags = typename L::Flags;

 public:
  static void Check(const Head<T>& head) {
    Require(!head.action && !head.risk && !head.confidence && !head.top && !head.calibration.curve, "this head",
            "has no backward pass");
  }

  HeadBackward(const Head<T>& head, bool apart)
      : head_(head),
        classes_(head.classes),
        log_priors_(head.log_priors),
        posterior_(classes_),
        relative_(classes_),
        log_likelihood_(apart ? classes_ : 0),
        squared_(head.squared ? classes_ : 0),
        of_log_posterior_(ReaderOf(head.log_posterior, classes_)),
        of_posterior_(ReaderOf(head.posterior, classes_)),
        of_relative_(ReaderOf(head.relative, classes_)),
        of_log_likelihood_(ReaderOf(head.log_likelihood, classes_)),
        of_log_discriminant_(ReaderOf(head.log_discriminant, classes_)),
        of_squared_(ReaderOf(head.squared, classes_)),
        of_log_evidence_(ReaderOf(head.log_evidence, 1)) {}

  // Also sets `log_priors` to their cotangent in each row.
  TileCotangents<T> Find(const TileScores<T>& scores, int64_t start, L* log_priors) {
    L *relative = relative_.data(), *log_likelihood = log_likelihood_.data() ? log_likelihood_.data() : relative;
    log_priors_.MoveTo(start);
    if (of_log_posterior_ || of_posterior_) {
      ThroughPosterior(scores.relative, start, log_priors);
    } else {
      std::fill_n(log_priors, classes_, L(T(0)));
    }
    std::copy_n(log_priors, classes_, relative);
    if (log_likelihood != relative) std::fill_n(log_likelihood, classes_, L(T(0)));
    if (of_relative_) {
      const L* given = of_relative_->Read(start);
      for (int64_t c = 0; c < classes_; c++)
        relative[c] = relative[c] + Where(IsNumber(scores.relative[c]), given[c], T(0));
    }
    if (of_log_evidence_)
      ThroughEvidence(scores.log_likelihood, *of_log_evidence_->Read(start), log_likelihood, log_priors);
    if (of_log_likelihood_ || of_log_discriminant_ || of_squared_) {
      const Flags is_scored = head_.IsScored(scores.log_likelihood);
      const auto add = [&](std::optional<TileReader<T>>& reader, L* to, L* also) {
        const L* given = reader ? reader->Read(start) : nullptr;
        for (int64_t c = 0; given && c < classes_; c++) {
          const L kept = Where(is_scored, given[c], T(0));
          to[c] = to[c] + kept;
          if (also) also[c] = also[c] + kept;
        }
      };
      if (of_squared_) std::fill_n(squared_.data(), classes_, L(T(0)));
      add(of_log_likelihood_, log_likelihood, nullptr);
      add(of_log_discriminant_, log_likelihood, log_priors);
      add(of_squared_, squared_.data(), nullptr);
    }
    return {relative, log_likelihood, squared_.data()};
  }

 private:
  std::optional<TileReader<T>> ReaderOf(const T* cotangent, int64_t columns) const {
    if (!cotangent) return std::nullopt;
    return TileReader<T>({cotangent, kTypeOf<T>, head_.rows, columns});
  }

  // The most probable class gets minus the sum of the others. Its own formula would cancel in a confident row.
  void ThroughPosterior(const L* scores, int64_t start, L* to) {
    posterior_.Start(scores, log_priors_);
    posterior_.Weigh();
    const L *weights = posterior_.weights.data(), scale = T(1) / posterior_.total, best = posterior_.most_probable;
    const L* of_log = of_log_posterior_ ? of_log_posterior_->Read(start) : nullptr;
    if (of_posterior_) {
      const L* given = of_posterior_->Read(start);
      for (int64_t c = 0; c < classes_; c++)
        to[c] = MultiplyAdd(weights[c] * scale, given[c], of_log ? of_log[c] : T(0));
      of_log = to;
    }
    L total = T(0), others = T(0), place = T(0);
    for (int64_t c = 0; c < classes_; c++) total = total + of_log[c];
    const L slope = -(total * scale);
    const Flags is_invalid = !IsFinite(posterior_.top);
    for (int64_t c = 0; c < classes_; c++, place = place + T(1)) {
      to[c] = Where(is_invalid | (best == place), T(0), MultiplyAdd(weights[c], slope, of_log[c]));
      others = others - to[c];
    }
    place = T(0);
    for (int64_t c = 0; c < classes_; c++, place = place + T(1)) to[c] = Where(best == place, others, to[c]);
  }

  void ThroughEvidence(const L* scores, const L& cotangent, L* log_likelihood, L* log_priors) {
    posterior_.Start(scores, log_priors_);
    posterior_.Weigh();
    const Flags is_valid = IsFinite(posterior_.top);
    const L scale = cotangent / posterior_.total;
    for (int64_t c = 0; c < classes_; c++) {
      const L share = Where(is_valid, posterior_.weights[c] * scale, T(0));
      log_likelihood[c] = log_likelihood[c] + share;
      log_priors[c] = log_priors[c] + share;
    }
  }

  const Head<T>& head_;
  const int64_t classes_;
  SettingReader<T> log_priors_;
  Posterior<T> posterior_;
  Scratch<L> relative_, log_likelihood_, squared_;
  std::optional<TileReader<T>> of_log_posterior_, of_posterior_, of_relative_, of_log_likelihood_, of_log_discriminant_,
      of_squared_, of_log_evidence_;
};

}  // namespace bayes_jax
