// The job of every scoring operation's backward pass: score a tile again, find its cotangents, and sum with them.
#pragma once

#include "cotangents.h"
#include "scoring.h"

namespace bayes_jax {

// A tile's rows, and its place in its group.
struct TilePlace {
  int64_t tile, start, count;
};

// A `Backward` has the `scorer` of the forward pass, and declares its sums. Each thread makes a `Backward::Worker`,
// which can `Score` a tile, `Take` its cotangents, and `AddGroup` once it has taken several.
struct PlainBackward {
  // Whether the cotangents of the relative scores and of the log-likelihoods are needed one by one.
  static constexpr bool kTakesScoresApart = false;
  // It is called once the sums are written.
  void Finish() const {}
};

template <class T, class Backward>
class BackwardJob final : public Job {
  using L = Lanes<T>;
  static constexpr int64_t kGroupRows = kGroupTiles * L::kRows;

 public:
  explicit BackwardJob(const Call& call)
      : backward_(call, sums_),
        head_(WithCotangentsAsOutputs(call), backward_.scorer.rows(), backward_.scorer.classes(),
              backward_.scorer.may_overflow()) {
    backward_.scorer.Check(head_);
    HeadBackward<T>::Check(head_);
    if (head_.log_priors.shared) {
      shared_priors_ = sums_.Declare(call, "log_priors", 1, 1, head_.classes);
    } else {
      row_priors_ = call.Write<T>("log_priors", {head_.rows, head_.classes});
    }
    const int64_t for_each_group = kGroupTiles * kTileVectors * (backward_.scorer.Operations() + 16 * head_.classes);
    const int64_t groups = (head_.rows + kGroupRows - 1) / kGroupRows;
    task_rows_ = kGroupRows * std::max(kTaskOperations / for_each_group, groups / sums_.MostTasks() + 1);
    for (int64_t start = 0; start < head_.rows; start += task_rows_) sums_.AddTask();
  }

  int64_t NumTasks() const override { return sums_.NumTasks(); }

  void Work(std::atomic<int64_t>& next_task) override {
    int64_t task = next_task++;
    if (task >= NumTasks()) return;
    typename Backward::Worker worker(backward_, head_);
    HeadBackward<T> head(head_, Backward::kTakesScoresApart);
    const Tiles<L> log_priors(kGroupTiles, head_.classes);
    const TileWriter<T> row_priors(row_priors_, head_.classes);
    for (; task < NumTasks(); task = next_task++) {
      double* totals = sums_.Start(task);
      const int64_t end = std::min(head_.rows, (task + 1) * task_rows_);
      for (int64_t first = task * task_rows_; first < end; first += kGroupRows) {
        const int64_t last = std::min(end, first + kGroupRows);
        int64_t tiles = 0;
        for (int64_t start = first; start < last; start += L::kRows, tiles++) {
          const TilePlace place{tiles, start, std::min<int64_t>(L::kRows, last - start)};
          worker.Take(head.Find(worker.Score(place), start, log_priors[tiles]), place, totals);
          row_priors.Write(log_priors[tiles], start, place.count);
        }
        AddColumns(log_priors, tiles, head_.classes, shared_priors_.In(totals));
        worker.AddGroup(first, last, tiles, totals);
      }
    }
  }

  void Finish() override {
    sums_.Finish();
    backward_.Finish();
  }

 private:
  TaskSums<T> sums_;
  Backward backward_;
  Head<T> head_;
  SumPart shared_priors_;
  T* row_priors_ = nullptr;
  int64_t task_rows_;
};

// `reduce`: the cotangents of the scores are the results.
template <class T>
struct GivenScoresBackward : PlainBackward {
  using L = Lanes<T>;
  static constexpr bool kTakesScoresApart = true;

  GivenScoresBackward(const Call& call, TaskSums<T>& /*sums*/)
      : scorer(call),
        is_apart(call.Input("log_likelihood")),
        relative(call.Write<T>("relative", {scorer.rows(), scorer.classes()})),
        log_likelihood(call.Write<T>("log_likelihood", {scorer.rows(), scorer.classes()})),
        squared(call.Write<T>("squared_distance", {scorer.rows(), scorer.classes()})) {}

  class Worker {
   public:
    Worker(const GivenScoresBackward& backward, const Head<T>& head)
        : backward_(backward),
          scores_(backward.scorer, head),
          both_(head.classes),
          relative_(backward.relative, head.classes),
          log_likelihood_(backward.log_likelihood, head.classes),
          squared_(backward.squared, head.classes) {}

    TileScores<T> Score(TilePlace place) { return scores_.Score(place.start, place.count); }

    void Take(const TileCotangents<T>& found, TilePlace place, double* /*totals*/) {
      const int64_t classes = backward_.scorer.classes();
      for (int64_t c = 0; c < classes; c++) both_[c] = found.relative[c] + found.log_likelihood[c];
      relative_.Write(backward_.is_apart ? found.relative : both_.data(), place.start, place.count);
      log_likelihood_.Write(found.log_likelihood, place.start, place.count);
      if (!found.squared) std::fill_n(both_.data(), classes, L(T(0)));
      squared_.Write(found.squared ? found.squared : both_.data(), place.start, place.count);
    }

    void AddGroup(int64_t /*start*/, int64_t /*end*/, int64_t /*tiles*/, double* /*totals*/) {}

   private:
    const GivenScoresBackward& backward_;
    typename GivenScores<T>::Worker scores_;
    Scratch<L> both_;
    TileWriter<T> relative_, log_likelihood_, squared_;
  };

  GivenScores<T> scorer;
  // Whether the log-likelihoods are an operand of their own.
  bool is_apart;
  T *relative, *log_likelihood, *squared;
};

}  // namespace bayes_jax
