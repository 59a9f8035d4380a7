#include "planner/hosts/tflite_micro/greedy_planner.h"

#include <algorithm>
#include <functional>
#include <tuple>
#include <utility>

#include "planner/placement/occupancy.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan::tflite {
namespace {

constexpr size_t kMaxDepth = 200;
// Ticks and operands together. Nested calls multiply them.
constexpr size_t kMaxWork = size_t{1} << 20;

class Walker {
 public:
  explicit Walker(const Model& model)
      : model_(model), first_reads_(model.tensors.size()) {
    timeline_.ticks.resize(1);
    timeline_.tensors.resize(model.tensors.size(), kBeforeStart);
    timeline_.operators.resize(model.subgraphs.size());
  }

  llvm::Expected<Timeline> Walk() {
    MEMPLAN_RETURN_IF_ERROR(Enter(0));
    for (size_t i = 0; i < model_.tensors.size(); ++i) {
      const TensorInfo& tensor = model_.tensors[i];
      // The host would hand its bytes to others until it is written.
      if (tensor.home == Home::kHead && tensor.bytes > 0 && first_reads_[i] &&
          *first_reads_[i] < timeline_.tensors[i].begin) {
        return BadInput("tensor '{0}' is read before it is written",
                        tensor.name);
      }
    }
    return std::move(timeline_);
  }

 private:
  int64_t now() const { return std::ssize(timeline_.ticks) - 1; }

  void Begin(Lifetime& life) const {
    if (life.begin == 0) life.begin = now();
  }
  void Extend(Lifetime& life) const { life.end = now() + 1; }

  void Hold(const std::vector<TensorIndex>& tensors) {
    for (const TensorIndex index : tensors) {
      Begin(timeline_.tensors[index]);
      Extend(timeline_.tensors[index]);
    }
  }

  void Read(const OperatorInfo& op) {
    for (const std::optional<TensorIndex>& index : op.inputs) {
      if (!index) continue;
      if (!first_reads_[*index]) first_reads_[*index] = now();
      Extend(timeline_.tensors[*index]);
    }
  }

  llvm::Error Advance(Tick tick, size_t operands) {
    timeline_.ticks.push_back(tick);
    work_ += 1 + operands;
    if (work_ <= kMaxWork) return llvm::Error::success();
    return BadInput(
        "the model has more than {0} operators and operands, counting a "
        "subgraph at each call",
        kMaxWork);
  }

  llvm::Error Enter(uint32_t number) {
    if (std::ranges::count(open_, number) > 0) {
      return BadInput("subgraph {0} enters itself; recursion cannot be planned",
                      number);
    }
    if (open_.size() == kMaxDepth) {
      return BadInput("subgraphs nest more than {0} deep", kMaxDepth);
    }
    open_.push_back(number);
    const SubgraphInfo& subgraph = model_.subgraphs[number];
    MEMPLAN_RETURN_IF_ERROR(
        Advance({number}, subgraph.inputs.size() + subgraph.outputs.size()));
    Hold(subgraph.inputs);
    std::vector<Lifetime>& visits = timeline_.operators[number];
    visits.resize(subgraph.operators.size(), kBeforeStart);
    for (uint32_t i = 0; i < visits.size(); ++i) {
      const OperatorInfo& op = subgraph.operators[i];
      MEMPLAN_RETURN_IF_ERROR(
          Advance({number, i}, op.inputs.size() + op.outputs.size()));
      Begin(visits[i]);
      Read(op);
      Hold(op.outputs);
      for (const uint32_t callee : op.callees) {
        MEMPLAN_RETURN_IF_ERROR(Enter(callee));
      }
      // The operands span the subgraphs.
      Extend(visits[i]);
      Read(op);
      Hold(op.outputs);
    }
    Hold(subgraph.outputs);
    open_.pop_back();
    return llvm::Error::success();
  }

  const Model& model_;
  Timeline timeline_;
  std::vector<std::optional<int64_t>> first_reads_;
  std::vector<uint32_t> open_;
  size_t work_ = 0;
};

}  // namespace

llvm::Expected<Timeline> WalkModel(const Model& model) {
  return Walker(model).Walk();
}

std::vector<Request> TensorRequests(const Model& model,
                                    const Timeline& timeline,
                                    std::span<const int32_t> offsets) {
  std::vector<Request> requests;
  for (size_t i = 0; i < model.tensors.size(); ++i) {
    const TensorInfo& tensor = model.tensors[i];
    const bool in_head =
        tensor.home == Home::kHead ||
        (tensor.home == Home::kVariable && offsets[i] != kOnline);
    requests.push_back({in_head ? RoundUp(tensor.bytes, kHostAlignment) : 0,
                        timeline.tensors[i], offsets[i]});
  }
  return requests;
}

std::vector<Request> ScratchRequests(const Model& model,
                                     const Timeline& timeline,
                                     fb::Target target) {
  std::vector<Request> requests;
  for (size_t s = 0; s < model.subgraphs.size(); ++s) {
    for (size_t i = 0; i < timeline.operators[s].size(); ++i) {
      for (const int64_t bytes :
           ScratchBytes(model, model.subgraphs[s].operators[i], target)) {
        requests.push_back(
            {RoundUp(bytes, kHostAlignment), timeline.operators[s][i]});
      }
    }
  }
  return requests;
}

llvm::Error CheckRequestCount(std::span<const Request> tensors,
                              std::span<const Request> scratch) {
  constexpr int64_t kMaxBuffers = int64_t{1} << 16;
  const int64_t count = std::ssize(scratch) +
                        std::ranges::count_if(tensors, [](const Request& r) {
                          return r.bytes > 0;
                        });
  if (count <= kMaxBuffers) return llvm::Error::success();
  return BadInput("the arena would hold {0} buffers; the limit is {1}", count,
                  kMaxBuffers);
}

Head PlaceLikeHost(std::vector<Request> tensors,
                   std::span<const Request> scratch) {
  Head head{std::move(tensors)};
  head.placed.insert(head.placed.end(), scratch.begin(), scratch.end());
  std::vector<Buffer> buffers;
  // The file's own come first. Then the largest, and of equals the last.
  std::vector<std::tuple<bool, int64_t, size_t>> order;
  for (const Request& request : head.placed) {
    if (request.bytes > 0) {
      order.emplace_back(request.offset != kOnline, request.bytes,
                         buffers.size());
    }
    buffers.push_back(
        {.live = request.life, .size_bytes = request.bytes, .alignment = 1});
  }
  std::ranges::sort(order, std::greater());
  Occupancy taken(buffers);
  for (const auto& [in_file, bytes, i] : order) {
    int64_t& offset = head.placed[i].offset;
    if (!in_file) offset = taken.LowestFit(buffers[i], 0, {});
    taken.Insert(buffers[i], offset);
    head.bytes = std::max(head.bytes, offset + bytes);
  }
  return head;
}

}  // namespace memplan::tflite
