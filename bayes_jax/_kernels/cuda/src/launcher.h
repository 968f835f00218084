// Launches a compiled kernel through CUDA's driver. It opens the driver at run time, so it builds with no toolkit.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace bayes_jax {

namespace ffi = xla::ffi;

// The part of `cuda.h` that is needed. Its handles are pointers, and a result of 0 is success.
struct Driver {
  int (*get_error_string)(int result, const char** text);
  int (*library_load_data)(void** library, const void* image, int* jit_options, void** jit_values, unsigned num_jit,
                           int* options, void** values, unsigned num_options);
  int (*library_get_kernel)(void** kernel, void* library, const char* name);
  int (*device_get)(int* device, int ordinal);
  int (*kernel_set_attribute)(int attribute, int value, void* kernel, int device);
  int (*launch_kernel)(void* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                       unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** parameters,
                       void** extra);

  explicit Driver(const char* path) {
    void* driver = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!driver) throw std::runtime_error(std::string("CUDA's driver cannot be opened: ") + dlerror());
    const auto find = [&](auto& function, const char* name) {
      function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(dlsym(driver, name));
      if (!function) throw std::runtime_error(std::string("the driver is older than CUDA 12, and has no ") + name);
    };
    find(get_error_string, "cuGetErrorString");
    find(library_load_data, "cuLibraryLoadData");
    find(library_get_kernel, "cuLibraryGetKernel");
    find(device_get, "cuDeviceGet");
    find(kernel_set_attribute, "cuKernelSetAttribute");
    find(launch_kernel, "cuLaunchKernel");
  }

  void Check(int result, const char* step) const {
    if (result == 0) return;
    const char* text = nullptr;
    get_error_string(result, &text);
    throw std::runtime_error(std::string(step) + " failed: " + (text ? text : std::to_string(result)));
  }
};

// The attributes of a call. The compiled kernel travels in the program, so a cached executable needs nothing else.
struct Launch {
  std::string_view image;
  // Equal digests mean equal images.
  std::string_view digest;
  int64_t rows, blocks, threads;
  // A block's dynamic shared memory.
  int64_t shared_bytes;
};

class Launcher {
 public:
  explicit Launcher(const char* driver_path) : driver_(driver_path) {}

  // It only queues the kernel on XLA's stream. The kernel's one parameter is the number of rows, and then the
  // address of each input and each output.
  void Run(void* stream, int ordinal, const Launch& launch, ffi::RemainingArgs inputs, ffi::RemainingRets outputs) {
    if (launch.rows < 0 || launch.blocks < 0 || launch.blocks > kMaxBlocks || launch.threads < 1 ||
        launch.threads > kMaxThreads || launch.shared_bytes < 0 || launch.shared_bytes > kMaxSharedBytes) {
      throw std::runtime_error("the size of the launch is out of range");
    }
    // The driver refuses an empty grid.
    if (launch.blocks == 0) return;
    std::vector<uint64_t> operands = {static_cast<uint64_t>(launch.rows)};
    for (size_t i = 0; i < inputs.size(); i++) operands.push_back(Address(Array(inputs.get<ffi::AnyBuffer>(i))));
    for (size_t i = 0; i < outputs.size(); i++) operands.push_back(Address(*Array(outputs.get<ffi::AnyBuffer>(i))));
    void* parameters[] = {operands.data()};
    void* kernel = Kernel(launch);
    if (launch.shared_bytes > 0) AllowSharedMemory(kernel, ordinal, static_cast<int>(launch.shared_bytes));
    driver_.Check(
        driver_.launch_kernel(kernel, static_cast<unsigned>(launch.blocks), 1, 1, static_cast<unsigned>(launch.threads),
                              1, 1, static_cast<unsigned>(launch.shared_bytes), stream, parameters, nullptr),
        "the launch");
  }

 private:
  static constexpr int64_t kMaxBlocks = (int64_t{1} << 31) - 1, kMaxThreads = 1024, kMaxSharedBytes = 1 << 20;
  // This is `CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES`.
  static constexpr int kMaxDynamicSharedAttribute = 8;

  template <class Buffer>
  static Buffer Array(ffi::ErrorOr<Buffer> found) {
    if (!found.has_value()) throw std::runtime_error("an operand is no array");
    return *found;
  }

  // A misaligned load would ruin the process's CUDA context.
  static uint64_t Address(const ffi::AnyBuffer& buffer) {
    const auto address = reinterpret_cast<uint64_t>(buffer.untyped_data());
    if (address % 16 != 0) throw std::runtime_error("an operand does not start on a 16-byte boundary");
    return address;
  }

  // A library's kernel belongs to no context. It runs in that of the stream, so one handle serves every device.
  void* Kernel(const Launch& launch) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (const auto found = kernels_.find(launch.digest); found != kernels_.end()) return found->second;
    // This copy is aligned, unlike the attribute. The driver makes one of its own.
    const std::string image(launch.image);
    void *library = nullptr, *kernel = nullptr;
    driver_.Check(driver_.library_load_data(&library, image.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
                  "loading the kernel");
    driver_.Check(driver_.library_get_kernel(&kernel, library, "bayes_jax_kernel"), "finding the kernel");
    return kernels_.emplace(launch.digest, kernel).first->second;
  }

  // A kernel must ask each device for what it uses beyond 48 KiB. Every launch of one image uses as much.
  void AllowSharedMemory(void* kernel, int ordinal, int bytes) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (allowed_.count({kernel, ordinal}) != 0) return;
    int device = 0;
    driver_.Check(driver_.device_get(&device, ordinal), "finding the device");
    driver_.Check(driver_.kernel_set_attribute(kMaxDynamicSharedAttribute, bytes, kernel, device),
                  "asking for shared memory");
    allowed_.emplace(kernel, ordinal);
  }

  const Driver driver_;
  std::mutex mutex_;
  std::map<std::string, void*, std::less<>> kernels_;
  std::set<std::pair<void*, int>> allowed_;
};

// Runs the call with the driver at `kDriverPath`, and turns any failure into the call's error.
template <const char* const& kDriverPath>
ffi::Error Handle(void* stream, int32_t ordinal, std::string_view image, std::string_view digest, int64_t rows,
                  int64_t blocks, int64_t threads, int64_t shared_bytes, ffi::RemainingArgs inputs,
                  ffi::RemainingRets outputs) {
  try {
    static Launcher launcher(kDriverPath);
    launcher.Run(stream, ordinal, {image, digest, rows, blocks, threads, shared_bytes}, inputs, outputs);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal("bayes_jax: " + std::string(error.what()));
  }
}

// Binds the arguments of `Handle` that follow the stream.
template <class Binding>
auto BindLaunch(Binding binding) {
  return std::move(binding)
      .template Ctx<ffi::DeviceOrdinal>()
      .template Attr<std::string_view>("image")
      .template Attr<std::string_view>("digest")
      .template Attr<int64_t>("rows")
      .template Attr<int64_t>("blocks")
      .template Attr<int64_t>("threads")
      .template Attr<int64_t>("shared_bytes")
      .RemainingArgs()
      .RemainingRets();
}

}  // namespace bayes_jax
