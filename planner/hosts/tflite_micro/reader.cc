// Turns the blocks and the timeline into a graph of opaque steps.

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "planner/hosts/tflite_micro/blocks.h"
#include "planner/hosts/tflite_micro/cmsis_nn.h"
#include "planner/hosts/tflite_micro/tflite_micro.h"
#include "schema/limits.h"
#include "schema/support/digest.h"
#include "schema/support/error.h"

namespace memplan::tflite {
namespace {

// Leaves the plan out, so that a model keeps its fingerprint when it gets one.
uint64_t Fingerprint(const Model& model) {
  Digest digest;
  const auto add_all = [&](const auto& numbers) {
    digest.AddNumber(std::ssize(numbers));
    for (const auto number : numbers) digest.AddNumber(number);
  };
  for (const TensorInfo& tensor : model.tensors) {
    digest.AddText(DTypeName(tensor.dtype));
    digest.AddNumber(static_cast<int64_t>(tensor.home));
    add_all(tensor.shape);
  }
  for (const SubgraphInfo& subgraph : model.subgraphs) {
    add_all(subgraph.inputs);
    add_all(subgraph.outputs);
    for (const OperatorInfo& op : subgraph.operators) {
      digest.AddText(op.name);
      for (const auto& input : op.inputs)
        digest.AddNumber(input ? *input + 1 : 0);
      add_all(op.outputs);
      add_all(op.callees);
    }
  }
  return digest.value();
}

// As bytes where the shape does not describe them, as of packed weights.
Storage Describe(const TensorInfo& tensor, Space space) {
  if (tensor.shape.size() > kMaxRank || tensor.bytes == 0 ||
      ElementCount(tensor.shape) * ElementBytes(tensor.dtype) != tensor.bytes) {
    return {tensor.name, space, DType::kU8, {tensor.bytes}};
  }
  return {tensor.name, space, tensor.dtype, tensor.shape};
}

Storage DescribeConstant(const TensorInfo& tensor) {
  Storage storage = Describe(tensor, Space::kWeight);
  storage.contents = [data = tensor.data,
                      name = tensor.name](ByteSink sink) -> llvm::Error {
    if (data.empty()) {
      return BadInput("the data of '{0}' is in another file", name);
    }
    sink(data);
    return llvm::Error::success();
  };
  return storage;
}

// Makes a node of each tick, so that the graph's lifetimes are the host's.
class Builder {
 public:
  Builder(const Analysis& analysis, const HeadLayout& layout, HostModel& host)
      : model_(analysis.model),
        requests_(analysis.tensors),
        ticks_(analysis.timeline.ticks),
        always_online_(EntriesOfVariables(model_)),
        layout_(layout),
        host_(host),
        storages_(model_.tensors.size()),
        births_(ticks_.size()),
        deaths_(ticks_.size()) {}

  void Build() {
    for (const Block& block : layout_.blocks) AddBlock(block);
    for (const Handover& overlap : layout_.overlaps) {
      overlapped_[requests_[overlap.result].life.begin] = overlap.input;
    }
    FindResources();
    const SubgraphInfo& main = model_.subgraphs[0];
    entry_.name = main.name;
    // Ports live from the first step, so inputs are ports only if that step is
    // the one that enters the model.
    const bool has_ports = births_[0].empty() && !layout_.vela;
    if (has_ports) AddInputPorts(main);
    for (size_t tick = has_ports ? 1 : 0; tick < ticks_.size(); ++tick) {
      AddNode(tick);
    }
    for (const TensorIndex output : main.outputs) {
      entry_.outputs.push_back({model_.tensors[output].name, Result(output)});
    }
    host_.graph.entry_points.push_back(std::move(entry_));
  }

 private:
  // In its own type and shape, though its block is described by another tensor.
  Operand Result(TensorIndex index) {
    const std::optional<StorageId> id = StorageOf(index);
    if (!id) return {};
    const TensorInfo& tensor = model_.tensors[index];
    if (tensor.home != Home::kHead) return Read(host_.Whole(*id));
    const Storage own = Describe(tensor, Space::kArena);
    Tensor view{*id, own.dtype, own.shape, ContiguousStrides(own.shape)};
    if (layout_.vela) {
      const int64_t offset = requests_[index].offset;
      const int64_t width = ElementBytes(own.dtype);
      if (offset < 0 || offset % width != 0) return Read(host_.Whole(*id));
      view.offset = offset / width;
    }
    return Read(std::move(view));
  }

