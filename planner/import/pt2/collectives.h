// Turns the `_c10d_functional` operators, which ReadPt2 leaves opaque, into
// transfers, once the other ranks' files have settled who takes part.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>

#include "planner/ir/graph.h"

namespace memplan::pt2 {

inline constexpr const char* kWaitKernel =
    "_c10d_functional.wait_tensor.default";

// Among a collective's arguments, if its sizes are only bounds.
inline constexpr const char* kBoundedArgument = "bounded";

// Of an operator's name, the part before the first dot.
inline bool IsCollectiveSpace(llvm::StringRef space) {
  return space == "_c10d_functional" || space == "_c10d_functional_autograd";
}

bool IsWait(const Node& node);
bool IsFunctionalCollective(const Node& node);

// What a graph says of a process group's size.
struct GroupClues {
  // An all-reduce states none.
  std::set<int64_t> sizes;
  // From the sources of broadcasts.
  int64_t least_size = 1;
};

// By name.
std::map<std::string, GroupClues> FindProcessGroups(const Graph& graph);

// The graph must have a communicator for each group, of a size that agrees with
// the clues, and `members` this rank's number in each. A transfer that other
// steps overlap is put on stream 1, with its wait named as JoinStreams expects.
// What the primitives cannot express stays as it is. Versions are not kept.
Graph LowerCollectives(Graph graph, std::span<const uint32_t> members);

}  // namespace memplan::pt2
