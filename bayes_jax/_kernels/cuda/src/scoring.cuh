// The kernel of every scoring operation. It writes the outputs of `outputs.py` from the scores of a `Scorer`.
//
// One pass over the classes finds the posterior's largest term and its total. A loss, and each output that has a
// value for every class, takes one more. Those read the scores from shared memory, or find them again if they do
// not fit there.
#pragma once

#include "calibration.cuh"
#include "decision.cuh"
#include "ranking.cuh"

constexpr bool kDecides = has::action || has::risk || has::confidence;
constexpr bool kWritesLikelihoods = has::log_likelihood || has::log_discriminant || has::squared_mahalanobis;
constexpr bool kWritesClasses =
    kWritesLikelihoods || has::relative || has::outlying || has::posterior || has::log_posterior;
constexpr bool kRanks = has::top_indices || has::top_log_posterior;
constexpr bool kRevisits = kWritesClasses || (kRanks && kTop > kRanksAtOnce) || (kDecides && kWeighsClasses) ||
                           (has::log_weights && has::risk);

using Writer = ClassWriter<kWritesClasses>;

// The fields of the scores that later passes read.
class KeptScores {
  static constexpr int kLikelihood = CalibratedScorer::kIsRelative && kWritesLikelihoods;
  static constexpr int kSquared = kLikelihood + has::squared_mahalanobis, kOutlying = kSquared + has::outlying;
  static constexpr int kRoom = kSharedBytes - 32 - sizeof(Scorer::Shared) - sizeof(Writer);

 public:
  static constexpr bool kIsUsed = kRevisits && kClasses <= kRoom / ((kOutlying + 1) * kBlockRows * 4);

  BJ_DEVICE void Put(int c, int r, const Score& score) {
    At(0, c, r) = score.relative;
    if constexpr (kLikelihood > 0) At(kLikelihood, c, r) = score.log_likelihood;
    if constexpr (has::squared_mahalanobis) At(kSquared, c, r) = score.squared;
    if constexpr (has::outlying) At(kOutlying, c, r) = score.outlying;
  }
  BJ_DEVICE Score Get(int c, int r) {
    return {At(0, c, r), At(kLikelihood, c, r), At(kSquared, c, r), At(kOutlying, c, r) != 0};
  }

 private:
  // Each thread reads only what it wrote itself, so no barrier is needed.
  BJ_DEVICE float& At(int field, int c, int r) {
    return values_[(field * kClasses + c) * kBlockRows + PlaceInBlock(r)];
  }

  float values_[kIsUsed ? (kOutlying + 1) * kClasses * kBlockRows : 1];
};

struct SharedMemory {
  Scorer::Shared scorer;
  Writer writer;
  KeptScores kept;
};

static_assert(sizeof(SharedMemory) <= kSharedBytes);

// What the first pass finds of a row. The compiler drops the parts that no output needs.
struct RowSummary {
  // `chooser` has the rule's own weights in the priors' place, if it has any.
  LogSum posterior, chooser, evidence, likelihoods;
  Ranking ranking;
  bool is_outlier = true;

  BJ_DEVICE void Add(const Settings& settings, int c, const Score& score) {
    const float discriminant = score.relative + settings.log_priors[c];
    posterior.Add(c, discriminant);
    if constexpr (kRanks) ranking.Add(c, discriminant);
    if constexpr (has::log_weights) chooser.Add(c, score.relative + settings.log_weights[c]);
    if constexpr (CalibratedScorer::kIsRelative) evidence.Add(c, score.log_likelihood + settings.log_priors[c]);
    likelihoods.Add(c, score.log_likelihood);
    is_outlier &= score.outlying || !(discriminant > -Infinity());
  }
  BJ_DEVICE const LogSum& Chooser() const { return has::log_weights ? chooser : posterior; }
  BJ_DEVICE const LogSum& Evidence() const { return CalibratedScorer::kIsRelative ? evidence : posterior; }
};