  void AddBlock(const Block& block) {
    const Request& place = block.place;
    const TensorInfo& first = model_.tensors[block.tensors[0]];
    Storage storage =
        layout_.vela
            ? Storage{"Vela's arena", Space::kArena, DType::kU8, {place.bytes}}
            : Describe(first, first.home == Home::kVariable ? Space::kState
                                                            : Space::kArena);
    const bool state = storage.space == Space::kState;
    const bool fixed = always_online_[block.tensors[0]];
    const StorageId id =
        host_.AddStorage(std::move(storage), HostSlot{0, place.offset, fixed});
    for (const TensorIndex tensor : block.tensors) storages_[tensor] = id;
    if (!state) births_[place.life.begin].push_back(id);
    deaths_[std::max<int64_t>(place.life.end - 1, state ? 1 : 0)].push_back(id);
  }

  // A resource variable has the size of the values that pass through a handle.
  void FindResources() {
    for (const SubgraphInfo& subgraph : model_.subgraphs) {
      for (const OperatorInfo& op : subgraph.operators) {
        if (op.outputs.empty() && !op.Is("ASSIGN_VARIABLE")) continue;
        if (op.Is("VAR_HANDLE")) handles_[op.outputs[0]] = NameOfResource(op);
        const TensorInfo* value = nullptr;
        if (op.Is("ASSIGN_VARIABLE")) value = model_.Input(op, 1);
        if (op.Is("READ_VARIABLE")) value = &model_.tensors[op.outputs[0]];
        if (value == nullptr || model_.Input(op, 0) == nullptr) continue;
        const auto handle = handles_.find(*op.inputs[0]);
        if (handle != handles_.end()) {
          resources_.try_emplace(handle->second, Resource{value});
        }
      }
    }
  }

  std::optional<StorageId> ResourceOf(TensorIndex handle) {
    const auto found = resources_.find(handles_[handle]);
    if (found == resources_.end()) return std::nullopt;
    Resource& resource = found->second;
    if (!resource.storage) {
      Storage storage = Describe(*resource.value, Space::kState);
      storage.name = model_.tensors[handle].name;
      resource.storage = host_.AddStorage(std::move(storage));
    }
    return resource.storage;
  }

  // What lies outside the head gets its storage when it is first used.
  std::optional<StorageId> StorageOf(TensorIndex index) {
    const TensorInfo& tensor = model_.tensors[index];
    std::optional<StorageId>& id = storages_[index];
    if (id || tensor.bytes == 0) return id;
    if (tensor.home == Home::kHandle) {
      id = ResourceOf(index);
    } else if (tensor.home == Home::kVariable) {
      id = host_.AddStorage(Describe(tensor, Space::kState));
    } else {
      std::optional<StorageId>& shared = constants_[{
          tensor.data.data(), tensor.bytes, tensor.external_buffer}];
      if (!shared) shared = host_.AddStorage(DescribeConstant(tensor));
      id = shared;
    }
    return id;
  }

  void AddInputPorts(const SubgraphInfo& main) {
    for (const TensorIndex input : main.inputs) {
      const std::optional<StorageId> id = storages_[input];
      if (id && model_.tensors[input].home == Home::kHead &&
          ports_.insert(*id).second) {
        entry_.inputs.push_back(
            {model_.tensors[input].name, Write(host_.Whole(*id))});
      }
    }
  }

  // A node names each storage once, with all that it does to it.
  void Use(std::optional<StorageId> id, Access access) {
    if (!id) return;
    if (host_.graph.storage(*id).space == Space::kWeight) {
      access = Access::kRead;
    }
    const auto [position, added] =
        positions_.try_emplace(*id, operands().size());
    if (added) operands().push_back({host_.Whole(*id), access});
    Access& known = operands()[position->second].access;
    if (known != access) known = Access::kUpdate;
  }

  std::vector<Operand>& operands() { return entry_.nodes.back().operands; }

  void UseOperands(const OperatorInfo& op) {
    for (const std::optional<TensorIndex>& input : op.inputs) {
      if (!input) continue;
      const Home home = model_.tensors[*input].home;
      const bool changes = home == Home::kVariable ||
                           (home == Home::kHandle && op.Is("ASSIGN_VARIABLE"));
      Use(StorageOf(*input), changes ? Access::kUpdate : Access::kRead);
    }
    if (op.Is("VAR_HANDLE")) return;
    for (const TensorIndex output : op.outputs) {
      Use(StorageOf(output), Access::kWrite);
    }
  }

  // An input that a result overlaps is read in a step of its own, so each of
  // the two is checked against all else that is live, and not against the
  // other.
  void AddEarlyRead(const SubgraphInfo& subgraph, TensorIndex input) {
    Node& node = entry_.nodes.emplace_back();
    node.operands.push_back(Read(host_.Whole(storages_[input].value())));
    Origin origin{.name = model_.tensors[input].name, .module = subgraph.name};
    node.attributes.kernel = origin.op = "overlap";
    node.origin = host_.graph.AddOrigin(std::move(origin));
  }

