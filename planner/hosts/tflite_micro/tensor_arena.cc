// Repeats the allocations of MicroInterpreter::AllocateTensors. Invoke makes
// none.

#include "planner/hosts/tflite_micro/tensor_arena.h"

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "planner/hosts/tflite_micro/greedy_planner.h"
#include "planner/hosts/tflite_micro/kernel_table.h"
#include "planner/hosts/tflite_micro/kernels.h"
#include "planner/hosts/tflite_micro/offline_plan.h"
#include "planner/hosts/tflite_micro/refusals.h"
#include "planner/import/tflite/model_generated.h"
#include "schema/limits.h"
#include "schema/support/digest.h"
#include "schema/support/error.h"

namespace memplan::tflite {
namespace {

// The arena's allocator, the greedy planner and the MicroAllocator.
constexpr StructBytes kAllocatorBytes = {104 + 72 + 272, 36 + 44 + 36};
constexpr StructBytes kOptionsAllocatorBytes = {16, 8};
constexpr StructBytes kSubgraphBytes = {24, 8};
constexpr StructBytes kNodeBytes = {64, 32};
constexpr StructBytes kFullTensorBytes = {64, 40};
constexpr StructBytes kQuantisationBytes = {24, 12};
constexpr StructBytes kResourceListBytes = {16, 12};
constexpr StructBytes kResourceBytes = {40, 20};
constexpr StructBytes kScratchRequestBytes = {16, 12};
constexpr StructBytes kAllocationInfoBytes = {32, 24};
constexpr int64_t kPlannerBytesPerBuffer = 40;
// Set-up keeps room for the most that the next operator may make.
constexpr int64_t kSpareScratchRequests = 12;

enum ArenaPart : uint8_t {
  kHeadPart,
  kScratchPart,
  kStatePart,
  kChannelsPart,
  kKernelsPart,
  kOperatorsPart,
  kTensorsPart,
  kPortsPart,
  kAllocatorPart,
  kSetUpPart,
};

constexpr std::pair<const char*, const char*> kArenaParts[] = {
    {"head", "activations"},
    {"scratch", "what kernels' scratch adds to the head"},
    {"variables", "state that lasts from call to call"},
    {"channels", "a multiplier and a shift for each output channel"},
    {"kernel_data", "what kernels prepare and keep"},
    {"operators", "a node and options for each operator"},
    {"tensors", "a record for each tensor, constants too"},
    {"inputs_and_outputs", "their full records and quantisation"},
    {"allocator", "the allocator's own objects"},
    {"set_up", "what loading needs beyond the head"},
};
static_assert(std::size(kArenaParts) == kSetUpPart + 1);

using PartBytes = std::array<int64_t, std::size(kArenaParts)>;

StructBytes OptionBytes(const OperatorInfo& op) {
  const Kernel* kernel = FindKernel(op);
  return kernel != nullptr ? kernel->options : StructBytes{};
}

// Loads one model, below a tail of `earlier_bytes`.
class ArenaLoader {
 public:
  ArenaLoader(const Model& model, fb::Target target, int64_t earlier_bytes)
      : model_(model), target_(target), tail_bytes_(earlier_bytes) {}

  // `tensors` are those of TensorRequests, with the file's offsets.
  void Load(std::span<const Request> tensors) {
    ListResources();
    ListGraph();
    RunKernels();
    Plan(tensors);
    AddPorts(model_.subgraphs[0].inputs);
    AddPorts(model_.subgraphs[0].outputs);
    Take(kPortsPart, 0, kHostAlignment);
  }

  const PartBytes& parts() const { return parts_; }

  // The most that it needed at any time, beyond the final tail.
  int64_t set_up_bytes() const {
    return RoundUp(peak_bytes_, kHostAlignment) - tail_bytes_;
  }

 private:
  int64_t Bytes(StructBytes size, size_t count = 1) const {
    return size.On(target_) * static_cast<int64_t>(count);
  }
  int64_t pointer() const { return Bytes(kPointerBytes); }

