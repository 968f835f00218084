// Stands in for CUDA's driver, so that the real launcher runs kernels that were built for the host.
//
// Each thread of a block has a stack of its own, and runs alone until it must meet others. A warp runs alone from one
// barrier to the next. Warps and lanes go in rising order in even blocks, and in falling order in odd ones. So a
// missing barrier gives a wrong answer.
#undef _FORTIFY_SOURCE  // It forbids a jump to another stack.
#include <elf.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstring>

#include "launcher.h"
#include "machine.h"

namespace {

enum Result { kSuccess, kInvalidValue, kInvalidImage, kNotFound, kDivergentBarrier };

constexpr size_t kStackBytes = 256 << 10;
// These are what any card gives unasked, and the most that every card with tensor cores can give.
constexpr long kDefaultSharedBytes = 48 << 10, kMaxSharedBytes = 99 << 10;

enum State { kNew, kAtBarrier, kInWarp, kDone };

// A context only starts a thread. Jumps switch between threads, since they need no system call.
struct Thread {
  jmp_buf place;
  State state;
  std::vector<char> stack = std::vector<char>(kStackBytes);
};

std::mutex one_launch_at_a_time;
std::vector<Thread> threads;
Thread* current;
jmp_buf scheduler;
Machine* running;
const void* parameter;
alignas(16) char dynamic_shared[kMaxSharedBytes];

void Meet(Meeting meeting) {
  current->state = meeting == Meeting::kBlock ? kAtBarrier : kInWarp;
  if (!_setjmp(current->place)) _longjmp(scheduler, 1);
}

void RunThread() {
  running->enter(parameter);
  current->state = kDone;
  _longjmp(scheduler, 1);
}

State Resume(Thread* all, size_t count, size_t place) {
  running->thread.x = running->block.x % 2 ? count - 1 - place : place;
  current = all + running->thread.x;
  if (_setjmp(scheduler)) return current->state;
  if (current->state != kNew) _longjmp(current->place, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {current->stack.data(), 0, kStackBytes};
  makecontext(&context, RunThread, 0);
  setcontext(&context);
  std::abort();
}

Result RunBlock(size_t count, unsigned dynamic_bytes) {
  std::memset(running->shared_start, 0xff, running->shared_end - running->shared_start);
  std::memset(dynamic_shared, 0xff, dynamic_bytes);
  Thread* all = threads.data();
  for (size_t i = 0; i < count; i++) all[i].state = kNew;
  for (size_t done = 0; done < count;) {
    for (size_t first = 0; first < count; first += 32) {
      State state = kInWarp;
      while (state == kInWarp) {
        state = Resume(all, count, first);
        for (size_t lane = 1; lane < 32; lane++) {
          if (Resume(all, count, first + lane) != state) return kDivergentBarrier;
        }
      }
      done += state == kDone ? 32 : 0;
    }
    if (done != 0 && done != count) return kDivergentBarrier;
  }
  return kSuccess;
}

long StaticSharedBytes(const Machine* kernel) { return kernel->shared_end - kernel->shared_start; }

const char* const driver_path = DRIVER_PATH;

xla::ffi::Error Handle(int32_t device, std::string_view image, std::string_view digest, int64_t rows, int64_t blocks,
                       int64_t threads, int64_t shared_bytes, xla::ffi::RemainingArgs inputs,
                       xla::ffi::RemainingRets outputs) {
  // A CPU has no streams.
  return bayes_jax::Handle<driver_path>(&device, device, image, digest, rows, blocks, threads, shared_bytes, inputs,
                                        outputs);
}

}  // namespace

extern "C" {

// A test of a huge batch skips the blocks before this one.
unsigned first_block = 0;
int launches = 0;

int cuGetErrorString(int result, const char** text) {
  static constexpr const char* kTexts[] = {"no error", "invalid argument", "device kernel image is invalid",
                                           "named symbol not found", "some threads skipped a barrier"};
  *text = kTexts[result];
  return kSuccess;
}

// Like the real one, it takes the image's size from its header.
int cuLibraryLoadData(void** library, const void* image, int*, void**, unsigned, int*, void**, unsigned) {
  const auto* header = static_cast<const Elf64_Ehdr*>(image);
  if (std::memcmp(header->e_ident, ELFMAG, SELFMAG) != 0) return kInvalidImage;
  const int file = memfd_create("kernel", 0);
  if (write(file, image, header->e_shoff + header->e_shnum * header->e_shentsize) < 0) return kInvalidImage;
  *library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW | RTLD_LOCAL);
  return *library ? kSuccess : kInvalidImage;
}

int cuLibraryGetKernel(void** kernel, void* library, const char* name) {
  *kernel = dlsym(library, "machine");
  return dlsym(library, name) ? kSuccess : kNotFound;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return kSuccess;
}

int cuKernelSetAttribute(int attribute, int bytes, void* kernel, int) {
  auto* machine = static_cast<Machine*>(kernel);
  if (attribute != 8 || StaticSharedBytes(machine) + bytes > kMaxSharedBytes) return kInvalidValue;
  machine->allowed_dynamic_bytes = bytes;
  return kSuccess;
}

int cuLaunchKernel(void* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                   unsigned block_z, unsigned shared_bytes, void* stream, void** parameters, void** extra) {
  const auto* machine = static_cast<Machine*>(kernel);
  const long allowed = std::max<long>(machine->allowed_dynamic_bytes, kDefaultSharedBytes - StaticSharedBytes(machine));
  if (!grid_x || !block_x || block_x % 32 || grid_y * grid_z * block_y * block_z != 1 || shared_bytes > allowed ||
      !stream || extra) {
    return kInvalidValue;
  }
  const std::lock_guard<std::mutex> lock(one_launch_at_a_time);
  launches++;
  running = static_cast<Machine*>(kernel);
  running->meet = Meet;
  running->dynamic_memory = dynamic_shared;
  running->grid.x = grid_x;
  parameter = parameters[0];
  threads.resize(std::max<size_t>(threads.size(), block_x));
  for (running->block.x = first_block; running->block.x < grid_x; running->block.x++) {
    if (const Result result = RunBlock(block_x, shared_bytes)) return result;
  }
  return kSuccess;
}
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(handler, Handle, bayes_jax::BindLaunch(xla::ffi::Ffi::Bind()));
