// XLA's handler for the GPU kernels.
#include "launcher.h"

namespace bayes_jax {
namespace {

const char* const driver_path = "libcuda.so.1";

XLA_FFI_DEFINE_HANDLER(kHandler, Handle<driver_path>, BindLaunch(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>()));

}  // namespace
}  // namespace bayes_jax

extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* bayes_jax_handler(XLA_FFI_CallFrame* frame) {
  return bayes_jax::kHandler(frame);
}
