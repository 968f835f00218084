// `moments`: each class's weight, mean and scatter. Sums are taken in double, whatever the rows' dtype.
//
// The rows are sorted by class and cut into segments, each of which is one task.
// Segments are merged in order, so the result does not depend on the threads.
#pragma once

#include <memory>

#include "sorted_rows.h"
#include "weighted_sums.h"

namespace bayes_jax {

// The weight, mean and scatter of some rows. The rows of the scatter are padded, and only its lower triangle counts.
struct Statistics {
  Statistics(int64_t features, bool dense)
      : dense(dense), mean(Padded(features)), scatter((dense ? features : 1) * Padded(features)) {}

  // This is Chan's update: the scatter between the two means joins those about them. It overwrites the other mean.
  void MoveMean(double* other_mean, double other_weight) {
    const auto width = int64_t(mean.size());
    const double share = other_weight / (weight + other_weight), between = weight * share;
    double* gaps = other_mean;
    for (int64_t j = 0; j < width; j++) mean[j] += share * (gaps[j] -= mean[j]);
    for (int64_t i = 0; weight != 0 && i < int64_t(scatter.size()) / width; i++) {
      double* row = scatter.data() + i * width;
      if (dense) {
        const double scaled = between * gaps[i];
        for (int64_t j = 0; j <= i; j++) row[j] += scaled * gaps[j];
      } else {
        for (int64_t j = 0; j < width; j++) row[j] += between * gaps[j] * gaps[j];
      }
    }
    weight += other_weight;
  }

  // It uses the other up.
  void Merge(Statistics& other) {
    for (size_t i = 0; i < scatter.size(); i++) scatter[i] += other.scatter[i];
    MoveMean(other.mean.data(), other.weight);
  }

  bool dense;
  double weight = 0;
  std::vector<double> mean, scatter;
};

template <class T>
class MomentsJob final : public Job {
  using L = Lanes<double>;
  static constexpr int64_t kMinSegmentRows = 4096, kMaxSegments = 64;

 public:
  explicit MomentsJob(const Call& call)
      : x_(Matrix::RowsOf(call, "x")), dense_(call.Has("dense")), tied_(call.Has("tied")) {
    const int64_t features = x_.columns;
    Require(call.outputs.size() == 3 && call.Output("counts") && call.Output("means") && call.Output("scatter"),
            "moments", "has three outputs");
    classes_ = call.Output("counts")->WithShape({kAny}).shape[0];
    counts_ = call.Write<T>("counts", {classes_});
    means_ = call.Write<T>("means", {classes_, features});
    scatter_ = dense_ ? call.Write<T>("scatter", {Stack(), features, features})
                      : call.Write<T>("scatter", {Stack(), features});
    rows_ = SortedRows(call, x_.rows, classes_, std::max(kMinSegmentRows, x_.rows / kMaxSegments));
    statistics_.resize(rows_.segments.size());
  }

  int64_t NumTasks() const override { return int64_t(statistics_.size()); }

  void Work(std::atomic<int64_t>& next_task) override {
    int64_t task = next_task++;
    if (task >= NumTasks()) return;
    Worker worker(*this);
    for (; task < NumTasks(); task = next_task++) {
      const SortedRows::Segment& segment = rows_.segments[task];
      statistics_[task] = std::make_unique<Statistics>(x_.columns, dense_);
      for (int64_t start = segment.start; start < segment.end; start += kGroupTiles * L::kRows) {
        worker.AddGroup(start, segment.end, *statistics_[task]);
      }
    }
  }

  void Finish() override {
    const int64_t features = x_.columns, rows = dense_ ? features : 1;
    std::fill_n(counts_, classes_, T(0));
    std::fill_n(means_, classes_ * features, T(0));
    std::fill_n(scatter_, Stack() * rows * features, T(0));
    for (int64_t next = 0; next < NumTasks();) {
      const int64_t c = rows_.segments[next].owner;
      Statistics& total = *statistics_[next++];
      while (next < NumTasks() && rows_.segments[next].owner == c) total.Merge(*statistics_[next++]);
      counts_[c] = T(total.weight);
      std::copy_n(total.mean.data(), features, means_ + c * features);
      T* scatter = scatter_ + (tied_ ? 0 : c * rows * features);
      for (int64_t i = 0; i < rows; i++) {
        for (int64_t j = 0; j < features; j++) {
          const int64_t at = dense_ ? std::max(i, j) * Padded(features) + std::min(i, j) : j;
          scatter[i * features + j] += T(total.scatter[at]);
        }
      }
    }
  }

 private:
  class Worker {
   public:
    explicit Worker(const MomentsJob& job)
        : rows_(job.rows_),
          size_(job.x_.columns),
          reader_(job.x_, rows_),
          x_(kGroupTiles, size_),
          weights_(kGroupTiles, 2),
          pivot_(Padded(size_)),
          mean_(Padded(size_)) {}

