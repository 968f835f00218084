// `moments`: each class's weight, mean and scatter. Sums are taken in double, whatever the rows' dtype.
//
// The rows are sorted by class and cut into segments, each of which is one task.
// Segments are merged in order, so the result does not depend on the threads.
#pragma once

#include "expectation.h"
#include "sorted_rows.h"

namespace bayes_jax {

template <class T>
class MomentsJob final : public Job {
  using V = Lanes<double, 1>;
  static constexpr int64_t kMinSegmentRows = 4096, kMaxSegments = 64, kPrefetchRows = 16;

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
    if (call.Input("current_means")) unobserved_.emplace(call, x_.rows, classes_, features);
    const int64_t length = std::max(unobserved_ ? kMinSegmentRows / 8 : kMinSegmentRows, x_.rows / kMaxSegments);
    rows_ = SortedRows(call, x_.rows, classes_, length);
    for (const SortedRows::Segment& own : rows_.segments) segments_.push_back({own, Statistics(features, dense_)});
  }

  int64_t NumTasks() const override { return int64_t(segments_.size()); }

  void Work(std::atomic<int64_t>& next_task) override {
    if (segments_.empty()) return;
    const int64_t vectors = segments_[0].statistics.vectors(), room = (Statistics::kBatchRows + 1) * vectors;
    const Scratch<V> batch(room);
    const Widener<double> widen = WidenerFor<double>(x_.type);
    double weights[Statistics::kBatchRows];
    const double* given_weights = rows_.weights.data() ? weights : nullptr;
    std::optional<Expectation> expectation;
    if (unobserved_) expectation.emplace(*unobserved_);
    for (int64_t task = next_task++; task < NumTasks(); task = next_task++) {
      Segment& segment = segments_[task];
      for (int64_t start = segment.start; start < segment.end; start += Statistics::kBatchRows) {
        const int64_t count = std::min(Statistics::kBatchRows, segment.end - start);
        for (int64_t n = 0; n < count; n++) {
          const int64_t row = rows_.order[start + n],
                        ahead = rows_.order[std::min(start + n + kPrefetchRows, segment.end - 1)];
          x_.Prefetch(ahead * x_.columns, (ahead + 1) * x_.columns + kCacheLine / 8);
          batch[(n + 1) * vectors - 1] = 0.0;
          x_.Widen(widen, row * x_.columns, x_.columns, &batch[n * vectors][0]);
          if (rows_.weights.data()) weights[n] = rows_.weights[row];
        }
        if (expectation) {
          expectation->Fill(segment.owner, &rows_.order[start], given_weights, count, batch.data(), segment.statistics);
        }
        segment.statistics.Add(batch.data(), given_weights, count);
      }
    }
  }

  void Finish() override {
    const int64_t features = x_.columns, rows = dense_ ? features : 1;
    std::fill_n(counts_, classes_, T(0));
    std::fill_n(means_, classes_ * features, T(0));
    std::fill_n(scatter_, Stack() * rows * features, T(0));
    for (size_t next = 0; next < segments_.size();) {
      const int64_t c = segments_[next].owner;
      Statistics& total = segments_[next++].statistics;
      while (next < segments_.size() && segments_[next].owner == c) total.Merge(segments_[next++].statistics);
      counts_[c] = T(total.weight());
      T* scatter = scatter_ + (tied_ ? 0 : c * rows * features);
      for (int64_t j = 0; j < features; j++) {
        means_[c * features + j] = T(total.Mean(j));
        for (int64_t i = 0; i < rows; i++) scatter[i * features + j] += T(total.Scatter(i, j));
      }
    }
  }

 private:
  struct Segment : SortedRows::Segment {
    Statistics statistics;
  };

  int64_t Stack() const { return tied_ ? 1 : classes_; }

  Matrix x_;
  bool dense_, tied_;
  int64_t classes_;
  T *counts_, *means_, *scatter_;
  std::optional<Unobserved> unobserved_;
  SortedRows rows_;
  std::vector<Segment> segments_;
};

}  // namespace bayes_jax