  // The tail grows down from an aligned end.
  void Take(ArenaPart part, int64_t bytes, int64_t alignment) {
    const int64_t grown = RoundUp(tail_bytes_ + bytes, alignment);
    parts_[part] += grown - tail_bytes_;
    tail_bytes_ = grown;
  }

  void TakeForKernel(ArenaPart part, int64_t bytes) {
    if (bytes > 0) Take(part, bytes, kHostAlignment);
  }

  // The host does not check that the tail spares what is temporary, so it may
  // seem to load in less than this and then compute with damaged data.
  void Borrow(int64_t temporary_bytes) {
    peak_bytes_ = std::max(
        peak_bytes_,
        Bytes(kScratchRequestBytes, requests_ + kSpareScratchRequests) +
            temporary_bytes + tail_bytes_);
  }

  template <typename Visit>
  void ForEachOperator(Visit visit) const {
    for (const SubgraphInfo& subgraph : model_.subgraphs) {
      for (const OperatorInfo& op : subgraph.operators) visit(op);
    }
  }

  // The caller makes this list, from the same allocator.
  void ListResources() {
    std::set<ResourceName> names;
    ForEachOperator([&](const OperatorInfo& op) {
      if (op.Is("VAR_HANDLE")) names.insert(NameOfResource(op));
    });
    if (names.empty()) return;
    TakeForKernel(kStatePart, Bytes(kResourceListBytes));
    TakeForKernel(kStatePart, Bytes(kResourceBytes, names.size()));
  }

  void ListGraph() {
    Take(kAllocatorPart, Bytes(kOptionsAllocatorBytes), pointer());
    Take(kAllocatorPart, Bytes(kSubgraphBytes, model_.subgraphs.size()),
         pointer());
    Take(kTensorsPart, Bytes(kEvalTensorBytes, model_.tensors.size()),
         pointer());
    for (const SubgraphInfo& subgraph : model_.subgraphs) {
      Take(kOperatorsPart, Bytes(kNodeBytes, subgraph.operators.size()),
           pointer());
    }
    ForEachOperator([&](const OperatorInfo& op) {
      const StructBytes options = OptionBytes(op);
      // They hold pointers if their size varies, and only bools if it is small.
      const int64_t alignment = options.wide != options.narrow ? pointer()
                                : options.wide < 4             ? 1
                                                               : 4;
      Take(kOperatorsPart, Bytes(options), alignment);
    });
  }

  void RunKernels() {
    ForEachOperator([&](const OperatorInfo& op) {
      TakeForKernel(kKernelsPart, MemoryOf(model_, op, target_).init_bytes);
    });
    ForEachOperator([&](const OperatorInfo& op) { Prepare(op); });
  }

  void Prepare(const OperatorInfo& op) {
    const KernelMemory memory = MemoryOf(model_, op, target_);
    TakeForKernel(kChannelsPart, memory.channel_bytes);
    TakeForKernel(kKernelsPart, memory.prepare_bytes);
    AllocateResource(op);
    int64_t temporary_bytes = 0;
    for (const TensorIndex index : memory.opened) {
      temporary_bytes =
          RoundUp(temporary_bytes, pointer()) + Bytes(kFullTensorBytes);
      const TensorInfo& tensor = model_.tensors[index];
      if (IsQuantised(tensor)) {
        temporary_bytes += Bytes(kQuantisationBytes) + ZeroPointBytes(tensor);
      }
    }
    Borrow(temporary_bytes);
    requests_ += memory.scratch.size();
  }

  // The first assignment through a handle gives a resource its bytes.
  void AllocateResource(const OperatorInfo& op) {
    if (op.Is("VAR_HANDLE") && !op.outputs.empty()) {
      handles_[op.outputs[0]] = NameOfResource(op);
    }
    if (!op.Is("ASSIGN_VARIABLE") || model_.Input(op, 0) == nullptr) return;
    const TensorInfo* value = model_.Input(op, 1);
    const auto handle = handles_.find(*op.inputs[0]);
    if (value != nullptr && handle != handles_.end() &&
        assigned_.insert(handle->second).second) {
      TakeForKernel(kStatePart,
                    ElementCount(value->shape) * ElementBytes(value->dtype));
    }
  }

