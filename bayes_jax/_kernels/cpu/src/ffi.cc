// The entry points: XLA's handler, which runs a job on XLA's threads, and what Python asks before it registers that.
#include "xla/ffi/api/ffi.h"

#include <algorithm>
#include <mutex>
#include <optional>

#include "call.h"

#ifdef __linux__
#include <sys/mman.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace bayes_jax {
namespace {

namespace ffi = xla::ffi;

// Every thread flushes subnormal numbers to zero, as XLA's own code does, so that all give the same bits.
class FlushSubnormals {
 public:
  FlushSubnormals() : before_(Get()) { Set(before_ | kFlags); }
  ~FlushSubnormals() { Set(before_); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
#ifdef __x86_64__
  static constexpr uint64_t kFlags = 0x8040;
  static uint64_t Get() { return _mm_getcsr(); }
  static void Set(uint64_t state) { _mm_setcsr(static_cast<unsigned>(state)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlags = 1 << 24;
  static uint64_t Get() {
    uint64_t state = 0;
    asm volatile("mrs %0, fpcr" : "=r"(state));
    return state;
  }
  static void Set(uint64_t state) { asm volatile("msr fpcr, %0" : : "r"(state)); }
#else
  static constexpr uint64_t kFlags = 0;
  static uint64_t Get() { return 0; }
  static void Set(uint64_t) {}
#endif
  uint64_t before_;
};

Type TypeOf(ffi::DataType type) {
  constexpr std::pair<ffi::DataType, Type> kKnown[] = {
      {ffi::F32, Type::kF32},   {ffi::F64, Type::kF64}, {ffi::S32, Type::kI32}, {ffi::PRED, Type::kBool},
      {ffi::S8, Type::kI8},     {ffi::S16, Type::kI16}, {ffi::S64, Type::kI64}, {ffi::U8, Type::kU8},
      {ffi::U16, Type::kU16},   {ffi::U32, Type::kU32}, {ffi::U64, Type::kU64}, {ffi::F16, Type::kF16},
      {ffi::BF16, Type::kBF16},
  };
  for (const auto& [theirs, ours] : kKnown) {
    if (theirs == type) return ours;
  }
  throw std::invalid_argument("an operand has a dtype that no kernel reads");
}

std::vector<std::string_view> Words(std::string_view text) {
  std::vector<std::string_view> words;
  while (!text.empty()) {
    const size_t end = std::min(text.find(' '), text.size());
    words.push_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return words;
}

Operand ToOperand(std::string_view name, const ffi::AnyBuffer& buffer) {
  const auto shape = buffer.dimensions();
  return {name, buffer.untyped_data(), TypeOf(buffer.element_type()), {shape.begin(), shape.end()}};
}

// A large output is fresh memory, and taking it a small page at a time can cost more than computing it.
void AskForHugePages([[maybe_unused]] const ffi::AnyBuffer& output) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = 2 << 20;
  void* start = output.untyped_data();
  size_t size = output.size_bytes();
  if (std::align(kHugePage, kHugePage, start, size)) madvise(start, size / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

// The state that a job's threads share. No thread waits for another, so a busy pool cannot deadlock.
struct Run {
  std::unique_ptr<Job> job;
  ffi::Promise promise;
  std::atomic<int64_t> next_task = 0;
  std::atomic<int64_t> running = 0;
  std::atomic<bool> out_of_memory = false;

  void Work() {
    const FlushSubnormals flush;
    try {
      job->Work(next_task);
    } catch (const std::exception&) {
      out_of_memory = true;
    }
    const bool is_last = --running == 0;
    if (is_last && out_of_memory) {
      promise.SetError({ffi::ErrorCode::kResourceExhausted, "bayes_jax: a kernel ran out of memory"});
    } else if (is_last) {
      job->Finish();
      promise.SetAvailable();
    }
  }
};

// The attributes are lists of words: the names of the operands, in order, and the options that are set.
ffi::Future Handle(ffi::ThreadPool pool, std::string_view operation, std::string_view inputs, std::string_view outputs,
                   std::string_view flags, ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  const auto run = std::make_shared<Run>();
  ffi::Future future(run->promise);
  try {
    const FlushSubnormals flush;
    Call call{operation, {}, {}, Words(flags)};
    const auto input_names = Words(inputs), output_names = Words(outputs);
    Require(input_names.size() == arguments.size() && output_names.size() == results.size(), "each operand",
            "must have one name");
    for (size_t i = 0; i < arguments.size(); i++) {
      auto buffer = arguments.get<ffi::AnyBuffer>(i);
      Require(buffer.has_value(), input_names[i], "is no array");
      call.inputs.push_back(ToOperand(input_names[i], *buffer));
    }
    for (size_t i = 0; i < results.size(); i++) {
      auto buffer = results.get<ffi::AnyBuffer>(i);
      Require(buffer.has_value(), output_names[i], "is no array");
      call.outputs.push_back(ToOperand(output_names[i], **buffer));
      AskForHugePages(**buffer);
    }
    run->job = MakeJob(call);
  } catch (const std::exception& error) {
    run->promise.SetError(ffi::Error::InvalidArgument("bayes_jax: " + std::string(error.what())));
    return future;
  }
  const int64_t tasks = run->job->NumTasks();
  const int64_t threads = tasks > 1 ? std::clamp<int64_t>(pool.num_threads(), 1, tasks) : 1;
  run->running = threads;
  for (int64_t i = 1; i < threads; i++) pool.Schedule([run] { run->Work(); });
  run->Work();
  return future;
}

XLA_FFI_DEFINE_HANDLER(kHandler, Handle,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Attr<std::string_view>("operation")
                           .Attr<std::string_view>("inputs")
                           .Attr<std::string_view>("outputs")
                           .Attr<std::string_view>("flags")
                           .RemainingArgs()
                           .RemainingRets());

}  // namespace
}  // namespace bayes_jax

#pragma GCC visibility push(default)
extern "C" {

XLA_FFI_Error* bayes_jax_handler(XLA_FFI_CallFrame* frame) { return bayes_jax::kHandler(frame); }

int bayes_jax_ffi_major() { return XLA_FFI_API_MAJOR; }

int bayes_jax_ffi_minor() { return XLA_FFI_API_MINOR; }

// Whether this processor, and its operating system, can run the library that was built for `name`.
int bayes_jax_can_run(const char* name) {
#ifdef __x86_64__
  const std::string_view wanted = name;
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (wanted == "avx2") return avx2;
  if (wanted == "avx512") {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  }
#endif
  return name != nullptr;
}
}
#pragma GCC visibility pop
