// Gaps and error bars in rows whose Cholesky factor is too large for one thread. A few lanes share each factor, and
// take their rows in turn. The rows lie in shared memory, where all of them can read.
#pragma once

#include "ptx.cuh"
#include "shared_rows.cuh"

// A row factors the block of its visible features or, as in `GapWhitening`, that of its few hidden ones.
constexpr int kLargestBlock = has::errors ? kFeatures : kFeatures / 2;

// A Cholesky factor whose rows are dealt out to a team of lanes, with one vector beside it.
template <int kSize>
class TeamCholesky {
  // The entries that a lane can hold. Filling gaps in takes registers of its own.
  static constexpr int kRoom = has::errors ? 128 : 48;

  __host__ __device__ static constexpr int TeamFor(int lanes) {
    return lanes * Packed(RoundUp(kSize, lanes) / lanes, 0) <= kRoom ? lanes : TeamFor(2 * lanes);
  }

 public:
  // These are the fewest lanes whose registers hold it.
  static constexpr int kTeam = TeamFor(1), kShare = RoundUp(kSize, kTeam) / kTeam;

  // The row of the matrix that is this lane's `q`th.
  BJ_DEVICE int RowOf(int q) const { return q * kTeam + member; }

  template <class T>
  BJ_DEVICE static T FromMember(T value, int member) {
    return kTeam == 1 ? value : __shfl_sync(kAllLanes, value, member, kTeam);
  }

  // Factors the leading `size` rows of `entry(q, k)`, and multiplies the vector by L⁻¹. It gives -½ ln |block|.
  // No team of the warp has more rows than the `largest`.
  template <class Entry>
  BJ_DEVICE float Factor(Entry entry, int size, int largest) {
    BJ_UNROLL for (int q = 0; q < kShare; q++) {
      BJ_UNROLL for (int k = 0; k < kSize; k++) {
        if (k / kTeam <= q) lower_[q][k] = RowOf(q) < size ? entry(q, k) : 0;
      }
    }
    LogProduct determinant;
    BJ_UNROLL for (int j = 0; j < kSize; j++) {
      if (j % 4 == 0 && j > 0 && j >= largest) break;
      const int first = j / kTeam;
      const float pivot = FromMember(lower_[first][j], j % kTeam), inverse = rsqrtf(j < size ? pivot : 1);
      const float solved = FromMember(vector[first], j % kTeam) * inverse;
      determinant.Times(inverse);
      BJ_UNROLL for (int q = 0; q < kShare; q++) {
        if (q < first) continue;
        // The diagonal keeps the inverse of its pivot.
        lower_[q][j] = q > first || RowOf(q) > j ? lower_[q][j] * inverse : RowOf(q) == j ? inverse : 0;
        vector[q] = q == first && RowOf(q) == j ? solved : fmaf(-lower_[q][j], solved, vector[q]);
      }
      BJ_UNROLL for (int k = 0; k < kSize; k++) {
        if (k <= j) continue;
        const float factor = FromMember(lower_[k / kTeam][j], k % kTeam);
        BJ_UNROLL for (int q = 0; q < kShare; q++) {
          if (q >= k / kTeam) lower_[q][k] = fmaf(-lower_[q][j], factor, lower_[q][k]);
        }
      }
    }
    return determinant.Value();
  }

  // Multiplies the vector by L⁻ᵀ.
  BJ_DEVICE void Backward() {
    BJ_UNROLL for (int j = kSize - 1; j >= 0; j--) {
      const int first = j / kTeam;
      float known = RowOf(first) > j ? lower_[first][j] * vector[first] : 0;
      BJ_UNROLL for (int q = 0; q < kShare; q++) {
        if (q > first) known = fmaf(lower_[q][j], vector[q], known);
      }
      BJ_UNROLL for (int bit = 1; bit < kTeam; bit *= 2) known += __shfl_xor_sync(kAllLanes, known, bit);
      // Within a branch, the compiler would index by the lane in the place of `j`, and so leave the registers.
      const float solved = (vector[first] - known) * lower_[first][j];
      vector[first] = RowOf(first) == j ? solved : vector[first];
    }
  }

  // This lane's place in its team.
  const int member = int(ReadThreadIndex() % kTeam);
  float vector[kShare];

 private:
  float lower_[kShare][kSize];
};

// The matrices are W in squares of 4 × 4. The `squares` are each form's whole covariance and, for gaps, its precision.
// It factors again for each vector, since the registers hold only one of the team's factors at a time.
template <class Rows = SharedRows>
class WarpWhitening {
  using Work = SharedVector<kWork, Rows>;
  using Variances = SharedVector<kVariances, Rows>;
  static constexpr int kSquare = kFeatures * kFeatures, kQuads = RoundUp(kFeatures, 4) / 4;

