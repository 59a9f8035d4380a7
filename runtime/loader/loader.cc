#include "runtime/loader/loader.h"

#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <filesystem>
#include <string>

#include "runtime/comm/launch.h"
#include "runtime/comm/world.h"
#include "runtime/cpu/cpu_backend.h"

namespace memplan {
namespace {

constexpr const char* kCudaModule = "libmemplan_cuda.so";
constexpr const char* kMpiModule = "libmemplan_mpi.so";
constexpr const char* kNcclModule = "libmemplan_nccl.so";

Status LoaderFailure(Code code, const std::string& text) {
  return Outliving({code, text.c_str()});
}

const char* ChosenModuleFolder() { return std::getenv("MEMPLAN_MODULE_DIR"); }

// The program or the library that this code is in.
std::filesystem::path OwnFile() {
  Dl_info info;
  link_map* file = nullptr;
  dladdr1(reinterpret_cast<void*>(&OwnFile), &info,
          reinterpret_cast<void**>(&file), RTLD_DL_LINKMAP);
  // The program has no name there.
  std::error_code ignored;
  return std::filesystem::canonical(file != nullptr && *file->l_name != '\0'
                                        ? file->l_name
                                        : "/proc/self/exe",
                                    ignored);
}

// Null on failure, which dlerror explains.
void* FindInModule(const char* folder, const char* file, const char* symbol) {
  const std::filesystem::path place =
      folder != nullptr ? folder : OwnFile().parent_path() / "../lib";
  void* module = dlopen((place / file).c_str(), RTLD_NOW | RTLD_LOCAL);
  return module != nullptr ? dlsym(module, symbol) : nullptr;
}

Status FindWorldModule(const std::string& library, const char* file, bool built,
                       const Plan& plan, OpenWorldFunction& open) {
  const char* folder = ChosenModuleFolder();
  std::string why = "this memplan was built without it";
  if (built || folder != nullptr) {
    open = reinterpret_cast<OpenWorldFunction>(
        FindInModule(folder, file, kOpenWorldSymbol));
    if (open != nullptr) return {};
    why = dlerror();
  }
  return LoaderFailure(
      Code::kBadArgument,
      "the launcher started " + std::to_string(FindLaunch().processes) +
          " processes, which need " + library + ": " + why +
          "; without a launcher, the plan's " +
          std::to_string(plan.rank_count()) + " ranks run as threads");
}

bool ModuleLoads(bool built, const char* file, const char* symbol) {
  const char* folder = ChosenModuleFolder();
  return (built || folder != nullptr) &&
         FindInModule(folder, file, symbol) != nullptr;
}

}  // namespace

const char* LoadableBackends() {
  return ModuleLoads(MEMPLAN_HAS_CUDA, kCudaModule, kOpenDeviceSymbol)
             ? "cpu, cuda"
             : "cpu";
}

const char* LoadableTransports() {
  // NCCL's world wraps MPI's.
  if (!ModuleLoads(MEMPLAN_HAS_MPI, kMpiModule, kOpenWorldSymbol)) {
    return "threads";
  }
  return ModuleLoads(MEMPLAN_HAS_NCCL, kNcclModule, kOpenWorldSymbol)
             ? "threads, mpi, nccl"
             : "threads, mpi";
}

Status OpenCudaDevice(const char* folder, Device*& device) {
  if (folder == nullptr) folder = ChosenModuleFolder();
  if (folder == nullptr && !MEMPLAN_HAS_CUDA) {
    return {Code::kBackendFailed,
            "there is no CUDA device: this memplan was built without the CUDA "
            "toolkit"};
  }
  void* open = FindInModule(folder, kCudaModule, kOpenDeviceSymbol);
  if (open == nullptr) {
    return LoaderFailure(
        Code::kBackendFailed,
        std::string("there is no CUDA device: cannot load the backend: ") +
            dlerror());
  }
  Status status;
  reinterpret_cast<OpenDeviceFunction>(open)(MEMPLAN_VERSION, &device, &status);
  return status;
}

Status OpenWorld(const Plan& plan, const WorldOptions& options,
                 std::unique_ptr<World>& world) {
  if (options.device == nullptr || !(options.timeout_seconds > 0)) {
    return {Code::kBadArgument, "ranks need a device and a positive timeout"};
  }
  const LaunchInfo launch = FindLaunch();
  // A launcher may start many runs of one rank, each with its own inputs.
  if (launch.processes <= 1 || plan.rank_count() == 1) {
    ShareCores(plan.rank_count(), 1);
    world = MakeThreadWorld(plan, options);
    return {};
  }
  ShareCores(1, launch.local_processes);
  OpenWorldFunction open_mpi = nullptr;
  OpenWorldFunction open_nccl = nullptr;
  MEMPLAN_TRY(
      FindWorldModule("MPI", kMpiModule, MEMPLAN_HAS_MPI, plan, open_mpi));
  if (!options.device->is_host()) {
    MEMPLAN_TRY(FindWorldModule("NCCL", kNcclModule, MEMPLAN_HAS_NCCL, plan,
                                open_nccl));
  }
  Status status;
  open_mpi(MEMPLAN_VERSION, &plan, &options, &world, &status);
  if (status.ok() && open_nccl != nullptr) {
    open_nccl(MEMPLAN_VERSION, &plan, &options, &world, &status);
  }
  return status;
}

}  // namespace memplan