BJ_DEVICE bool IsScored(const LogSum& sum) {
  return Scorer::kMayOverflow ? IsFinite(sum.Top()) : sum.Top() < Infinity();
}

// One thread's rows, from their scores to their outputs.
class Summarizer {
 public:
  BJ_DEVICE Summarizer(const Operands& operands, SharedMemory& shared, CalibratedScorer& scorer)
      : operands_(operands), shared_(shared), scorer_(scorer) {
    BJ_EACH_ROW(r) settings_[r].Find(operands, RowToRead(operands, PlaceInBlock(r)));
    scorer.ForEachClass([&](int c, const Scores& scores) {
      BJ_EACH_ROW(r) {
        rows_[r].Add(settings_[r], c, scores[r]);
        if constexpr (KeptScores::kIsUsed) shared.kept.Put(c, r, scores[r]);
      }
    });
  }

  BJ_DEVICE void WriteDecisions() {
    Decision decisions[kRowsPerThread];
    Decide(decisions);
    if constexpr (has::log_weights && has::risk) FindRisksUnderPriors(decisions);
    BJ_EACH_ROW(r) {
      Decision& decision = decisions[r];
      if constexpr (has::log_outlier_level) {
        decision.action = rows_[r].is_outlier ? kOutlier : decision.action;
        decision.is_valid &= IsNumber(*operands_.log_outlier_level);
      }
      const float total =
          NanUnless(decision.is_valid && IsFinite(rows_[r].posterior.Top()), rows_[r].posterior.Total());
      if constexpr (has::action)
        WriteRow(operands_, operands_.action, r, decision.is_valid ? decision.action : kInvalid);
      if constexpr (has::risk) WriteRow(operands_, operands_.risk, r, decision.risk / total);
      if constexpr (has::confidence) WriteRow(operands_, operands_.confidence, r, 1 / total);
    }
  }

  BJ_DEVICE void WriteEvidence() {
    BJ_EACH_ROW(r) {
      const LogSum& evidence = rows_[r].Evidence();
      WriteRow(operands_, operands_.log_evidence, r, NanUnless(IsScored(evidence), evidence.Value()));
    }
  }

  BJ_DEVICE void WriteBestClasses() {
    BJ_LOOP for (int first = 0; first < kTop; first += kRanksAtOnce) {
      if (kTop > kRanksAtOnce && first > 0) {
        BJ_EACH_ROW(r) rows_[r].ranking.StartNextGroup();
        Revisit([&](int c, const Scores& scores) {
          BJ_EACH_ROW(r) rows_[r].ranking.Add(c, scores[r].relative + settings_[r].log_priors[c]);
        });
      }
      BJ_EACH_ROW(r) rows_[r].ranking.Write(operands_, FirstRow() + PlaceInBlock(r), first, rows_[r].posterior);
    }
  }

  BJ_DEVICE void WriteClasses() {
    float nan_if_bad[kRowsPerThread], total[kRowsPerThread], log_total[kRowsPerThread];
    BJ_EACH_ROW(r) {
      const LogSum& posterior = rows_[r].posterior;
      nan_if_bad[r] = NanUnless(IsScored(rows_[r].likelihoods), 0);
      total[r] = NanUnless(IsFinite(posterior.Top()), posterior.Total());
      log_total[r] = NanUnless(IsFinite(posterior.Top()), log1pf(posterior.others));
    }
    using ScoreRef = const Score&;
    Write<has::relative>(operands_.relative, [&](ScoreRef score, int, int) { return score.relative; });
    Write<has::outlying>(operands_.outlying, [&](ScoreRef score, int, int) { return float(score.outlying); });
    Write<has::squared_mahalanobis>(operands_.squared_mahalanobis,
                                    [&](ScoreRef score, int, int r) { return score.squared + nan_if_bad[r]; });
    Write<has::log_likelihood>(operands_.log_likelihood,
                               [&](ScoreRef score, int, int r) { return score.log_likelihood + nan_if_bad[r]; });
    Write<has::log_discriminant>(operands_.log_discriminant, [&](ScoreRef score, int c, int r) {
      return score.log_likelihood + nan_if_bad[r] + settings_[r].log_priors[c];
    });
    Write<has::posterior>(operands_.posterior,
                          [&](ScoreRef score, int c, int r) { return expf(LogWeight(score, c, r)) / total[r]; });
    Write<has::log_posterior>(operands_.log_posterior,
                              [&](ScoreRef score, int c, int r) { return LogWeight(score, c, r) - log_total[r]; });
  }