  void AddNode(size_t tick) {
    const SubgraphInfo& subgraph = model_.subgraphs[ticks_[tick].subgraph];
    const auto overlapped = overlapped_.find(tick);
    if (overlapped != overlapped_.end()) {
      AddEarlyRead(subgraph, overlapped->second);
    }
    Node& node = entry_.nodes.emplace_back();
    positions_.clear();
    Origin origin{.name = subgraph.name, .module = subgraph.name};
    if (const std::optional<uint32_t> number = ticks_[tick].op) {
      const OperatorInfo& op = subgraph.operators[*number];
      origin.op = op.name;
      origin.name = op.outputs.empty() ? Format("operator {0}", *number)
                                       : model_.tensors[op.outputs[0]].name;
      UseOperands(op);
    } else {
      origin.op = tick == 0 ? "load" : "enter";
    }
    // Subgraphs' inputs begin here, as does what no operator writes.
    for (const StorageId id : births_[tick]) {
      if (ports_.contains(id)) continue;
      Use(id, Access::kWrite);
      operands()[positions_[id]].access = Access::kWrite;
    }
    // Subgraphs' outputs and their callers' operands last until here.
    for (const StorageId id : deaths_[tick]) {
      if (!positions_.contains(id)) Use(id, Access::kRead);
    }
    // The input is the first operand.
    if (overlapped != overlapped_.end()) operands().erase(operands().begin());
    node.attributes.kernel = origin.op;
    node.origin = host_.graph.AddOrigin(std::move(origin));
  }

  struct Resource {
    const TensorInfo* value = nullptr;
    std::optional<StorageId> storage;
  };

  const Model& model_;
  const std::vector<Request>& requests_;
  const std::vector<Tick>& ticks_;
  // By tensor.
  std::vector<bool> always_online_;
  const HeadLayout& layout_;
  HostModel& host_;
  EntryPoint entry_;
  // By tensor.
  std::vector<std::optional<StorageId>> storages_;
  // By tick: the blocks whose first and last it is.
  std::vector<std::vector<StorageId>> births_;
  std::vector<std::vector<StorageId>> deaths_;
  // By tick: the input that its result overlaps.
  std::map<size_t, TensorIndex> overlapped_;
  std::set<StorageId> ports_;
  std::map<std::tuple<const void*, int64_t, uint32_t>, std::optional<StorageId>>
      constants_;
  std::map<TensorIndex, ResourceName> handles_;
  std::map<ResourceName, Resource> resources_;
  // Among the operands of the last node.
  std::map<StorageId, size_t> positions_;
};

std::vector<std::optional<PortScale>> ScalesOf(
    const Model& model, std::span<const TensorIndex> ports) {
  std::vector<std::optional<PortScale>> list(ports.size());
  for (size_t i = 0; i < ports.size(); ++i) {
    const TensorInfo& info = model.tensors[ports[i]];
    const std::span<const float> scales = info.Scales();
    if (!IsFloat(info.dtype) && scales.size() == 1 && scales[0] > 0 &&
        std::isfinite(scales[0])) {
      list[i] = PortScale{scales[0], info.ZeroPoint(0)};
    }
  }
  return list;
}

}  // namespace

llvm::Expected<HostModel> ReadHostModel(std::span<const std::byte> file,
                                        Sharing sharing) {
  MEMPLAN_ASSIGN_OR_RETURN(const Analysis analysis, Analyse(file));
  MEMPLAN_ASSIGN_OR_RETURN(const HeadLayout layout,
                           FormBlocks(analysis, sharing));
  HostModel host{.arenas = {{.name = "head", .host_bytes = layout.host_bytes}},
                 .least_alignment = kHostAlignment,
                 .has_plan = analysis.plan.stored != nullptr,
                 .untouchable = layout.untouchable,
                 .findings = analysis.plan.faults,
                 .notes = analysis.model.notes};
  llvm::append_range(host.findings, layout.findings);
  llvm::append_range(host.notes, layout.notes);
  for (auto& [fault, note] : FindCmsisNnFaults(analysis.model)) {
    host.notes.push_back(std::move(note));
  }
  Builder(analysis, layout, host).Build();
  const SubgraphInfo& main = analysis.model.subgraphs.front();
  host.port_scales = {ScalesOf(analysis.model, main.inputs),
                      ScalesOf(analysis.model, main.outputs)};
  host.graph.fingerprint = Fingerprint(analysis.model);
  return host;
}

}  // namespace memplan::tflite
