// Prints the most heap that ExecuTorch holds while it loads a program and runs
// each method twice, at the bounds of its inputs. test_heap.py builds it
// against the wheel.
//
//   heap FILE.pte THREADS
//
// A block counts with glibc's header and rounding, whether it comes from the
// heap or from mmap. The file, the inputs that the program copies and the
// thread pool are there before the count starts.
#include <executorch/extension/data_loader/buffer_data_loader.h>
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <vector>

// The wheel has the library but not its header.
namespace executorch::extension::threadpool {
struct ThreadPool {
  bool _unsafe_reset_threadpool(uint32_t threads);
};
ThreadPool* get_threadpool();
}  // namespace executorch::extension::threadpool

namespace {

namespace et = executorch::extension;

std::atomic<int64_t> held;
std::atomic<int64_t> peak;

void* Count(void* block, int64_t sign) {
  if (block == nullptr) return block;
  const int64_t now = held +=
      sign * static_cast<int64_t>(malloc_usable_size(block) + sizeof(size_t));
  for (int64_t was = peak;
       was < now && !peak.compare_exchange_weak(was, now);) {
  }
  return block;
}

std::unique_ptr<et::BufferDataLoader> Load(const char* path) {
  const size_t size = std::filesystem::file_size(path);
  void* const bytes = memalign(4096, size);
  std::ifstream(path).read(static_cast<char*>(bytes), size);
  return std::make_unique<et::BufferDataLoader>(bytes, size);
}

struct Call {
  std::vector<et::TensorPtr> tensors;
  std::vector<executorch::runtime::EValue> inputs;
  std::map<size_t, et::TensorPtr> outputs;
};

// Adds to `supplied` the bytes that the program has no other place for.
Call Prepare(const executorch::runtime::MethodMeta& meta, int64_t& supplied) {
  const auto zeros = [&](const executorch::runtime::TensorInfo& info) {
    if (!info.is_memory_planned()) supplied += info.nbytes();
    return et::make_tensor_ptr(
        {info.sizes().begin(), info.sizes().end()},
        calloc(info.nbytes() + 64, 1),
        {info.dim_order().begin(), info.dim_order().end()}, {},
        info.scalar_type());
  };
  Call call;
  for (size_t i = 0; i < meta.num_inputs(); ++i) {
    call.tensors.push_back(zeros(*meta.input_tensor_meta(i)));
    call.inputs.emplace_back(*call.tensors.back());
  }
  for (size_t i = 0; i < meta.num_outputs(); ++i) {
    const auto info = meta.output_tensor_meta(i);
    if (info.ok() && !info->is_memory_planned()) call.outputs[i] = zeros(*info);
  }
  return call;
}

}  // namespace

extern "C" {
void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void* __libc_memalign(size_t, size_t);
void __libc_free(void*);

void* malloc(size_t size) { return Count(__libc_malloc(size), 1); }
void* calloc(size_t count, size_t size) {
  return Count(__libc_calloc(count, size), 1);
}
void* realloc(void* block, size_t size) {
  return Count(__libc_realloc(Count(block, -1), size), 1);
}
void* memalign(size_t alignment, size_t size) {
  return Count(__libc_memalign(alignment, size), 1);
}
void* aligned_alloc(size_t alignment, size_t size) {
  return memalign(alignment, size);
}
int posix_memalign(void** block, size_t alignment, size_t size) {
  *block = memalign(alignment, size);
  return *block == nullptr ? ENOMEM : 0;
}
void free(void* block) { __libc_free(Count(block, -1)); }
}

int main(int, char** argv) {
  et::threadpool::get_threadpool()->_unsafe_reset_threadpool(atoi(argv[2]));
  int64_t supplied = 0;
  std::map<std::string, Call> calls;
  et::Module probe(Load(argv[1]));
  const auto names = probe.method_names();
  for (const std::string& name : *names) {
    calls[name] = Prepare(*probe.method_meta(name), supplied);
  }
  auto program = Load(argv[1]);

  const int64_t before = peak = held.load();
  et::Module module(std::move(program));
  for (const auto& [name, call] : calls) {
    if (module.load_method(name) != executorch::runtime::Error::Ok) return 1;
    for (const auto& [index, tensor] : call.outputs) {
      (void)module.set_output(name, *tensor, index);
    }
  }

  for (int round = 0; round < 2; ++round) {
    for (const auto& [name, call] : calls) {
      if (!module.execute(name, call.inputs).ok()) return 1;
    }
  }
  std::printf("%ld\n", peak - before + supplied);
}