  static int64_t ZeroPointBytes(const TensorInfo& tensor) {
    return 4 + 4 * std::ssize(tensor.Scales());
  }

  void Plan(std::span<const Request> tensors) {
    if (requests_ > 0) {
      Take(kOperatorsPart, Bytes(kPointerBytes, requests_), pointer());
    }
    int64_t buffers = static_cast<int64_t>(requests_);
    for (const SubgraphInfo& subgraph : model_.subgraphs) {
      for (TensorIndex i = subgraph.begin; i < subgraph.end; ++i) {
        if (tensors[i].bytes > 0) ++buffers;
        // The host looks a variable up by its number within its subgraph.
        if (model_.tensors[i].home == Home::kVariable &&
            tensors[i - subgraph.begin].offset == kOnline) {
          Take(kStatePart, model_.tensors[i].bytes, kHostAlignment);
        }
      }
    }
    // The planner's buffer is aligned at both ends.
    const int64_t lists =
        Bytes(kScratchRequestBytes, requests_ + kSpareScratchRequests) +
        Bytes(kPointerBytes, model_.subgraphs.size()) +
        Bytes(kAllocationInfoBytes, tensors.size() + requests_);
    peak_bytes_ =
        std::max(peak_bytes_, RoundUp(lists, kHostAlignment) +
                                  kPlannerBytesPerBuffer * buffers +
                                  RoundUp(tail_bytes_, kHostAlignment));
  }

  void AddPorts(std::span<const TensorIndex> ports) {
    Take(kPortsPart, Bytes(kPointerBytes, ports.size()), kHostAlignment);
    for (const TensorIndex index : ports) {
      Take(kPortsPart, Bytes(kFullTensorBytes), pointer());
      const TensorInfo& tensor = model_.tensors[index];
      if (!IsQuantised(tensor)) continue;
      Take(kPortsPart, Bytes(kQuantisationBytes), pointer());
      Take(kPortsPart, ZeroPointBytes(tensor), 4);
    }
  }

