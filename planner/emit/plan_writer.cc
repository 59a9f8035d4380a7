#include "planner/emit/plan_writer.h"

#include <algorithm>
#include <map>
#include <memory>
#include <utility>

#include "planner/emit/rounds.h"
#include "planner/ops/ops.h"
#include "schema/limits.h"
#include "schema/rewrites.h"
#include "schema/targets.h"

namespace memplan {
namespace {

template <typename T>
uint32_t Count(const std::vector<T>& items) {
  return static_cast<uint32_t>(items.size());
}

// Writes a program's views and steps, and shares what repeats.
class StepWriter {
 public:
  StepWriter(fb::ProgramT& program, fb::Features& features)
      : program_(program), features_(features) {}

  fb::Operand AddOperand(const Operand& operand) {
    if (!operand.present()) return {};
    return {AddView(operand.tensor), operand.version, operand.access,
            operand.may_alias};
  }

  void AddNodes(const std::vector<Node>& nodes) {
    const uint32_t first = Count(program_.steps);
    const std::vector<uint32_t> partners = Partners(nodes, first);
    for (size_t i = 0; i < nodes.size(); ++i) {
      const Node& node = nodes[i];
      const fb::Range operands(Count(program_.operands), Count(node.operands));
      for (const Operand& operand : node.operands) {
        program_.operands.push_back(AddOperand(operand));
      }
      program_.steps.emplace_back(operands, AddAttributes(node.attributes),
                                  Index(node.origin), partners[i], node.stream,
                                  node.op);
      NoteNeeds(node);
    }
  }

 private:
  // See Step.partner.
  static std::vector<uint32_t> Partners(const std::vector<Node>& nodes,
                                        uint32_t first) {
    std::vector<uint32_t> partners(nodes.size());
    // Each open region's opener, and its latest marker.
    std::vector<std::pair<uint32_t, uint32_t>> open;
    for (uint32_t i = 0; i < nodes.size(); ++i) {
      const Op op = nodes[i].op;
      if (OpensRegion(op)) open.emplace_back(i, i);
      if (op == Op::kElse || op == Op::kEnd) {
        partners[std::exchange(open.back().second, i)] = first + i;
      }
      if (op == Op::kEnd) {
        partners[i] = first + open.back().first;
        open.pop_back();
      }
    }
    return partners;
  }

  void NoteNeeds(const Node& node) {
    program_.streams = std::max(program_.streams, node.stream + 1U);
    if (IsEvent(node.op)) {
      program_.events = std::max(program_.events, node.attributes.event + 1);
    }
    if (node.stream != 0) features_ |= Features::kStreams;
    features_ |= FeaturesOf(node);
  }

  uint32_t AddView(const Tensor& tensor) {
    std::vector<int64_t> geometry(tensor.shape.begin(), tensor.shape.end());
    geometry.insert(geometry.end(), tensor.strides.begin(),
                    tensor.strides.end());
    const auto [dims, is_new] =
        dims_.try_emplace(geometry, Count(program_.dims));
    if (is_new) {
      program_.dims.insert(program_.dims.end(), geometry.begin(),
                           geometry.end());
    }
    Dims key = {tensor.offset, Index(tensor.storage), dims->second,
                std::ssize(tensor.shape), static_cast<int64_t>(tensor.dtype)};
    for (const Term& term : tensor.terms) {
      key.append({term.stride, Index(term.variable)});
    }
    const auto [view, is_new_view] = views_.try_emplace(
        {reinterpret_cast<const char*>(key.data()), key.size_in_bytes()},
        Count(program_.views));
    if (!is_new_view) return view->second;
    const fb::Range terms(Count(program_.terms), tensor.terms.size());
    for (const Term& term : tensor.terms) {
      program_.terms.emplace_back(term.stride, Index(term.variable));
      features_ |= fb::Features::kAffineViews;
    }
    program_.views.emplace_back(tensor.offset, Index(tensor.storage),
                                dims->second, terms, tensor.rank(),
                                tensor.dtype);
    return view->second;
  }

  uint32_t AddAttributes(const Attributes& attributes) {
    scratch_.Clear();
    scratch_.Finish(fb::Attributes::Pack(scratch_, &attributes));
    const auto [found, is_new] = attributes_.try_emplace(
        {reinterpret_cast<const char*>(scratch_.GetBufferPointer()),
         scratch_.GetSize()},
        Count(program_.attributes));
    if (is_new) {
      program_.attributes.push_back(std::make_unique<Attributes>(attributes));
    }
    return found->second;
  }

