#include "planner/hosts/tflite_micro/greedy_planner.h"

#include <algorithm>
#include <functional>
#include <utility>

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

int64_t LowestGap(const std::vector<Request>& by_offset,
                  const Request& wanted) {
  int64_t offset = 0;
  for (const Request& other : by_offset) {
    if (!other.life.Overlaps(wanted.life)) continue;
    if (other.offset - offset >= wanted.bytes) break;
    offset = std::max(offset, other.offset + other.bytes);
  }
  return offset;
}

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
  std::vector<Request> by_offset;
  std::vector<std::pair<int64_t, size_t>> online;
  for (size_t i = 0; i < head.placed.size(); ++i) {
    const Request& request = head.placed[i];
    if (request.bytes == 0) continue;
    if (request.offset == kOnline) {
      online.emplace_back(request.bytes, i);
    } else {
      by_offset.push_back(request);
    }
  }
  std::ranges::sort(by_offset, {}, &Request::offset);
  std::ranges::sort(online, std::greater());
  for (const auto& [bytes, i] : online) {
    Request& request = head.placed[i];
    request.offset = LowestGap(by_offset, request);
    by_offset.insert(std::ranges::upper_bound(by_offset, request.offset, {},
                                              &Request::offset),
                     request);
  }
  for (const Request& request : by_offset) {
    head.bytes = std::max(head.bytes, request.offset + request.bytes);
  }
  return head;
}

}  // namespace memplan::tflite
