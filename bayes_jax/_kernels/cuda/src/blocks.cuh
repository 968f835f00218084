// `blocks`: the scorers of a table's blocks of columns take turns, and add their scores up in shared memory.
//
// `program.py` writes each one's source into a namespace of its own, and lists them in `BJ_EACH_PART`.
#pragma once

#include "scores.cuh"

class Scorer {
  static constexpr int kLikelihood = kWithDensity, kSquared = kLikelihood + has::squared_mahalanobis;

  // The parts' own dynamic memory comes first. Each thread reads only the totals that it wrote itself.
  struct Dynamic {
    char parts[kPartSharedBytes];
    float totals[kSquared + 1][kClasses][kThreads];
  };

 public:
#define BJ_MAY_OVERFLOW(part) part::Scorer::kMayOverflow ||
  static constexpr bool kMayOverflow = BJ_EACH_PART(BJ_MAY_OVERFLOW) false;
  static constexpr bool kIsRelative = kWithDensity;
#define BJ_SHARED(part) part::Scorer::Shared of_##part;
  union Shared {
    BJ_EACH_PART(BJ_SHARED)
  };
  struct Local {};

  BJ_DEVICE Scorer(const Operands& operands, Shared& shared, Local& /*local*/) {
    BJ_LOOP for (int at = 0; at < (kSquared + 1) * kClasses; at++) Total(at / kClasses, at % kClasses) = 0;
#define BJ_ADD(part) Add<part::Scorer, part::Scores>(part::Select(operands), shared.of_##part);
    BJ_EACH_PART(BJ_ADD)
  }

  template <class Visit>
  BJ_DEVICE void ForEachClass(Visit visit) {
    BJ_LOOP for (int c = 0; c < kClasses; c++) {
      const Scores scores = {{Total(0, c), Total(kLikelihood, c), Total(kSquared, c), false}};
      visit(c, scores);
    }
  }

 private:
  BJ_DEVICE static float& Total(int field, int c) { return DynamicShared<Dynamic>().totals[field][c][threadIdx.x]; }

  template <class Part, class PartScores, class PartOperands>
  BJ_DEVICE static void Add(const PartOperands& operands, typename Part::Shared& shared) {
    // The part before may still be reading the same shared memory.
    __syncthreads();
    typename Part::Local local;
    Part(operands, shared, local).ForEachClass([&](int c, const PartScores& scores) {
      Total(0, c) += scores[0].relative;
      if constexpr (kWithDensity) Total(kLikelihood, c) += scores[0].log_likelihood;
      if constexpr (has::squared_mahalanobis) Total(kSquared, c) += scores[0].squared;
    });
  }
};

#include "scoring.cuh"
