// A row's most probable classes, best first. Of equals, the lower index comes first.
#pragma once

#include "decision.cuh"

// A thread keeps this many in its registers. Each further group takes another pass over the classes.
constexpr int kRanksAtOnce = Min(Max(kTop, 1), 16);

class Ranking {
 public:
  BJ_DEVICE Ranking() { Clear(); }

  // The classes must come in rising order.
  BJ_DEVICE void Add(int c, float discriminant) {
    Entry carried{discriminant, c};
    if (kTop > kRanksAtOnce && !last_written_.IsBefore(carried)) return;
    if (!best_[kRanksAtOnce - 1].YieldsTo(discriminant)) return;
    BJ_UNROLL for (int rank = 0; rank < kRanksAtOnce; rank++) {
      const Entry held = best_[rank];
      const bool yields = held.YieldsTo(discriminant);
      best_[rank] = yields ? carried : held;
      carried = yields ? held : carried;
    }
  }

  BJ_DEVICE void StartNextGroup() {
    last_written_ = best_[kRanksAtOnce - 1];
    Clear();
  }

  BJ_DEVICE void Write(const Operands& operands, long long row, int first_rank, const LogSum& posterior) const {
    const bool is_valid = IsFinite(posterior.Top());
    const float log_total = NanUnless(is_valid, log1pf(posterior.others));
    BJ_UNROLL for (int rank = 0; rank < kRanksAtOnce; rank++) {
      if (row >= operands.rows || first_rank + rank >= kTop) break;
      const long long at = row * kTop + first_rank + rank;
      if constexpr (has::top_indices) Store(operands.top_indices, at, is_valid ? best_[rank].index : kInvalid);
      if constexpr (has::top_log_posterior) {
        Store(operands.top_log_posterior, at, (best_[rank].discriminant - posterior.largest) - log_total);
      }
    }
  }

 private:
  struct Entry {
    float discriminant;
    // It is negative while the place is empty.
    int index;

    BJ_DEVICE bool YieldsTo(float later) const { return later > discriminant || index < 0; }
    BJ_DEVICE bool IsBefore(const Entry& other) const {
      return discriminant > other.discriminant || (discriminant == other.discriminant && index < other.index);
    }
  };

  template <class T, class Value>
  BJ_DEVICE static void Store(T* to, long long at, Value value) {
    to[at] = T(value);
  }

  BJ_DEVICE void Clear() { BJ_UNROLL for (int rank = 0; rank < kRanksAtOnce; rank++) best_[rank] = {0, -1}; }

  Entry best_[kRanksAtOnce];
  Entry last_written_ = {Infinity(), -1};
};
