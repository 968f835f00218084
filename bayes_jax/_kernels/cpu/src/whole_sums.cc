// Picks the job for a call that sums over whole, exact rows: a backward pass, or a step of EM.
#include "components.h"
#include "discrete_backward.h"
#include "quadratic_backward.h"

namespace bayes_jax {
namespace {

template <class T, class Backward>
std::unique_ptr<Job> Through(const Call& call) {
  return std::make_unique<BackwardJob<T, Backward>>(call);
}

template <class T, class Distances>
std::unique_ptr<Job> MakeFormsJob(const Call& call) {
  if (call.operation == "component_moments") {
    return std::make_unique<ComponentsJob<T, WholeComponents<T, Distances>>>(call);
  }
  if (call.Has("tied")) return Through<T, QuadraticBackward<T, TiedQuadratic<T>>>(call);
  return Through<T, QuadraticBackward<T, Quadratic<T, Distances>>>(call);
}

template <class T>
std::unique_ptr<Job> MakeJobIn(const Call& call) {
  if (call.operation == "linear_vjp") return Through<T, LinearBackward<T>>(call);
  if (call.operation == "lookup_vjp") return Through<T, LookupBackward<T>>(call);
  if (call.operation == "reduce_vjp") return Through<T, GivenScoresBackward<T>>(call);
  Require(call.operation == "quadratic_vjp" || call.operation == "component_moments", call.operation,
          "is no operation");
  return call.Has("dense") ? MakeFormsJob<T, TriangularDistances<T>>(call)
                           : MakeFormsJob<T, DiagonalDistances<T>>(call);
}

}  // namespace

std::unique_ptr<Job> MakeWholeSumsJob(const Call& call) {
  return call.Has("float64") ? MakeJobIn<double>(call) : MakeJobIn<float>(call);
}

}  // namespace bayes_jax
