// Stands in for CUDA's driver, so that the real launcher runs kernels that were built for the host.
//
// Each thread of a block has a stack of its own, and runs alone from one barrier to the next. The threads go in
// rising order in even blocks, and in falling order in odd ones. So a missing barrier gives a wrong answer.
#include <elf.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstring>

#include "launcher.h"
#include "machine.h"

namespace {

enum Result { kSuccess, kInvalidValue, kInvalidImage, kNotFound, kDivergentBarrier };

constexpr size_t kStackBytes = 256 << 10;

struct Thread {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(kStackBytes);
  bool is_done;
};

std::mutex one_launch_at_a_time;
std::vector<Thread> threads;
ucontext_t scheduler;
Machine* running;
const void* parameter;

void Barrier() { swapcontext(&threads[running->thread.x].context, &scheduler); }

void RunThread() {
  running->enter(parameter);
  threads[running->thread.x].is_done = true;
}

Result RunBlock() {
  std::memset(running->shared_start, 0xff, running->shared_end - running->shared_start);
  for (Thread& thread : threads) {
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.data(), 0, kStackBytes};
    thread.context.uc_link = &scheduler;
    thread.is_done = false;
    makecontext(&thread.context, RunThread, 0);
  }
  size_t done = 0;
  while (done == 0) {
    for (size_t i = 0; i < threads.size(); i++) {
      running->thread.x = running->block.x % 2 ? threads.size() - 1 - i : i;
      swapcontext(&scheduler, &threads[running->thread.x].context);
      done += threads[running->thread.x].is_done;
    }
  }
  return done == threads.size() ? kSuccess : kDivergentBarrier;
}

const char* const own_path = DRIVER_PATH;

xla::ffi::Error Handle(int32_t device, std::string_view image, std::string_view digest, int64_t rows, int64_t blocks,
                       int64_t threads, xla::ffi::RemainingArgs inputs, xla::ffi::RemainingRets outputs) {
  // A CPU has no streams.
  return bayes_jax::Handle<own_path>(&device, image, digest, rows, blocks, threads, inputs, outputs);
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

int cuLaunchKernel(void* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                   unsigned block_z, unsigned shared_bytes, void* stream, void** parameters, void** extra) {
  if (!grid_x || !block_x || grid_y * grid_z * block_y * block_z != 1 || shared_bytes || !stream || extra) {
    return kInvalidValue;
  }
  const std::lock_guard<std::mutex> lock(one_launch_at_a_time);
  launches++;
  running = static_cast<Machine*>(kernel);
  running->barrier = Barrier;
  running->grid.x = grid_x;
  parameter = parameters[0];
  threads.resize(block_x);
  for (running->block.x = first_block; running->block.x < grid_x; running->block.x++) {
    if (const Result result = RunBlock()) return result;
  }
  return kSuccess;
}
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(handler, Handle,
                              bayes_jax::BindLaunch(xla::ffi::Ffi::Bind().Ctx<xla::ffi::DeviceOrdinal>()));
