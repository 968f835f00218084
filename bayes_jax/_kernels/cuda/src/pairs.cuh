// The operations on pairs of Gaussian classes: k at a given β, its gradient, and the best β.
#pragma once

#include "tilted.cuh"

constexpr int kMaxSteps = 100;

struct SharedMemory {
  TeamMemory slots[kSlots];
  bool is_done[kSlots];
};

static_assert(sizeof(SharedMemory) <= kSharedBytes && kTeams > 0);

// Minimizes the convex `β log_odds - k(β)` by Newton's method, within a bracket, as `cpu/src/pairs.cc` does.
struct Search {
  float log_odds, beta, k = 0;
  // An end that has not been tried lies outside the bracket.
  float below = -1, above = 2, last_move = 1, earlier_move = 1;
  bool is_done = false;

  BJ_DEVICE explicit Search(float log_odds) : log_odds(log_odds), beta(IsFinite(log_odds) ? 0.5F : log_odds < 0) {}

  BJ_DEVICE void Step(float here, Bend bend, bool is_last) {
    const float slope = log_odds - bend.slope, newton = -slope / bend.curvature, target = beta + newton;
    // A slope that overflows at an end points away from it.
    const bool falls = slope < 0 || (beta == 0 && !IsNumber(slope));
    below = falls ? beta : below;
    above = falls ? above : beta;
    const float low = fmaxf(below, 0), high = fminf(above, 1);
    const bool is_flat = fabsf(slope) <= 4 * kFeatures * kEpsilon;
    // Newton squares the error, so a move this small leaves one of about epsilon.
    const bool is_near = fabsf(newton) < sqrtf(kEpsilon) * fminf(beta, 1 - beta);
    const bool is_safe = target > low && target < high && fabsf(newton) <= fabsf(earlier_move) / 2;
    const bool is_stuck = high - low <= kEpsilon * high || !IsFinite(log_odds) || !IsFinite(here);
    is_done = is_flat || is_near || is_stuck;
    // Classes that are equal to rounding stay at ½.
    const bool moves = (is_safe || is_near) && !is_stuck && !(is_flat && beta == 0.5F);
    const float fallback = target <= 0 && below < 0 ? 0 : target >= 1 && above > 1 ? 1 : (low + high) / 2;
    const float next = moves ? target : is_done ? beta : fallback, move = next - beta;
    k = is_done && moves ? here + move * (bend.slope - move * bend.curvature / 2) : here;
    beta = is_last && !is_done ? beta : next;
    earlier_move = last_move;
    last_move = move;
  }
};

template <class Given>
BJ_DEVICE void FindBestBeta(const Given& operands, SharedMemory& shared, Tilted& tilted, long long pair, bool counts) {
  Search search(operands.log_odds[pair]);
  bool all_done = false;
  BJ_LOOP for (int step = 0; step < kMaxSteps && !all_done; step++) {
    const float k = tilted.Factor(operands, pair, search.beta);
    const Bend bend = tilted.Derivatives();
    if (!search.is_done) search.Step(k, bend, step + 1 == kMaxSteps);
    if (tilted.Member() == 0) shared.is_done[threadIdx.x / kMembers] = search.is_done;
    __syncthreads();
    all_done = true;
    for (int team = 0; team < kTeams; team++) all_done &= shared.is_done[team];
  }
  if (!counts || tilted.Member() != 0) return;
  const bool is_valid = IsNumber(search.k) && IsNumber(search.log_odds);
  operands.best_beta[pair] = NanUnless(is_valid, search.beta);
  operands.k[pair] = NanUnless(is_valid, search.k);
  operands.converged[pair] = search.is_done && is_valid;
}

// A team sums, in order, over some of the pairs that one class is in. So each pair is factored twice, but there are
// no atomic additions, and a gradient has the same bits on every run.
template <class Given>
BJ_DEVICE void SumGradients(const Given& operands, Tilted& tilted, long long task, bool counts) {
  int longest = 0;
  for (int team = 0; team < kTeams; team++) {
    const long long neighbor = Min(blockIdx.x * (long long)kTeams + team, operands.rows - 1);
    longest = Max(longest, operands.spans[2 * neighbor + 1] - operands.spans[2 * neighbor]);
  }
  const int start = operands.spans[2 * task], length = counts ? operands.spans[2 * task + 1] - start : 0;
  float of_row[kFeatures] = {}, of_mean = 0;
  BJ_LOOP for (int step = 0; step < longest; step++) {
    const int place = step < length ? operands.places[start + step] : 0, pair = place / 2, side = place % 2;
    const float given = step < length ? operands.cotangents[pair] : 0;
    const float k = tilted.Factor(operands, pair, operands.beta[pair]);
    const float slope = tilted.AddGradient(side, NanUnless(given == 0 || IsNumber(k), given), of_row, of_mean);
    if (step < length && tilted.IsLight(side) && tilted.Member() == 0) {
      operands.of_beta[pair] = given == 0 ? 0 : given * slope;
    }
  }
  if (!counts || !tilted.HasFeature()) return;
  const long long row = task * kFeatures + tilted.Member();
  operands.of_means[row] = of_mean;
  BJ_UNROLL for (int j = 0; j < kFeatures; j++) operands.of_factors[row * kFeatures + j] = of_row[j];
}

// It is a template so that only the code for the operands that the call has is compiled.
template <class Given>
BJ_DEVICE void Run(const Given& operands, SharedMemory& shared) {
  const int team = int(threadIdx.x) / kMembers;
  const long long wanted = blockIdx.x * (long long)kTeams + team, task = Min(wanted, operands.rows - 1);
  const bool counts = team < kTeams && wanted == task;
  Tilted tilted(shared.slots);
  if constexpr (has::cotangents) {
    SumGradients(operands, tilted, task, counts);
  } else if constexpr (has::log_odds) {
    FindBestBeta(operands, shared, tilted, task, counts);
  } else {
    const float k = tilted.Factor(operands, task, operands.beta[task]);
    if (counts && tilted.Member() == 0) operands.k[task] = k;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) bayes_jax_kernel(const Operands operands) {
  __shared__ SharedMemory shared;
  Run(operands, shared);
}
