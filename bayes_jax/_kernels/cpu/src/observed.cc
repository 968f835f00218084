// Picks the job for a call on rows with gaps or errors.
#include "components.h"
#include "observed_backward.h"
#include "true_rows.h"

namespace bayes_jax {
namespace {

template <class T, class Whitening>
std::unique_ptr<Job> MakeJobWith(const Call& call) {
  const std::string_view operation = call.operation;
  if (operation == "quadratic_observed") return std::make_unique<ScoringJob<T, Observed<T, Whitening>>>(call);
  if (operation == "true_rows") return std::make_unique<TrueRowsJob<T, Whitening>>(call);
  if (operation == "component_moments")
    return std::make_unique<ComponentsJob<T, ObservedComponents<T, Whitening>>>(call);
  Require(operation == "quadratic_observed_vjp", operation, "is no operation");
  return std::make_unique<BackwardJob<T, ObservedBackward<T, Whitening>>>(call);
}

template <class T>
std::unique_ptr<Job> MakeJobIn(const Call& call) {
  const Operand* errors = call.Input("errors");
  const bool dense = call.Has("dense"), correlated = errors && errors->shape.size() == 3;
  if (call.Input("loadings")) {
    Require(call.operation == "quadratic_observed" && !correlated, "loadings", "do not serve this call");
    return std::make_unique<ScoringJob<T, Observed<T, LowRankWhitening<T>>>>(call);
  }
  if (errors && (dense || correlated)) return MakeJobWith<T, NoisyWhitening<T>>(call);
  return dense ? MakeJobWith<T, GapWhitening<T>>(call) : MakeJobWith<T, DiagonalWhitening<T>>(call);
}

}  // namespace

std::unique_ptr<Job> MakeObservedJob(const Call& call) {
  return call.Has("float64") ? MakeJobIn<double>(call) : MakeJobIn<float>(call);
}

}  // namespace bayes_jax