 public:
  BJ_DEVICE WarpWhitening(const Operands& operands, const Observation& row)
      : all_squares_(operands.squares), fills_(!has::errors && 2 * CountOf(row.visible) >= kFeatures) {
    unsigned char* block = DynamicShared<Rows>().blocks[threadIdx.x];
    BJ_LOOP for (int j = 0; j < kFeatures; j++) {
      block[j] = 0;
      if (Contains(row.visible, j) != fills_) block[size_++] = static_cast<unsigned char>(j);
    }
    BJ_UNROLL for (int j = 0; has::errors && j < kFeatures; j++) Variances{}[j] = row.WithNoise(0, j, j);
    largest_ = size_;
    BJ_UNROLL for (int bit = 1; bit < kLanes; bit *= 2) {
      largest_ = Max(largest_, __shfl_xor_sync(kAllLanes, largest_, bit));
    }
  }

  BJ_DEVICE void Prepare(const Observation& /*row*/, int form, Floats factor, float whole_log_det) {
    squares_ = all_squares_ + static_cast<long long>(form) * (has::errors ? 1 : 2) * kSquare;
    factor_ = factor;
    whole_log_det_ = fills_ ? whole_log_det : 0;
  }

  // A warp pays for the largest block among its rows, and for none if they are whole.
  BJ_DEVICE void Apply(Work& residuals) {
    log_det = whole_log_det_;
    __syncwarp();
    if constexpr (has::errors) {
      Solve<kLargestBlock>();
    } else if (largest_ > 0) {
      SolveFrom<4>();
    }
    __syncwarp();
    if (fills_) MultiplyByFactor(residuals);
  }

  float log_det;

 private:
  template <int kSize>
  BJ_DEVICE void SolveFrom() {
    if constexpr (kSize >= kLargestBlock) {
      Solve<kLargestBlock>();
    } else if (largest_ <= kSize) {
      Solve<kSize>();
    } else {
      SolveFrom<2 * kSize>();
    }
  }

  // Whitens each row's visible residuals, or else fills its hidden ones in.
  template <int kSize>
  BJ_DEVICE void Solve() {
    using Root = TeamCholesky<kSize>;
    BJ_LOOP for (int turn = 0; turn < Root::kTeam; turn++) {
      Root root;
      const int thread = int(threadIdx.x) - root.member + turn, size = Root::FromMember(size_, turn);
      const bool fills = !has::errors && Root::FromMember(int{fills_}, turn);
      const unsigned char* block = DynamicShared<Rows>().blocks[thread];
      const float* square = squares_ + (fills ? kSquare : 0);
      float* residuals = Work::Of(thread);
      int features[Root::kShare];
      BJ_UNROLL for (int q = 0; q < Root::kShare; q++) {
        features[q] = block[Min(root.RowOf(q), kFeatures - 1)];
        root.vector[q] = residuals[features[q]];
      }
      // The matrices are symmetric, and neighboring lanes read along one of their rows.
      BJ_UNROLL_BY(2) for (int j = 0; fills && j < kFeatures; j++) {
        BJ_UNROLL for (int q = 0; q < Root::kShare; q++) {
          root.vector[q] = fmaf(square[j * kFeatures + features[q]], residuals[j], root.vector[q]);
        }
      }
      BJ_UNROLL for (int q = 0; q < Root::kShare; q++) root.vector[q] = root.RowOf(q) < size ? root.vector[q] : 0;
      const auto entry = [&](int q, int k) {
        const float covariance = square[block[k] * kFeatures + features[q]];
        if constexpr (!has::errors) return covariance;
        return k / Root::kTeam == q && k == root.RowOf(q) ? covariance + Variances::Of(thread)[features[q]]
                                                          : covariance;
      };
      const float block_log_det = root.Factor(entry, size, largest_);
      if (root.member == turn) log_det += block_log_det;
      __syncwarp();
      const auto write = [&](float sign) {
        BJ_UNROLL for (int q = 0; q < Root::kShare; q++) {
          if (root.RowOf(q) < size) residuals[features[q]] = sign * root.vector[q];
        }
      };
      if (!fills) write(1);
      if constexpr (!has::errors) root.Backward();
      if (fills) write(-1);
    }
  }

  BJ_DEVICE void MultiplyByFactor(Work& residuals) const {
    float given[4 * kQuads];
    BJ_UNROLL for (int j = 0; j < 4 * kQuads; j++) given[j] = j < kFeatures ? residuals[j] : 0;
    Floats entries = factor_;
    BJ_LOOP for (int band = 0; band < kQuads; band++) {
      float sums[4] = {};
      BJ_UNROLL for (int k = 0; k < kQuads; k++) {
        if (k > band) break;
        BJ_UNROLL for (int at = 0; at < 16; at++) {
          sums[at / 4] = fmaf(entries[16 * k + at], given[4 * k + at % 4], sums[at / 4]);
        }
      }
      entries = entries.After(16 * (band + 1));
      BJ_UNROLL for (int i = 0; i < 4; i++) {
        if (4 * band + i < kFeatures) residuals[4 * band + i] = sums[i];
      }
    }
  }

  const float *all_squares_, *squares_;
  Floats factor_;
  const bool fills_;
  // The size of this row's block, and of the warp's largest.
  int size_ = 0, largest_;
  float whole_log_det_;
};