 private:
  template <class Visit>
  BJ_DEVICE void Revisit(Visit visit) {
    if constexpr (KeptScores::kIsUsed) {
      BJ_LOOP for (int c = 0; c < kClasses; c++) {
        Scores scores;
        BJ_EACH_ROW(r) scores[r] = shared_.kept.Get(c, r);
        visit(c, scores);
      }
    } else {
      scorer_.ForEachClass(visit);
    }
  }

  BJ_DEVICE float LogWeight(const Score& score, int c, int r) const {
    return (score.relative + settings_[r].log_priors[c]) - rows_[r].posterior.largest;
  }

  BJ_DEVICE void Decide(Decision (&decisions)[kRowsPerThread]) {
    BJ_EACH_ROW(r) decisions[r].Start(rows_[r].Chooser());
    if constexpr (kWeighsClasses) {
      BJ_LOOP for (int first = 0; first < Max(kActions, 1); first += kActionsAtOnce) {
        BJ_EACH_ROW(r) decisions[r].StartGroup();
        Revisit([&](int c, const Scores& scores) {
          BJ_EACH_ROW(r) {
            const float discriminant = scores[r].relative + settings_[r].log_weights[c];
            const float weight = expf(discriminant - rows_[r].Chooser().largest);
            decisions[r].AddClass(settings_[r], first, c, discriminant, weight);
          }
        });
        BJ_EACH_ROW(r) decisions[r].EndGroup(first);
      }
    }
    BJ_EACH_ROW(r) decisions[r].Finish(settings_[r], rows_[r].Chooser());
  }

  BJ_DEVICE void FindRisksUnderPriors(Decision (&decisions)[kRowsPerThread]) {
    BJ_EACH_ROW(r) decisions[r].risk = 0;
    Revisit([&](int c, const Scores& scores) {
      BJ_EACH_ROW(r) {
        const int action = decisions[r].action;
        const float cost = has::loss ? settings_[r].Loss(Max(action, 0), c) : float(action != c);
        decisions[r].risk = fmaf(cost, expf(LogWeight(scores[r], c, r)), decisions[r].risk);
      }
    });
  }

  template <bool kIsWanted, class T, class Value>
  BJ_DEVICE void Write(T* to, Value value) {
    if constexpr (kIsWanted) {
      Revisit([&](int c, const Scores& scores) {
        float values[kRowsPerThread];
        BJ_EACH_ROW(r) values[r] = value(scores[r], c, r);
        shared_.writer.Write(operands_, to, c, values);
      });
    }
  }

  const Operands& operands_;
  SharedMemory& shared_;
  CalibratedScorer& scorer_;
  Settings settings_[kRowsPerThread];
  RowSummary rows_[kRowsPerThread];
};

extern "C" __global__ void __launch_bounds__(kThreads, kMinBlocks) bayes_jax_kernel(const Operands operands) {
  __shared__ SharedMemory shared;
  Scorer::Local local;
  Scorer scorer(operands, shared.scorer, local);
  CalibratedScorer calibrated(operands, scorer);
  Summarizer summarizer(operands, shared, calibrated);
  if constexpr (kDecides) summarizer.WriteDecisions();
  if constexpr (has::log_evidence) summarizer.WriteEvidence();
  if constexpr (kRanks) summarizer.WriteBestClasses();
  if constexpr (kWritesClasses) summarizer.WriteClasses();
}
