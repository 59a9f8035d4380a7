// The head is the part of the tensor arena that a plan lays out. This divides
// it into blocks: runs of bytes that a new plan moves as wholes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "planner/hosts/host.h"
#include "planner/hosts/tflite_micro/greedy_planner.h"
#include "planner/hosts/tflite_micro/in_place.h"

namespace memplan::tflite {

struct Block {
  // The tensors that it holds one after another, each computed in place over
  // the last.
  std::vector<TensorIndex> tensors;
  // The offset is that of the first.
  Request place;
};

// As the host lays it out with its reference kernels.
struct HeadLayout {
  std::vector<Block> blocks;
  // Between blocks, each at one tick.
  std::vector<Handover> overlaps;
  // With scratch.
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
  std::vector<Handover> handovers;
};

llvm::Expected<Analysis> Analyse(std::span<const std::byte> file);

// `places` begins with one for each tensor. Tensors that the file's plan runs
// in place share a block with any sharing.
std::vector<Block> ChainBlocks(const Analysis& analysis, Sharing sharing,
                               std::span<const Request> places);

// The host lends the bytes of a variable in the head to scratch, outside the
// variable's uses. Null if that harms none.
const TensorInfo* VariableUnderScratch(const Model& model, const Head& head);

// Block i becomes storage i of the graph.
llvm::Expected<HeadLayout> FormBlocks(const Analysis& analysis,
                                      Sharing sharing);

}  // namespace memplan::tflite
