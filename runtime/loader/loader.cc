#include "runtime/loader/loader.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <string>

namespace memplan {

const char* BuiltBackends() { return MEMPLAN_HAS_CUDA ? "cpu, cuda" : "cpu"; }

Status OpenCudaDevice(const char* folder, Device*& device) {
  if (folder == nullptr) folder = std::getenv("MEMPLAN_MODULE_DIR");
  if (folder == nullptr && !MEMPLAN_HAS_CUDA) {
    return {Code::kBackendFailed,
            "there is no CUDA device: this memplan was built without the CUDA "
            "toolkit"};
  }
  std::error_code ignored;
  const std::filesystem::path place =
      folder != nullptr
          ? folder
          : std::filesystem::read_symlink("/proc/self/exe", ignored)
                    .parent_path() /
                "../lib";
  void* module =
      dlopen((place / "libmemplan_cuda.so").c_str(), RTLD_NOW | RTLD_LOCAL);
  void* open = module != nullptr ? dlsym(module, kOpenDeviceSymbol) : nullptr;
  if (open == nullptr) {
    thread_local std::string message;
    message =
        std::string("there is no CUDA device: cannot load the backend: ") +
        dlerror();
    return {Code::kBackendFailed, message.c_str()};
  }
  Status status;
  reinterpret_cast<OpenDeviceFunction>(open)(MEMPLAN_VERSION, &device, &status);
  return status;
}

}  // namespace memplan
