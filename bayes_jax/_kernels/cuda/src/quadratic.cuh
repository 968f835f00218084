// `quadratic`: whole rows, under forms that each have a covariance of their own.
#pragma once

#include "whitening.cuh"

// After its fields, a record has the terms of the whitening.
class OwnDistances {
 public:
  using Shared = Reader::Shared;
  struct Local {};

  BJ_DEVICE OwnDistances(const Operands& operands, Shared& shared, Local& /*local*/) {
    BJ_EACH_ROW(r) {
      Reader::Read(operands, operands.x, shared, r, 0, x_[r]);
      count[r] = *operands.num_used;
    }
  }

  BJ_DEVICE void Prepare(Records& /*records*/) { BJ_EACH_ROW(r) nan_if_bad[r] = NanIfUnusable(x_[r]); }

  BJ_DEVICE void Measure(int /*form*/, Floats record, Distance (&measured)[kRowsPerThread]) const {
    float squared[kRowsPerThread] = {};
    AddWhitenedSquares(record.After(kFields), x_, squared);
    BJ_EACH_ROW(r) measured[r] = {squared[r], 0, record[kLogDet]};
  }

  float nan_if_bad[kRowsPerThread];
  int count[kRowsPerThread];

 private:
  RowValues x_;
};

using Scorer = FormScorer<OwnDistances>;

#include "scoring.cuh"