  fb::ProgramT& program_;
  fb::Features& features_;
  std::map<std::vector<int64_t>, uint32_t> dims_;
  llvm::StringMap<uint32_t> views_;
  llvm::StringMap<uint32_t> attributes_;
  flatbuffers::FlatBufferBuilder scratch_;
};

std::vector<std::unique_ptr<fb::ShardingT>> ShardingsOf(
    const std::vector<Port>& ports) {
  std::vector<std::unique_ptr<fb::ShardingT>> shardings;
  const auto is_whole = [](const Port& port) {
    return port.sharding.splits.empty() && port.sharding.saved_name.empty();
  };
  if (std::ranges::all_of(ports, is_whole)) return shardings;
  for (const Port& port : ports) {
    shardings.push_back(std::make_unique<fb::ShardingT>(port.sharding));
  }
  return shardings;
}

// About the size of a buffer list's plan, and less than that of a model's.
size_t BulkBytes(const fb::PlanT& plan) {
  size_t bytes = 4096;
  // Its reference, length, terminator and padding.
  for (const std::string& text : plan.strings) bytes += text.size() + 12;
  for (const auto& program : plan.programs) {
    bytes += std::span(program->buffers).size_bytes() +
             std::span(program->spans).size_bytes() +
             std::span(program->constraints).size_bytes();
  }
  return bytes;
}

}  // namespace

StoredLayout LayOutStored(const Graph& graph, int64_t alignment) {
  StoredLayout stored;
  for (const Storage& storage : graph.storages) {
    const int64_t rounded = RoundUp(storage.size_bytes(), alignment);
    int64_t& offset = stored.state_offsets.emplace_back();
    if (storage.space == Space::kWeight) {
      stored.weight_bytes += rounded;
    } else if (storage.space == Space::kState) {
      offset = RoundUp(stored.state_bytes, ElementBytes(storage.dtype));
      stored.state_bytes = offset + rounded;
    }
  }
  for (const SavedWeight& weight : graph.idle_weights)
    stored.weight_bytes += weight.size_bytes;
  return stored;
}

PlanWriter::PlanWriter(int64_t alignment, fb::OptionsT options,
                       const WeightsFile& weights)
    : weights_(&weights) {
  plan_.format_version = kFormatVersion;
  plan_.producer = "memplan " MEMPLAN_VERSION;
  plan_.alignment = alignment;
  plan_.options = std::make_unique<fb::OptionsT>(std::move(options));
  plan_.weights = std::make_unique<fb::WeightsT>(weights.Describe());
  Intern("");
}

uint32_t PlanWriter::Intern(const std::string& text) {
  const auto [found, is_new] = strings_.try_emplace(text, Count(plan_.strings));
  if (is_new) plan_.strings.push_back(text);
  return found->second;
}

fb::ProgramT& PlanWriter::AddProgram(const ArenaLayout& layout,
                                     uint64_t fingerprint) {
  auto& program =
      *plan_.programs.emplace_back(std::make_unique<fb::ProgramT>());
  const PoolPlacement& placement = layout.placement;
  for (size_t i = 0; i < placement.arenas.size(); ++i) {
    program.pools.push_back(std::make_unique<fb::PoolT>(
        fb::PoolT{.name = layout.arena_names[i],
                  .size = placement.arenas[i].size_bytes,
                  .tier = placement.arenas[i].pool}));
  }
  program.weight_bytes = layout.stored.weight_bytes;
  program.state_bytes = layout.stored.state_bytes;
  program.as_given_bytes = layout.as_given_bytes;
  program.lower_bound_bytes = placement.live_peak_bytes;
  program.floor_bytes = placement.floor_bytes;
  program.optimal = placement.total_bytes == placement.floor_bytes;
  program.ending = layout.ending;
  program.work_limit = layout.work_limit;
  program.tiers_too_small = placement.must_overflow;
  program.fingerprint = fingerprint;
  if (layout.host_bytes) program.host_bytes = *layout.host_bytes;
  if (layout.applied_bytes) program.applied_bytes = *layout.applied_bytes;
  for (const fb::RewriteT& rewrite : layout.rewrites) {
    program.rewrites.push_back(std::make_unique<fb::RewriteT>(rewrite));
    plan_.features |= TraitsOf(rewrite.kind).feature;
  }
  if (layout.held_input_bytes && !layout.rewrites.empty()) {
    program.held_input_bytes = *layout.held_input_bytes;
  }
  program.flops = layout.flops;
  if (layout.smallest_bytes) program.smallest_bytes = *layout.smallest_bytes;
  if (layout.balanced_arena_bytes)
    program.balanced_arena_bytes = *layout.balanced_arena_bytes;
  // Reports work out what firmware takes from the finished plan.
  if (!TraitsOf(plan_.options->target).is_firmware)
    program.workspace_bytes = layout.stored.workspace_bytes;
  if (layout.stored_weight_bytes) {
    program.stored_weight_bytes = *layout.stored_weight_bytes;
  }
  for (const SavedWeight& weight : layout.unread_weights) {
    program.unread_weights.emplace_back(weight.size_bytes, Intern(weight.name));
  }
  if (layout.gradient_bytes) program.gradient_bytes = *layout.gradient_bytes;
  return program;
}

void PlanWriter::AddBuffers(const Graph& graph, const ArenaLayout& layout,
                            fb::ProgramT& program) {
  std::vector<int64_t> offsets = layout.stored.state_offsets;
  std::vector<uint16_t> pools(graph.storages.size());
  for (size_t i = 0; i < layout.storages.size(); ++i) {
    offsets[Index(layout.storages[i])] = layout.placement.offsets[i];
    pools[Index(layout.storages[i])] = layout.placement.arena_of[i];
  }
  uint16_t external = 0;
  for (uint32_t i = 0; i < graph.storages.size(); ++i) {
    const Storage& storage = graph.storages[i];
    const int64_t stored_at = weights_->OffsetOf(plan_.programs.size() - 1,
                                                 static_cast<StorageId>(i));
    if (storage.space == Space::kWeight) {
      offsets[i] = stored_at;
    } else if (storage.space == Space::kState && storage.has_contents()) {
      program.initial_state.emplace_back(stored_at, i);
    } else if (storage.space == Space::kCaller) {
      pools[i] = external++;
      plan_.features |= fb::Features::kCallerMemory;
    }
    program.buffers.emplace_back(offsets[i], storage.size_bytes(),
                                 Intern(storage.name), pools[i], storage.space);
    if (storage.role != BufferRole::kUnknown) {
      program.roles.resize(graph.storages.size());
      program.roles[i] = storage.role;
    }
  }
  if (const auto bytes = weights_->PartBytes(plan_.programs.size() - 1)) {
    program.weights_part_bytes = *bytes;
    plan_.features |= fb::Features::kDistribution;
  }
}

void PlanWriter::AddGraph(const Graph& graph, const ArenaLayout& layout) {
  fb::ProgramT& program = AddProgram(layout, graph.fingerprint);
  AddBuffers(graph, layout, program);
  for (const SavedWeight& weight : graph.idle_weights)
    program.unread_weights.emplace_back(weight.size_bytes, Intern(weight.name));
  for (const Variable& variable : graph.variables) {
    program.variables.emplace_back(variable.count, Intern(variable.name),
                                   variable.kind);
  }
  std::optional<Rounds> rounds;
  if (const std::optional<Repeat> repeat = FindRepeat(graph)) {
    rounds.emplace(graph, *repeat);
    rounds->ForEachCopy([&](StorageId original, const std::string& name) {
      const fb::Buffer like = program.buffers[Index(original)];
      program.buffers.emplace_back(like.offset(), like.size(), Intern(name),
                                   like.pool(), like.space());
      if (!program.roles.empty()) {
        program.roles.push_back(graph.storage(original).role);
      }
    });
    // No view is left that moves with it, and no caller is to set it.
    fb::Variable& round = program.variables[Index(repeat->round)];
    round = {round.count(), round.name(), VariableKind::kLoopIndex};
  }
  for (const Communicator& communicator : graph.communicators) {
    program.communicators.emplace_back(communicator.size,
                                       Intern(communicator.name));
  }
  for (const Origin& origin : graph.origins) {
    // Braces, because they intern in the same order with every compiler.
    program.origins.push_back({Intern(origin.name), Intern(origin.op),
                               Intern(origin.module), Intern(origin.file),
                               origin.line, Intern(origin.code)});
  }
  StepWriter steps(program, plan_.features);
  const auto add_ports = [&](const std::vector<Port>& ports) {
    std::vector<fb::Port> added;
    added.reserve(ports.size());
    for (const Port& port : ports) {
      added.emplace_back(steps.AddOperand(port.operand), Intern(port.name));
    }
    return added;
  };
  for (const EntryPoint& entry : graph.entry_points) {
    auto& added =
        *program.entry_points.emplace_back(std::make_unique<fb::EntryPointT>());
    added.name = entry.name;
    added.inputs = add_ports(entry.inputs);
    for (size_t i = 0; i < entry.inputs.size(); ++i) {
      if (entry.inputs[i].policy == InputPolicy::kOverwrite) continue;
      added.input_policies.resize(entry.inputs.size());
      added.input_policies[i] = entry.inputs[i].policy;
    }
    const uint32_t first = Count(program.steps);
    std::vector<Port> outputs = entry.outputs;
    if (rounds && program.entry_points.size() == 1) {
      rounds->ForEachRun(
          [&](const std::vector<Node>& run) { steps.AddNodes(run); });
      for (Port& port : outputs) port.operand = rounds->AfterAll(port.operand);
    } else {
      steps.AddNodes(entry.nodes);
    }
    added.steps =
        std::make_unique<fb::Range>(first, Count(program.steps) - first);
    added.outputs = add_ports(outputs);
    added.input_shardings = ShardingsOf(entry.inputs);
    added.output_shardings = ShardingsOf(entry.outputs);
  }
}

void PlanWriter::AddBufferList(const ArenaLayout& layout,
                               uint64_t fingerprint) {
  fb::ProgramT& program = AddProgram(layout, fingerprint);
  const size_t count = layout.problem.buffers.size();
  program.buffers.reserve(count);
  program.spans.reserve(count);
  plan_.strings.reserve(plan_.strings.size() + count);
  for (uint32_t i = 0; i < count; ++i) {
    const Buffer& buffer = layout.problem.buffers[i];
    // Ids are unique, so looking for them among the strings gains nothing.
    program.buffers.emplace_back(layout.placement.offsets[i],
                                 NeededBytes(buffer), Count(plan_.strings),
                                 layout.placement.arena_of[i], Space::kArena);
    plan_.strings.push_back(buffer.name);
    ForEachPiece(buffer, [&](const Piece& piece) {
      program.spans.emplace_back(piece.live.begin, piece.live.end, piece.low,
                                 piece.high, i);
    });
    if (buffer.alignment != plan_.alignment || buffer.pinned_offset) {
      program.constraints.emplace_back(buffer.alignment,
                                       buffer.pinned_offset.value_or(0), i,
                                       buffer.pinned_offset.has_value());
    }
  }
}

std::vector<std::byte> PlanWriter::Finish(const Job& job) {
  for (const Rank& rank : job.ranks) {
    plan_.ranks.push_back(std::make_unique<fb::RankT>(
        fb::RankT{.program = rank.program,
                  .bindings = rank.bindings,
                  .groups = rank.groups,
                  .coordinates = rank.coordinates,
                  .weights_offset = weights_->PartOffset(rank)}));
  }
  for (const std::vector<uint32_t>& members : job.groups) {
    plan_.groups.push_back(
        std::make_unique<fb::GroupT>(fb::GroupT{.members = members}));
  }
  plan_.axes = job.axes;
  for (const fb::SettingT& setting : job.settings) {
    plan_.options->settings.push_back(std::make_unique<fb::SettingT>(setting));
  }
  return Serialize(plan_);
}

std::vector<std::byte> Serialize(const fb::PlanT& plan) {
  // A builder that grows copies everything, which a long list notices.
  flatbuffers::FlatBufferBuilder builder(BulkBytes(plan));
  fb::FinishPlanBuffer(builder, fb::Plan::Pack(builder, &plan));
  const auto* bytes =
      reinterpret_cast<const std::byte*>(builder.GetBufferPointer());
  return {bytes, bytes + builder.GetSize()};
}

}  // namespace memplan