    // The deviations are multiplied by the roots of the weights, so that they serve as both sides of the products.
    void AddGroup(int64_t start, int64_t end, Statistics& total) {
      int64_t tiles = 0;
      double weight = 0;
      for (; tiles < kGroupTiles && start < end; tiles++, start += L::kRows) {
        reader_.Read(start, end, x_[tiles]);
        const L weights = weights_[tiles][0] = rows_.TileWeights<double>(start, end);
        weights_[tiles][1] = rows_.weights.data() ? SquareRoot(weights) : weights;
        weight += SumOfLanes(weights);
      }
      // Deviations from one of the rows are exactly 0 in a constant column, which those from a mean are not.
      for (int64_t j = 0; j < size_; j++) pivot_[j] = x_[0][j][0];
      std::fill(mean_.begin(), mean_.end(), 0.0);
      const double* pivot = pivot_.data();
      L* x = x_[0];
      const int64_t stride = x_.stride();
      const Column<L> weights(weights_, 0), roots(weights_, 1);
      AddTerms<L>(tiles, size_, mean_.data(),
                  [=](int64_t tile, int64_t j) BJ_LAMBDA { return (x[tile * stride + j] - pivot[j]) * weights[tile]; });
      for (int64_t j = 0; j < size_; j++) {
        const L origin = pivot[j], shift = mean_[j] / weight;
        for (int64_t tile = 0; tile < tiles; tile++)
          x[tile * stride + j] = ((x[tile * stride + j] - origin) - shift) * roots[tile];
        mean_[j] = origin[0] + shift[0];
      }
      AddProducts(x_, x_, tiles, size_, size_, total.dense ? Products::kTriangle : Products::kDiagonal,
                  total.scatter.data());
      total.MoveMean(mean_.data(), weight);
    }

   private:
    const SortedRows& rows_;
    const int64_t size_;
    SortedReader<double> reader_;
    // The weights have their roots beside them.
    Tiles<L> x_, weights_;
    std::vector<double> pivot_, mean_;
  };

  int64_t Stack() const { return tied_ ? 1 : classes_; }

  Matrix x_;
  bool dense_, tied_;
  int64_t classes_;
  T *counts_, *means_, *scatter_;
  SortedRows rows_;
  // There is one for each segment.
  std::vector<std::unique_ptr<Statistics>> statistics_;
};

// The cotangent of the rows of `moments`: each row's weight times an affine map of its class.
template <class T>
class MomentsBackwardJob final : public Job {
  using L = Lanes<T>;
  static constexpr int64_t kSegmentRows = 2048;

 public:
  explicit MomentsBackwardJob(const Call& call)
      : x_(Matrix::RowsOf(call, "x")),
        size_(x_.columns),
        classes_(call.Required("means").WithShape({kAny, size_}).shape[0]),
        dense_(call.Has("dense")),
        tied_(call.Has("tied")),
        means_(call.Read<T>("means", {classes_, size_})),
        offsets_(call.Required("offsets").As<T>({classes_, size_})),
        slopes_(dense_ ? call.Required("slopes").As<T>({tied_ ? 1 : classes_, size_, size_})
                       : call.Required("slopes").As<T>({tied_ ? 1 : classes_, size_})),
        results_(call.Write<T>("x", {x_.rows, size_})),
        rows_(call, x_.rows, classes_, kSegmentRows) {
    Require(call.Output("x"), "x", "must be an output");
    const bool reads_all = !rows_.segments.empty() && rows_.segments.back().end == x_.rows;
    if (!reads_all) std::fill_n(results_, x_.rows * size_, T(0));
  }

  int64_t NumTasks() const override { return int64_t(rows_.segments.size()); }

  void Work(std::atomic<int64_t>& next_task) override {
    const SortedReader<T> reader(x_, rows_);
    const Scratch<L> x(InWholePieces<T>(size_)), found(size_);
    const Staging<T> staging(size_);
    for (int64_t task = next_task++; task < NumTasks(); task = next_task++) {
      const auto [owner, first, end] = rows_.segments[task];
      const T *mean = means_ + owner * size_, *offset = offsets_ + owner * size_;
      const T* slopes = slopes_ + (tied_ ? 0 : owner * size_ * (dense_ ? size_ : 1));
      for (int64_t start = first; start < end; start += L::kRows) {
        reader.Read(start, end, x.data());
        for (int64_t j = 0; j < size_; j++) x[j] = x[j] - mean[j];
        if (dense_) Multiply(Strided<T>{slopes, size_, 1}, size_, size_, x.data(), found.data());
        const L weights = rows_.TileWeights<T>(start, end);
        for (int64_t j = 0; j < size_; j++) found[j] = ((dense_ ? found[j] : x[j] * slopes[j]) + offset[j]) * weights;
        ToRows(found.data(), size_, staging.data());
        for (int64_t n = 0; n < std::min<int64_t>(L::kRows, end - start); n++) {
          std::copy_n(staging.data() + n * size_, size_, results_ + rows_.order[start + n] * size_);
        }
      }
    }
  }

 private:
  Matrix x_;
  int64_t size_, classes_;
  bool dense_, tied_;
  const T *means_, *offsets_, *slopes_;
  T* results_;
  SortedRows rows_;
};

}  // namespace bayes_jax
