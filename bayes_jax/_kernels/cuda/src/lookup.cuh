// `lookup`: a thread sums a group of classes at a time, and reads their entries for a value four at a time.
//
// The `entries` of a group have a row for each value, and then one of zeros for gaps. They come through the cache,
// since each lane wants another row.
#pragma once

#include "scores.cuh"

class Scorer {
  static constexpr int kColumns = 16;

 public:
  static constexpr bool kMayOverflow = false, kIsRelative = false;
  using Shared = Reader::Shared;
  struct Local {};

  BJ_DEVICE Scorer(const Operands& operands, Shared& shared, Local& /*local*/) : operands_(operands), shared_(shared) {}

  template <class Visit>
  BJ_DEVICE void ForEachClass(Visit visit) {
    BJ_LOOP for (int first = 0; first < kClasses; first += kGroup) {
      const Floats entries = Floats::At(operands_.entries + static_cast<long long>(first) * (kValues + 1));
      float sums[kGroup] = {}, nan_if_bad = *operands_.nan_if_invalid;
      BJ_LOOP for (int start = 0; start < kFeatures; start += kColumns) {
        float x[kColumns];
        Reader::Read(operands_, operands_.x, shared_, 0, start, x);
        BJ_UNROLL for (int j = 0; j < Min(kColumns, kFeatures); j++) {
          if (start + j >= kFeatures) break;
          const int place = PlaceOf(start + j, x[j]);
          nan_if_bad = NanUnless(place >= 0, nan_if_bad);
          const Floats terms{entries.quads + static_cast<long long>(Max(place, 0)) * (kGroup / 4)};
          BJ_UNROLL for (int k = 0; k < kGroup; k++) sums[k] += terms[k];
        }
      }
      BJ_UNROLL for (int k = 0; k < kGroup; k++) {
        if (first + k >= kClasses) break;
        const float total = sums[k] + nan_if_bad;
        const Scores scores = {{total, total, 0, false}};
        visit(first + k, scores);
      }
    }
  }

 private:
  // The value's row of the entries, or -1 if it is bad.
  BJ_DEVICE int PlaceOf(int feature, float x) const {
    const int start = operands_.starts[feature], size = operands_.starts[feature + 1] - start;
    if (kMissing && (!IsNumber(x) || (!has::edges && x == -1))) return kValues;
    if constexpr (!has::edges) return x >= 0 && x < float(size) && x == floorf(x) ? start + int(x) : -1;
    const float position = x - operands_.origins[feature];
    int code = 0;
    BJ_UNROLL for (int bit = kSearchBits - 1; bit >= 0; bit--) {
      const int trial = Min(code + (1 << bit), size - 1);
      code = position >= operands_.edges[start + trial] ? trial : code;
    }
    return IsUsable(x) ? start + code : -1;
  }

  const Operands& operands_;
  Shared& shared_;
};

#include "scoring.cuh"