  const Model& model_;
  fb::Target target_;
  int64_t tail_bytes_;
  int64_t peak_bytes_ = 0;
  // For scratch, so far.
  size_t requests_ = 0;
  PartBytes parts_{};
  std::map<TensorIndex, ResourceName> handles_;
  std::set<ResourceName> assigned_;
};

std::string_view AsText(const flatbuffers::Vector<uint8_t>* bytes) {
  if (bytes == nullptr) return {};
  return {reinterpret_cast<const char*>(bytes->data()), bytes->size()};
}

void AddShape(const TensorInfo& tensor, Digest& digest) {
  digest.AddText(DTypeName(tensor.dtype));
  for (const int64_t extent : tensor.shape) digest.AddNumber(extent);
}

// Firmware may register any custom operator, and be built with compression.
void AddUnknowns(const Model& model, std::map<std::string, Digest>& unknowns) {
  // Many operators may share one list of options.
  std::map<const void*, uint64_t> hashes;
  const auto add = [&](const std::string& what,
                       const flatbuffers::Vector<uint8_t>* bytes) {
    const auto [hash, is_new] = hashes.try_emplace(bytes);
    if (is_new)
      hash->second = XXH3_64bits(AsText(bytes).data(), AsText(bytes).size());
    unknowns[what].AddText(what);
    unknowns[what].AddNumber(static_cast<int64_t>(hash->second));
  };
  for (const SubgraphInfo& subgraph : model.subgraphs) {
    for (const OperatorInfo& op : subgraph.operators) {
      if (KnowsScratch(op)) continue;
      const std::string what =
          Format("the data and scratch of the custom operator '{0}'", op.name);
      add(what, op.table->custom_options());
      Digest& digest = unknowns[what];
      for (const std::optional<TensorIndex> input : op.inputs) {
        if (input) AddShape(model.tensors[*input], digest);
      }
      for (const TensorIndex output : op.outputs) {
        AddShape(model.tensors[output], digest);
      }
    }
  }
  for (const wire::Metadata* entry : model.metadata) {
    if (flatbuffers::GetStringView(entry->name()) == "COMPRESSION_METADATA") {
      add("the tables and scratch for decompressing weights",
          DataOf(model, *entry));
    }
  }
}

}  // namespace

int64_t TailBytesOf(const Model& model, const OperatorInfo& op,
                    fb::Target target) {
  const KernelMemory memory = MemoryOf(model, op, target);
  return kNodeBytes.On(target) + RoundUp(OptionBytes(op).On(target), 4) +
         memory.init_bytes + memory.channel_bytes + memory.prepare_bytes +
         kPointerBytes.On(target) * std::ssize(memory.scratch);
}

int64_t TailBytesOfTensor(fb::Target target) {
  return kEvalTensorBytes.On(target);
}

llvm::Expected<fb::HostNeedT> TensorArenaOf(
    std::span<const std::span<const std::byte>> files, fb::Target target) {
  fb::HostNeedT need;
  need.target = target;
  // From an aligned start, a model's tail is no smaller than after any other.
  const int64_t start = RoundUp(kAllocatorBytes.On(target),
                                files.size() > 1 ? kHostAlignment : 1);
  PartBytes parts{};
  parts[kAllocatorPart] = start;
  int64_t head_bytes = 0;
  int64_t set_up_bytes = 0;
  std::map<std::string, Digest> unknowns;
  for (const std::span<const std::byte> file : files) {
    MEMPLAN_ASSIGN_OR_RETURN(const Model model, ParseModel(file));
    MEMPLAN_ASSIGN_OR_RETURN(const Timeline timeline, WalkModel(model));
    const OfflinePlan plan = ReadOfflinePlan(model);
    const auto tensors = TensorRequests(model, timeline, plan.offsets);
    const auto scratch = ScratchRequests(model, timeline, target);
    MEMPLAN_RETURN_IF_ERROR(CheckRequestCount(tensors, scratch));
    const int64_t whole = PlaceLikeHost(tensors, scratch).bytes;
    const int64_t alone =
        scratch.empty() ? whole : std::min(whole, PlaceLikeHost(tensors).bytes);
    head_bytes = std::max(head_bytes, RoundUp(whole, kHostAlignment));
    parts[kHeadPart] =
        std::max(parts[kHeadPart], RoundUp(alone, kHostAlignment));

    // Any of the models may be loaded last, on top of all the other tails.
    ArenaLoader loader(model, target, start);
    loader.Load(tensors);
    set_up_bytes = std::max(set_up_bytes, loader.set_up_bytes());
    for (size_t i = 0; i < parts.size(); ++i) {
      parts[i] += loader.parts()[i];
      if (parts[i] > kMaxBytes / std::ssize(parts)) {
        return BadInput("the size of the tensor arena overflows");
      }
    }
    for (std::string& refusal : Refusals(model, timeline, plan, target)) {
      if (std::ranges::count(need.refusals, refusal) == 0) {
        need.refusals.push_back(std::move(refusal));
      }
    }
    AddUnknowns(model, unknowns);
  }
  parts[kScratchPart] = head_bytes - parts[kHeadPart];
  parts[kSetUpPart] = std::max<int64_t>(set_up_bytes - head_bytes, 0);
  for (size_t i = 0; i < parts.size(); ++i) {
    if (parts[i] == 0 && i != kHeadPart) continue;
    fb::HostPartT& part =
        *need.parts.emplace_back(std::make_unique<fb::HostPartT>());
    part.name = kArenaParts[i].first;
    part.about = kArenaParts[i].second;
    part.bytes = parts[i];
    need.bytes += part.bytes;
  }
  if (need.bytes > std::numeric_limits<int32_t>::max()) {
    need.refusals.emplace_back(
        "TFLite Micro cannot address a tensor arena of 2 GiB or more");
  }
  for (const auto& [what, digest] : unknowns) {
    fb::HostUnknownT& unknown =
        *need.unknowns.emplace_back(std::make_unique<fb::HostUnknownT>());
    unknown.what = what;
    unknown.digest = digest.value();
  }
  return need;
}

}  // namespace memplan::tflite
