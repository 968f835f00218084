// The E-step of EM: the mean and covariance of each true row, given its class and what was observed of it.
// `reference/moments.py` has the formulas.
#pragma once

#include <optional>

#include "cholesky.h"
#include "products.h"
#include "statistics.h"

namespace bayes_jax {

// What the rows hide, and the current parameters under which that is integrated out.
struct Unobserved {
  Unobserved(const Call& call, int64_t rows, int64_t classes, int64_t features)
      : features(features),
        dense(call.Has("dense")),
        tied(call.Has("tied")),
        visible(call.Required("visible").As<bool>({rows, features})),
        means(Matrix::Of(call.Required("current_means").WithShape({classes, features}))) {
    const Operand& stack = call.Required("current_covariances");
    const int64_t count = tied ? 1 : classes;
    covariances = Matrix::Of(dense ? stack.WithShape({count, features, features}) : stack.WithShape({count, features}));
    if (const Operand* given = call.Input("noise")) {
      correlated = given->HasShape({rows, features, features});
      noise = Matrix::Of(correlated ? *given : given->WithShape({rows, features}));
    }
  }

  int64_t features;
  bool dense, tied, correlated = false;
  const bool* visible;
  Matrix means, covariances;
  std::optional<Matrix> noise;
};

// One thread's work on the rows of one class at a time, with a row in each lane.
class Expectation {
  using V = Pair<double>;

 public:
  explicit Expectation(const Unobserved& given)
      : given_(given),
        size_(given.features),
        is_factored_(given.dense || given.correlated),
        mean_(size_),
        prior_(given.covariances.columns),
        one_noise_(given.noise ? given.noise->columns : 0),
        noise_(given.noise ? given.noise->columns : 0),
        values_(size_),
        hidden_(size_),
        informative_(size_),
        residuals_(size_),
        columns_(is_factored_ ? size_ * size_ : 0),
        uncertainty_(given.covariances.columns),
        cholesky_(is_factored_ ? size_ : 0) {}

  // Replaces a batch of rows by their expected values, and adds their weighted covariances to the scatter.
  void Fill(int64_t owner, const int32_t* rows, const double* weights, int64_t count, Lanes<double, 1>* batch,
            Statistics& total) {
    given_.means.WidenRow(owner, mean_.data());
    given_.covariances.WidenRow(given_.tied ? 0 : owner, prior_.data());
    std::fill_n(uncertainty_.data(), given_.covariances.columns, V(0.0));
    for (int64_t first = 0; first < count; first += V::kRows) {
      const int lanes = int(std::min<int64_t>(V::kRows, count - first));
      const auto row_of = [&](int64_t n) { return &batch[n * total.vectors()][0]; };
      for (int lane = 0; lane < V::kRows; lane++) {
        // Spare lanes repeat the last row, with no weight.
        const int64_t n = first + std::min(lane, lanes - 1);
        weights_[lane] = lane < lanes ? (weights ? weights[n] : 1) : 0;
        Read(rows[n], row_of(n), lane);
      }
      is_factored_ ? ConditionJointly() : ConditionEach();
      for (int lane = 0; lane < lanes; lane++) {
        for (int64_t j = 0; j < size_; j++) row_of(first + lane)[j] = values_[j][lane];
      }
    }
    for (int64_t i = 0; i < size_; i++) {
      for (int64_t j = given_.dense ? 0 : i; j <= i; j++) {
        for (int lane = 0; lane < V::kRows; lane++) total.Scatter(i, j) += uncertainty_[Place(i, j)][lane];
      }
    }
  }

 private:
  int64_t Place(int64_t i, int64_t j) const { return given_.dense ? i * size_ + j : j; }
  double Prior(int64_t i, int64_t j) const { return given_.dense || i == j ? prior_[Place(i, j)] : 0; }

  V Noise(int64_t i, int64_t j) const {
    if (given_.correlated) return noise_[i * size_ + j];
    return given_.noise && i == j ? noise_[j] : 0.0;
  }

  void Read(int64_t row, const double* values, int lane) {
    for (int64_t j = 0; j < size_; j++) {
      const bool visible = given_.visible[row * size_ + j];
      values_[j][lane] = values[j];
      hidden_[j][lane] = !visible;
      informative_[j][lane] = visible & (Prior(j, j) > 0);
    }
    if (!given_.noise) return;
    given_.noise->WidenRow(row, one_noise_.data());
    for (int64_t j = 0; j < given_.noise->columns; j++) noise_[j][lane] = one_noise_[j];
  }

  V Residual(int64_t j) const { return Where(informative_[j] > 0.0, values_[j] - mean_[j], 0.0); }

  // What was observed exactly stays exactly as it was.
  void Shift(int64_t j, const V& shift) {
    values_[j] = given_.noise ? shift + mean_[j] : Where(hidden_[j] > 0.0, shift + mean_[j], values_[j]);
  }

  void AddCovariance(int64_t i, int64_t j, const V& covariance) {
    const V weights = given_.noise ? weights_ : weights_ * (hidden_[i] * hidden_[j]);
    uncertainty_[Place(i, j)] = MultiplyAdd(covariance, weights, uncertainty_[Place(i, j)]);
  }

  void ConditionEach() {
    for (int64_t j = 0; j < size_; j++) {
      const V gain = Where(informative_[j] > 0.0, prior_[j] / (Noise(j, j) + prior_[j]), 0.0);
      Shift(j, gain * Residual(j));
      AddCovariance(j, j, (1.0 - gain) * prior_[j]);
    }
  }

  void ConditionJointly() {
    for (int64_t i = 0; i < size_; i++) {
      residuals_[i] = Residual(i);
      for (int64_t j = 0; j <= i; j++) {
        cholesky_.Row(i)[j] = Where(informative_[i] * informative_[j] > 0.0, Noise(i, j) + Prior(i, j), double(i == j));
      }
    }
    cholesky_.Factor(size_);
    cholesky_.Forward(residuals_.data());
    for (int64_t i = 0; i < size_; i++) {
      V* column = columns_.data() + i * size_;
      for (int64_t j = 0; j < size_; j++) column[j] = informative_[j] * Prior(i, j);
      cholesky_.Forward(column);
      Shift(i, Dot(column, residuals_.data(), size_));
      for (int64_t j = given_.dense ? 0 : i; j <= i; j++) {
        AddCovariance(i, j, Prior(i, j) - Dot(column, columns_.data() + j * size_, size_));
      }
    }
  }

  const Unobserved& given_;
  const int64_t size_;
  const bool is_factored_;
  Scratch<double> mean_, prior_, one_noise_;
  // The masks are 1 or 0. A feature is informative if it is visible and its class varies in it.
  Scratch<V> noise_, values_, hidden_, informative_, residuals_, columns_, uncertainty_;
  LaneCholesky<double> cholesky_;
  V weights_;
};

}  // namespace bayes_jax
