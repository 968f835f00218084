// Picks the job for a call. This file is compiled once for each instruction set.
#include "discrete.h"
#include "moments.h"
#include "quadratic.h"
#include "sparse.h"

namespace bayes_jax {
namespace {

template <class T, class Scorer>
std::unique_ptr<Job> Scoring(const Call& call) {
  return std::make_unique<ScoringJob<T, Scorer>>(call);
}

template <class T>
std::unique_ptr<Job> MakeJobIn(const Call& call) {
  const std::string_view operation = call.operation;
  if (operation == "quadratic") {
    if (call.Has("tied")) return Scoring<T, TiedQuadratic<T>>(call);
    if (call.Input("basis")) return Scoring<T, Quadratic<T, LowRankDistances<T>>>(call);
    if (call.Has("dense")) return Scoring<T, Quadratic<T, TriangularDistances<T>>>(call);
    return Scoring<T, Quadratic<T, DiagonalDistances<T>>>(call);
  }
  if (operation == "sparse_sums") return std::make_unique<SparseSumsJob<T>>(call);
  if (operation == "linear") return Scoring<T, Linear<T>>(call);
  if (operation == "lookup") return Scoring<T, Lookup<T>>(call);
  if (operation == "reduce") return Scoring<T, GivenScores<T>>(call);
  if (operation == "moments") return std::make_unique<MomentsJob<T>>(call);
  if (operation == "moments_vjp") return std::make_unique<MomentsBackwardJob<T>>(call);
  return call.Input("covariances") ? MakeObservedJob(call) : MakeWholeSumsJob(call);
}

}  // namespace

std::unique_ptr<Job> MakeJob(const Call& call) {
  if (call.operation == "quadratic_sampled") return MakeSampledJob(call);
  if (call.operation.substr(0, 5) == "pair_") return MakePairsJob(call);
  return call.Has("float64") ? MakeJobIn<double>(call) : MakeJobIn<float>(call);
}

}  // namespace bayes_jax
