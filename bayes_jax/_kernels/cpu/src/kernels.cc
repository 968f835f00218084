// Picks the job for a call. This file is compiled once for each instruction set.
#include "discrete.h"
#include "gaps.h"
#include "moments.h"
#include "observed.h"
#include "quadratic.h"

namespace bayes_jax {
namespace {

template <class T, class Scorer>
std::unique_ptr<Job> Scoring(const Call& call) {
  return std::make_unique<ScoringJob<T, Scorer>>(call);
}

template <class T>
std::unique_ptr<Job> MakeObservedJob(const Call& call) {
  const Operand* errors = call.Input("errors");
  const bool dense = call.Has("dense");
  if (errors && (dense || errors->shape.size() == 3)) return Scoring<T, Observed<T, NoisyWhitening<T>>>(call);
  if (dense) return Scoring<T, Observed<T, GapWhitening<T>>>(call);
  return Scoring<T, Observed<T, DiagonalWhitening<T>>>(call);
}

template <class T>
std::unique_ptr<Job> MakeJobIn(const Call& call) {
  const std::string_view operation = call.operation;
  if (operation == "quadratic") {
    if (call.Has("tied")) return Scoring<T, TiedQuadratic<T>>(call);
    if (call.Has("dense")) return Scoring<T, Quadratic<T, TriangularDistances<T>>>(call);
    return Scoring<T, Quadratic<T, DiagonalDistances<T>>>(call);
  }
  if (operation == "quadratic_observed") return MakeObservedJob<T>(call);
  if (operation == "linear") return Scoring<T, Linear<T>>(call);
  if (operation == "lookup") return Scoring<T, Lookup<T>>(call);
  if (operation == "reduce") return Scoring<T, GivenScores<T>>(call);
  Require(operation == "moments", operation, "is no operation");
  return std::make_unique<MomentsJob<T>>(call);
}

}  // namespace

std::unique_ptr<Job> MakeJob(const Call& call) {
  return call.Has("float64") ? MakeJobIn<double>(call) : MakeJobIn<float>(call);
}

}  // namespace bayes_jax
