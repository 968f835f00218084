// What a kernel is given, and what it hands to the threads. Nothing here depends on XLA.
#pragma once

#include <atomic>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace bayes_jax {

enum class Type : uint8_t { kBool, kI8, kI16, kI32, kI64, kU8, kU16, kU32, kU64, kF16, kBF16, kF32, kF64 };

inline int BytesOf(Type type) {
  static constexpr int kInOrderOfTypes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8};
  return kInOrderOfTypes[static_cast<int>(type)];
}

template <class T>
constexpr Type kTypeOf = std::is_same_v<T, float>     ? Type::kF32
                         : std::is_same_v<T, double>  ? Type::kF64
                         : std::is_same_v<T, int32_t> ? Type::kI32
                                                      : Type::kBool;

// Any length passes for this axis.
constexpr int64_t kAny = -1;

// A failed check becomes the error of the call. Kernels make all their checks before any work starts.
[[noreturn]] inline void Fail(std::string_view subject, std::string_view problem) {
  throw std::invalid_argument(std::string(subject) + " " + std::string(problem));
}

inline void Require(bool holds, std::string_view subject, std::string_view problem) {
  if (!holds) Fail(subject, problem);
}

// A row-major array.
struct Operand {
  std::string_view name;
  void* data;
  Type type;
  std::vector<int64_t> shape;

  bool HasShape(std::initializer_list<int64_t> wanted) const {
    if (wanted.size() != shape.size()) return false;
    const int64_t* length = shape.data();
    for (const int64_t expected : wanted) {
      if (*length++ != expected && expected != kAny) return false;
    }
    return true;
  }

  const Operand& WithShape(std::initializer_list<int64_t> wanted) const {
    Require(HasShape(wanted), name, "has the wrong shape");
    return *this;
  }

  template <class T>
  T* As(std::initializer_list<int64_t> wanted) const {
    Require(type == kTypeOf<T>, name, "has the wrong dtype");
    return static_cast<T*>(WithShape(wanted).data);
  }
};

struct Call {
  std::string_view operation;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  std::vector<std::string_view> flags;

  bool Has(std::string_view flag) const {
    for (const std::string_view given : flags) {
      if (given == flag) return true;
    }
    return false;
  }

  const Operand* Input(std::string_view name) const { return Find(inputs, name); }
  const Operand* Output(std::string_view name) const { return Find(outputs, name); }

  const Operand& Required(std::string_view name) const {
    const Operand* found = Input(name);
    if (!found) Fail(name, "is missing");
    return *found;
  }

  // These two give null for an operand that is absent.
  template <class T>
  const T* Read(std::string_view name, std::initializer_list<int64_t> shape) const {
    const Operand* found = Input(name);
    return found ? found->As<T>(shape) : nullptr;
  }

  template <class T>
  T* Write(std::string_view name, std::initializer_list<int64_t> shape) const {
    const Operand* found = Output(name);
    return found ? found->As<T>(shape) : nullptr;
  }

 private:
  static const Operand* Find(const std::vector<Operand>& operands, std::string_view name) {
    for (const Operand& operand : operands) {
      if (operand.name == name) return &operand;
    }
    return nullptr;
  }
};

// Work that is cut into tasks. How it is cut never depends on the number of threads.
class Job {
 public:
  virtual ~Job() = default;
  virtual int64_t NumTasks() const = 0;
  // Each thread calls this once. It takes tasks from the counter until there is none left.
  virtual void Work(std::atomic<int64_t>& next_task) = 0;
  // The last thread to stop calls this.
  virtual void Finish() {}
};

// Throws std::invalid_argument unless the operands fit together. The job keeps no reference to `call`.
std::unique_ptr<Job> MakeJob(const Call& call);
// It hands some calls on to these, which are compiled apart.
std::unique_ptr<Job> MakeObservedJob(const Call& call);
std::unique_ptr<Job> MakeWholeSumsJob(const Call& call);
std::unique_ptr<Job> MakeSampledJob(const Call& call);
std::unique_ptr<Job> MakePairsJob(const Call& call);

}  // namespace bayes_jax
