// An entry point as its caller sees it: whole tensors, whichever ranks hold
// their parts.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "llvm/Support/Error.h"
#include "runtime/core/plan.h"
#include "runtime/session/array.h"

namespace memplan {

// One of a rank's inputs or outputs.
struct RankPort {
  uint32_t rank = 0;
  uint32_t index = 0;
};

struct WholePort {
  // It has been through Printable.
  std::string name;
  // An output that is None.
  bool absent = false;
  DType dtype = DType::kF32;
  std::vector<int64_t> shape;
  // The ranks that hold its parts, in order. Where several hold the same part,
  // only the first is listed.
  std::vector<RankPort> holders;
};

struct Interface {
  std::string name;
  // The ranks were exported one by one, so nothing says how their ports make a
  // whole. Each is then listed by itself, with one holder.
  bool separate_ranks = false;
  // In the order of their first appearance over the ranks.
  std::vector<WholePort> inputs;
  std::vector<WholePort> outputs;
  // By rank: the entry point's index there, and for each of the rank's inputs,
  // an index of `inputs`.
  std::vector<uint32_t> entry_points;
  std::vector<std::vector<uint32_t>> inputs_of_rank;
};

std::vector<std::string> EntryPointNames(const Plan& plan, uint32_t rank = 0);

llvm::Expected<Interface> DescribeEntryPoint(const Plan& plan,
                                             const std::string& name);

std::optional<uint32_t> FindWholePort(std::span<const WholePort> ports,
                                      std::string_view name);

// 1 for a plan without the call scalar "lane".
int64_t CountLanes(const Plan& plan);

// The rank's parts of `inputs`, which has one array for each of the
// interface's. Those that the rank does not take may be empty.
llvm::Expected<std::vector<Array>> CutInputs(const Plan& plan,
                                             const Interface& interface,
                                             uint32_t rank,
                                             std::span<const Array> inputs);

// Saturates, since a view that repeats its elements can have any number.
uint64_t SizeBytes(const WholePort& port);

Array ZerosFor(const WholePort& port);

}  // namespace memplan
