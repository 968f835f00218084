// What a scorer finds for one row and one class. `operands/rows.py` describes the fields, under `Scores`.
#pragma once

#include "rows.cuh"

struct Score {
  float relative, log_likelihood, squared;
  bool outlying;
};

using Scores = Score[kRowsPerThread];
