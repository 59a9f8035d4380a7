// A stretch of a graph's first entry point that stands for many in a row.
//
// It is rewritten and placed once, and only the plan has every round. Two
// kRecord nodes mark it, since no transform moves work past those:
//
//   before | mark  round 0 | mark  after
//
// Views within it move with the round by a term of the marks' variable. Each
// round has its own copy of the storages that only the stretch uses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "planner/ir/graph.h"

namespace memplan {

struct Repeat {
  // The positions of the marks. The first is part of the stretch.
  size_t begin = 0;
  size_t end = 0;
  VariableId round{};
  int64_t rounds = 1;
  // By how much the number after the '@' in a storage's name grows in a round.
  int64_t name_step = 0;
};

// Of each mark. `round` is a call scalar that counts the rounds.
Attributes RepeatMark(VariableId round, int64_t name_step);

std::optional<Repeat> FindRepeat(const Graph& graph);

}  // namespace memplan
