// The head is the part of the tensor arena that a plan lays out. This divides
// it into blocks: runs of bytes that a new plan moves as wholes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "planner/hosts/host.h"
#include "planner/hosts/tflite_micro/greedy_planner.h"

namespace memplan::tflite {

struct Block {
  // The tensors that it holds one after another, each computed in place over
  // the last. Empty if the block is room for an operator's scratch.
  std::vector<TensorIndex> tensors;
  // The offset is that of the first.
  Request place;
};

struct HeadLayout {
  std::vector<Block> blocks;
  int64_t host_bytes = 0;
  // The blocks are one, which holds Vela's whole plan.
  bool vela = false;
  std::optional<std::string> untouchable;
  std::vector<std::string> findings;
  std::vector<std::string> notes;
};

// What the file says, and what follows from it by the host's rules.
struct Analysis {
  Model model;
  Timeline timeline;
  OfflinePlan plan;
  std::vector<Request> tensors;
  std::vector<Request> scratch;
  // An operator whose scratch is not in that list.
  std::optional<std::string> unknown_scratch;
};

llvm::Expected<Analysis> Analyse(std::span<const std::byte> file);

// Block i becomes storage i of the graph.
HeadLayout FormBlocks(const Analysis& analysis, Sharing sharing);

}  // namespace memplan::tflite
