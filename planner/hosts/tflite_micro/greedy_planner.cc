#include "planner/hosts/tflite_micro/greedy_planner.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "planner/hosts/tflite_micro/kernels.h"
#include "schema/limits.h"

namespace memplan::tflite {
namespace {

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
                                     const Timeline& timeline) {
  std::vector<Request> requests;
  for (size_t s = 0; s < model.subgraphs.size(); ++s) {
    for (size_t i = 0; i < timeline.operators[s].size(); ++i) {
      for (const int64_t bytes :
           ScratchBytes(model, model.subgraphs[s].operators[i])) {
        requests.push_back(
            {RoundUp(bytes, kHostAlignment), timeline.operators[s][i]});
      }
    }
  }
  return requests;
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
