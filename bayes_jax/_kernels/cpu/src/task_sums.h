// The totals of a job. Each task has its own, and they are added in order, so the threads change no bit of them.
#pragma once

#include "weighted_sums.h"

namespace bayes_jax {

// Where one output lies among a task's totals: some matrices with padded rows.
class SumPart {
 public:
  SumPart() = default;
  SumPart(int64_t offset, int64_t matrix_size) : offset_(offset), matrix_size_(matrix_size) {}

  // Whether the output was asked for.
  explicit operator bool() const { return offset_ >= 0; }
  // It is null if the output was not asked for.
  double* In(double* totals, int64_t matrix = 0) const {
    return *this ? totals + offset_ + matrix * matrix_size_ : nullptr;
  }

 private:
  int64_t offset_ = -1, matrix_size_ = 0;
};

// A task sums for one owner, such as a class, and each output has a share for each owner.
template <class T>
class TaskSums {
  static constexpr int64_t kMaxTasks = 64, kMaxHeldTotals = 1 << 23;

 public:
  explicit TaskSums(int64_t owners = 1) : num_owners_(owners) {}

  SumPart Declare(const Call& call, std::string_view name, int64_t matrices, int64_t rows, int64_t columns) {
    const Operand* output = call.Output(name);
    if (!output) return {};
    int64_t size = 1;
    for (const int64_t length : output->shape) size *= length;
    Require(output->type == kTypeOf<T> && size == num_owners_ * matrices * rows * columns, name,
            "has the wrong size or dtype");
    outputs_.push_back({static_cast<T*>(output->data), size_, matrices * rows, columns});
    const SumPart part(size_, rows * Padded(columns));
    size_ += matrices * rows * Padded(columns);
    return part;
  }

  // More tasks than this for an owner would hold too many totals.
  int64_t MostTasks() const { return std::clamp<int64_t>(kMaxHeldTotals / (size_ + 1), 2, kMaxTasks); }

  // The tasks of an owner must follow one another.
  void AddTask(int64_t owner = 0) { tasks_.push_back({owner, {}}); }
  int64_t NumTasks() const { return int64_t(tasks_.size()); }

  double* Start(int64_t task) {
    tasks_[task].totals.resize(size_);
    return tasks_[task].totals.data();
  }

  void Finish() {
    for (const Output& output : outputs_) std::fill_n(output.data, num_owners_ * output.rows * output.columns, T(0));
    for (size_t next = 0; next < tasks_.size();) {
      Task& first = tasks_[next++];
      for (; next < tasks_.size() && tasks_[next].owner == first.owner; next++) {
        for (int64_t i = 0; i < size_; i++) first.totals[i] += tasks_[next].totals[i];
      }
      for (const Output& output : outputs_) {
        for (int64_t row = 0; row < output.rows; row++) {
          std::copy_n(first.totals.data() + output.offset + row * Padded(output.columns), output.columns,
                      output.data + (first.owner * output.rows + row) * output.columns);
        }
      }
    }
  }

 private:
  struct Output {
    T* data;
    int64_t offset, rows, columns;
  };
  struct Task {
    int64_t owner;
    std::vector<double> totals;
  };

  int64_t num_owners_, size_ = 0;
  std::vector<Output> outputs_;
  std::vector<Task> tasks_;
};

}  // namespace bayes_jax
