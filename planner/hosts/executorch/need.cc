// The heap of a process that loads programs with ExecuTorch's Module.
#include <algorithm>
#include <limits>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "planner/hosts/executorch/executorch.h"
#include "planner/hosts/executorch/heap.h"
#include "planner/hosts/executorch/operators.h"
#include "planner/hosts/executorch/program.h"
#include "planner/hosts/executorch/program_generated.h"
#include "planner/hosts/executorch/tables.h"
#include "planner/hosts/executorch/xnnpack_memory.h"
#include "schema/limits.h"
#include "schema/ops/primitives.h"
#include "schema/support/digest.h"
#include "schema/support/error.h"

namespace memplan::pte {
namespace {

// One allocation of a method's allocator, which keeps its address in a vector
// that doubles.
int64_t TableBlock(int64_t bytes) {
  return HeapBlock(bytes) + 3 * kPointerBytes;
}

int64_t TableBytesOf(const et::Value& value) {
  constexpr int64_t kTensorBytes = 72;
  constexpr int64_t kListBytes = 24;
  // For a constant in another file.
  constexpr int64_t kNameBytes = 64;
  const auto list = [](int64_t items) {
    return TableBlock(kListBytes) + 2 * TableBlock(items * kPointerBytes);
  };
  if (const et::Tensor* tensor = value.content_as_Tensor()) {
    // Its strides and, if they can change, its sizes and their order.
    const int64_t arrays = tensor->dynamism() == 0 ? 1 : 3;
    return TableBlock(kTensorBytes) +
           (tensor->extras() != nullptr ? kNameBytes : 0) +
           arrays * TableBlock(int64_t{4} * VectorLength(tensor->sizes()));
  }
  if (const et::IntList* numbers = value.content_as_IntList()) {
    return list(VectorLength(numbers->items()));
  }
  if (const et::TensorList* tensors = value.content_as_TensorList()) {
    return list(VectorLength(tensors->items()));
  }
  if (const auto* tensors = value.content_as_OptionalTensorList()) {
    return list(int64_t{2} * VectorLength(tensors->items()));
  }
  return value.content_type() >= et::Content::String ? TableBlock(kListBytes)
                                                     : 0;
}

// No more than ExecuTorch takes.
std::span<const int32_t> SizesOf(const et::Tensor& tensor) {
  constexpr size_t kMostAxes = 16;
  const std::span<const int32_t> sizes = AsSpan(tensor.sizes());
  return sizes.first(std::min(sizes.size(), kMostAxes));
}

// What one of ExecuTorch's own kernels holds while it runs.
int64_t KernelBytes(std::string_view name,
                    std::span<const et::Tensor* const> tensors) {
  if (tensors.size() < 2 || SizesOf(*tensors[0]).empty()) return 0;
  const std::span<const int32_t> input = SizesOf(*tensors[0]);
  if (name == "aten::topk") {
    // It sorts one row, as pairs of a value and an index.
    return TableBlock(int64_t{16} * std::ranges::max(input));
  }
  if (name != "aten::mm" && name != "aten::bmm" && name != "aten::linear") {
    return 0;
  }
  // Eigen packs a panel of each operand, as deep as the first cache allows.
  constexpr int32_t kDeepest = 2048;
  constexpr int8_t kFloat = 6;
  const std::span<const int32_t> result = SizesOf(*tensors.back());
  if (result.empty()) return 0;
  const xnnpack::Shape rows(
      result.begin() + (name == "aten::bmm" && result.size() > 1 ? 1 : 0),
      result.end() - 1);
  const int64_t panel = std::min(input.back(), kDeepest) *
                        (tensors[0]->scalar_type() <= kFloat ? 4 : 16);
  return AlignedHeapBlock(CappedProduct({panel, CappedProduct(rows)})) +
         AlignedHeapBlock(CappedProduct({panel, result.back()}));
}

// In the order of its axes in memory, which is how a delegate sees it.
xnnpack::Shape ShapeInMemory(const et::Tensor& tensor) {
  const std::span<const int32_t> sizes = SizesOf(tensor);
  const std::span<const uint8_t> order = AsSpan(tensor.dim_order());
  xnnpack::Shape shape(sizes.begin(), sizes.end());
  for (size_t i = 0; i < std::min(order.size(), sizes.size()); ++i) {
    if (order[i] < sizes.size()) shape[i] = sizes[order[i]];
  }
  return shape;
}

template <typename T>
std::string_view AsText(std::span<const T> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// A file that ParseProgram has checked.
struct Source {
  std::span<const std::byte> file;
  const et::Program& root;
  Program program;

  llvm::Expected<std::span<const std::byte>> BlobOf(
      const et::Delegate& delegate) const {
    const et::BlobReference* const reference = delegate.blob();
    if (reference == nullptr) return std::span<const std::byte>();
    if (reference->location() != kInSegment) {
      MEMPLAN_ASSIGN_OR_RETURN(const et::Blob* blob,
                               At(root.blobs(), reference->index(), "blob"));
      return std::as_bytes(AsSpan(blob->data()));
    }
    MEMPLAN_ASSIGN_OR_RETURN(
        const et::Segment* segment,
        At(root.segments(), reference->index(), "segment"));
    if (segment->bytes() == 0) return std::span<const std::byte>();
    return file.subspan(program.layout.segment_base + segment->offset(),
                        segment->bytes());
  }
};

// The arguments of one call of a delegate.
struct DelegateCall {
  std::vector<xnnpack::Shape> shapes;
  bool dynamic = false;
  // Among all calls of delegates.
  int64_t position = std::numeric_limits<int64_t>::max();
};

// What one call asks of the shared workspace.
struct Demand {
  int64_t position = 0;
  int64_t bytes = 0;
  bool dynamic = false;
};

class HeapCounter {
 public:
  explicit HeapCounter(const xnnpack::Processor& processor)
      : processor_(processor) {}

  llvm::Error AddProgram(const Source& source) {
    constexpr int64_t kProgramBytes = 2048;
    table_bytes_ += kProgramBytes;
    const std::vector<Method>& methods = source.program.methods;
    methods_ += std::ssize(methods);
    named_.clear();
    for (uint32_t i = 0; i < VectorLength(source.root.named_data()); ++i) {
      named_.insert(Text(source.root.named_data()->Get(i)->key()));
    }
    for (uint32_t i = 0; i < methods.size(); ++i) {
      MEMPLAN_RETURN_IF_ERROR(AddTensors(methods[i]));
      MEMPLAN_RETURN_IF_ERROR(
          AddInstructions(source, *source.root.methods()->Get(i)));
    }
    return llvm::Error::success();
  }

  fb::HostNeedT Need() const {
    fb::HostNeedT need;
    const auto add = [&](const char* name, int64_t bytes, const char* about) {
      if (bytes == 0) return;
      auto& part = need.parts.emplace_back(std::make_unique<fb::HostPartT>());
      part->name = name;
      part->bytes = bytes;
      part->about = about;
      need.bytes += bytes;
    };
    add("arenas", arena_bytes_, "the planned memory of all methods");
    add("unplanned", unplanned_bytes_,
        "inputs, outputs, state and external weights that the caller supplies");
    add("tables", table_bytes_, "the methods' values and instructions");
    add("workspace", workspace_bytes_, "XNNPACK's activations and scratch");
    add("packed_weights", packed_bytes_,
        "XNNPACK's copies of the weights, padded for its kernels");
    add("operators", operator_bytes_, "XNNPACK's operators and values");
    add("indirection", pointer_bytes_,
        "XNNPACK's pointers to the pixels of each window");
    // One method may be loaded after another has run.
    const int64_t unused_at_load =
        methods_ > 1 ? 0 : workspace_bytes_ + pointer_bytes_;
    add("transient",
        std::max(
            {kernel_bytes_, OutgrownBytes(), loading_bytes_ - unused_at_load}),
        "the most that loading, a kernel or a growing workspace holds briefly");
    for (const auto& [what, digest] : unknowns_) {
      auto& unknown =
          need.unknowns.emplace_back(std::make_unique<fb::HostUnknownT>());
      unknown->what = what;
      unknown->digest = digest.value();
    }
    return need;
  }

 private:
  // `total` is one of the members that a file can make large.
  llvm::Error Add(int64_t& total, int64_t bytes) {
    total += bytes;
    if (arena_bytes_ + unplanned_bytes_ + packed_bytes_ + operator_bytes_ +
            pointer_bytes_ >
        kMaxBytes) {
      return BadInput("its sizes overflow: together they pass 2^60");
    }
    return llvm::Error::success();
  }

  llvm::Error AddTensors(const Method& method) {
    for (const int64_t bytes : method.arena_bytes) {
      MEMPLAN_RETURN_IF_ERROR(Add(arena_bytes_, bytes));
      table_bytes_ += HeapBlock(bytes) - bytes + TableBlock(0);
    }
    std::set<uint32_t> ports(method.inputs.begin(), method.inputs.end());
    ports.insert(method.outputs.begin(), method.outputs.end());
    for (uint32_t i = 0; i < method.data.size(); ++i) {
      const Data& data = method.data[i];
      if (data.place || (data.weight && !data.external)) continue;
      if (data.name.empty() ? ports.contains(i)
                            : named_.insert(data.name).second) {
        MEMPLAN_RETURN_IF_ERROR(Add(unplanned_bytes_, data.size_bytes));
      }
    }
    return llvm::Error::success();
  }

  llvm::Error AddInstructions(const Source& source, const et::Method& method) {
    constexpr int64_t kMethodBytes = 2048;
    // In the method's arrays.
    constexpr int64_t kValueBytes = 16;
    constexpr int64_t kInstructionBytes = 24;
    constexpr int64_t kDelegateBytes = 256;
    constexpr int64_t kSpecBytes = 24;
    const uint32_t values = VectorLength(method.values());
    table_bytes_ += kMethodBytes + TableBlock(kValueBytes * values);
    for (uint32_t i = 0; i < values; ++i) {
      table_bytes_ += TableBytesOf(*method.values()->Get(i));
    }
    std::vector<std::vector<DelegateCall>> calls(
        VectorLength(method.delegates()));
    for (uint32_t c = 0; c < VectorLength(method.chains()); ++c) {
      const auto* const instructions = method.chains()->Get(c)->instructions();
      table_bytes_ +=
          2 * TableBlock(0) +
          TableBlock(kInstructionBytes * VectorLength(instructions));
      for (uint32_t i = 0; i < VectorLength(instructions); ++i) {
        const et::Instruction& instruction = *instructions->Get(i);
        if (const auto* kernel = instruction.action_as_KernelCall()) {
          AddKernel(method, *kernel);
        } else if (const auto* call = instruction.action_as_DelegateCall()) {
          calls[call->delegate()].push_back(CallOf(method, *call));
        } else if (instruction.action_type() == et::Action::JumpFalse) {
          jumps_ = true;
        }
      }
    }
    for (uint32_t i = 0; i < calls.size(); ++i) {
      const et::Delegate& delegate = *method.delegates()->Get(i);
      table_bytes_ +=
          kDelegateBytes + kSpecBytes * VectorLength(delegate.compile_specs());
      // Loading prepares even one that nothing calls.
      if (calls[i].empty()) calls[i].emplace_back();
      MEMPLAN_RETURN_IF_ERROR(AddDelegate(source, delegate, calls[i]));
    }
    return llvm::Error::success();
  }

  DelegateCall CallOf(const et::Method& method, const et::DelegateCall& call) {
    DelegateCall result{.position = calls_++};
    table_bytes_ += TableBlock(kPointerBytes * VectorLength(call.arguments()));
    for (const int32_t argument : AsSpan(call.arguments())) {
      const auto* tensor = method.values()->Get(argument)->content_as_Tensor();
      xnnpack::Shape& shape = result.shapes.emplace_back();
      if (tensor == nullptr) continue;
      shape = ShapeInMemory(*tensor);
      result.dynamic |= tensor->dynamism() != 0;
    }
    return result;
  }

  void AddKernel(const et::Method& method, const et::KernelCall& call) {
    // Finding the kernel leaves a description of each tensor behind.
    constexpr int64_t kArgumentBytes = 24;
    const int64_t count = VectorLength(call.arguments());
    table_bytes_ +=
        TableBlock(kPointerBytes * count) + TableBlock(kArgumentBytes * count);
    std::vector<const et::Tensor*> tensors;
    for (const int32_t argument : AsSpan(call.arguments())) {
      if (const auto* tensor =
              method.values()->Get(argument)->content_as_Tensor()) {
        table_bytes_ += TableBlock(VectorLength(tensor->sizes()));
        tensors.push_back(tensor);
      }
    }
    const std::string name = Text(method.operators()->Get(call.op())->name());
    if (HasKnownHeap(name)) {
      kernel_bytes_ = std::max(kernel_bytes_, KernelBytes(name, tensors));
      return;
    }
    Digest& digest = unknowns_["what the kernel " + name + " allocates"];
    digest.AddText(name);
    for (const et::Tensor* tensor : tensors) {
      digest.AddNumber(tensor->scalar_type());
      digest.AddText(AsText(SizesOf(*tensor)));
    }
  }

  llvm::Error AddDelegate(const Source& source, const et::Delegate& delegate,
                          std::span<const DelegateCall> calls) {
    MEMPLAN_ASSIGN_OR_RETURN(const std::span<const std::byte> blob,
                             source.BlobOf(delegate));
    const std::string backend = Text(delegate.backend());
    std::string what = "what the delegate " + backend + " allocates";
    if (backend == "XnnpackBackend") {
      llvm::Expected<xnnpack::DelegateMemory> memory = Measure(blob, calls);
      if (memory) {
        loading_bytes_ = std::max(loading_bytes_, memory->loading_bytes);
        planning_bytes_ = std::max(planning_bytes_, memory->planning_bytes);
        for (const auto& [key, bytes] : memory->named) {
          if (!named_.insert(key).second) continue;
          MEMPLAN_RETURN_IF_ERROR(Add(unplanned_bytes_, bytes));
        }
        MEMPLAN_RETURN_IF_ERROR(Add(packed_bytes_, memory->packed_bytes));
        MEMPLAN_RETURN_IF_ERROR(Add(pointer_bytes_, memory->pointer_bytes));
        return Add(operator_bytes_, memory->operator_bytes);
      }
      what +=
          " (its blob cannot be read: " + llvm::toString(memory.takeError()) +
          ")";
    }
    return AddUnknown(what, source, delegate, blob, calls);
  }

  // A delegate that is called again reuses what it has, or enlarges it.
  llvm::Expected<xnnpack::DelegateMemory> Measure(
      std::span<const std::byte> blob, std::span<const DelegateCall> calls) {
    xnnpack::DelegateMemory most;
    for (const DelegateCall& call : calls) {
      const xnnpack::DelegateMemory before = std::exchange(most, {});
      MEMPLAN_ASSIGN_OR_RETURN(
          most,
          xnnpack::MemoryOfDelegate(blob, call.shapes, processor_, budget_));
      most.operator_bytes =
          std::max(most.operator_bytes, before.operator_bytes);
      most.pointer_bytes = std::max(most.pointer_bytes, before.pointer_bytes);
      workspace_bytes_ = std::max(workspace_bytes_, most.workspace_bytes);
      demands_.push_back({call.position, most.workspace_bytes, call.dynamic});
    }
    return most;
  }

  // The workspace grows by allocating a larger one before it frees the old.
  // With dynamic shapes, any smaller size may have come before.
  int64_t OutgrownBytes() const {
    int64_t full_from = calls_;
    for (const Demand& demand : demands_) {
      if (demand.bytes == workspace_bytes_ && methods_ == 1 && !jumps_) {
        full_from = std::min(full_from, demand.position);
      }
    }
    int64_t outgrown = 0;
    for (const auto& [position, bytes, dynamic] : demands_) {
      if (dynamic || (bytes < workspace_bytes_ && position < full_from)) {
        outgrown = std::max(outgrown, bytes);
      }
    }
    return outgrown + planning_bytes_;
  }

  llvm::Error AddUnknown(const std::string& what, const Source& source,
                         const et::Delegate& delegate,
                         std::span<const std::byte> blob,
                         std::span<const DelegateCall> calls) {
    const bool first = !unknowns_.contains(what);
    Digest& digest = unknowns_[what];
    const auto add = [&](std::string_view bytes) {
      digest.AddText(bytes);
      return hashing_.Check(bytes.size() / 64 + 8);
    };
    MEMPLAN_RETURN_IF_ERROR(add(Text(delegate.backend())));
    MEMPLAN_RETURN_IF_ERROR(add(AsText(blob)));
    for (uint32_t i = 0; i < VectorLength(delegate.compile_specs()); ++i) {
      const et::CompileSpec& spec = *delegate.compile_specs()->Get(i);
      MEMPLAN_RETURN_IF_ERROR(add(Text(spec.key())));
      MEMPLAN_RETURN_IF_ERROR(add(AsText(AsSpan(spec.value()))));
    }
    for (const DelegateCall& call : calls) {
      for (const xnnpack::Shape& shape : call.shapes) {
        digest.AddText(AsText(std::span<const int64_t>(shape)));
      }
    }
    // It may read any named data, whose keys change with every training.
    const auto* const named = source.root.named_data();
    std::multiset<uint64_t> sizes;
    for (uint32_t i = 0; first && i < VectorLength(named); ++i) {
      MEMPLAN_ASSIGN_OR_RETURN(
          const et::Segment* segment,
          At(source.root.segments(), named->Get(i)->segment(), "segment"));
      sizes.insert(segment->bytes());
    }
    for (const uint64_t size : sizes) {
      digest.AddNumber(static_cast<int64_t>(size));
    }
    return hashing_.Check(100 * sizes.size());
  }

  const xnnpack::Processor& processor_;
  Budget budget_;
  // Apart, so that a delegate which spends the other is merely unknown.
  Budget hashing_;
  int64_t arena_bytes_ = 0;
  int64_t unplanned_bytes_ = 0;
  int64_t table_bytes_ = 0;
  int64_t workspace_bytes_ = 0;
  int64_t packed_bytes_ = 0;
  int64_t operator_bytes_ = 0;
  int64_t pointer_bytes_ = 0;
  int64_t methods_ = 0;
  // Each is held briefly, and never with another.
  int64_t loading_bytes_ = 0;
  int64_t kernel_bytes_ = 0;
  int64_t planning_bytes_ = 0;
  int64_t calls_ = 0;
  bool jumps_ = false;
  std::vector<Demand> demands_;
  // Data that the current file holds, or that has been counted.
  std::set<std::string> named_;
  std::map<std::string, Digest> unknowns_;
};

}  // namespace

llvm::Expected<fb::HostNeedT> HeapNeed(
    std::span<const std::span<const std::byte>> files, fb::Target) {
  std::vector<Source> sources;
  for (const std::span<const std::byte> file : files) {
    MEMPLAN_ASSIGN_OR_RETURN(Program program, ParseProgram(file));
    sources.push_back({file, *et::GetProgram(file.data()), std::move(program)});
  }
  fb::HostNeedT largest;
  for (const xnnpack::Processor& processor : xnnpack::kProcessors) {
    HeapCounter counter(processor);
    for (const Source& source : sources) {
      MEMPLAN_RETURN_IF_ERROR(counter.AddProgram(source));
    }
    fb::HostNeedT need = counter.Need();
    // What is unknown on one processor keeps that one's figure from being safe.
    if (std::pair(need.unknowns.size(), need.bytes) >
        std::pair(largest.unknowns.size(), largest.bytes)) {
      largest = std::move(need);
    }
  }
  return largest;
}

}  // namespace memplan::pte
