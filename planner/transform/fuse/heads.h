// Choosing what an attention reads as its queries, keys and values.
#pragma once

#include <optional>
#include <vector>

#include "planner/transform/fuse/scores.h"

namespace memplan::fuse {

// An operand, as `scale` times the factors times an earlier value.
struct Source {
  Value x;
  double scale = 1;
  // Each is a single number.
  std::vector<Factor> factors;
  // The steps from `x` to the operand, which nothing else reads.
  NodeList steps;
  NodeList bypassed;
};

// The operand itself first, and then the values further and further back.
using Sources = std::vector<Source>;

// Which steps to look through, besides copies.
struct Reach {
  bool scales = false;
  bool factors = false;
  // Casts from this type.
  std::optional<DType> narrow;
};

// For a step at node `last`. The operand has rows of `width` elements.
Sources TraceSources(const Flow& flow, const Value& operand, int64_t width,
                     const Reach& reach, uint32_t last);

// A source as the operand [batch, heads, rows, width].
struct Choice {
  const Source* source = nullptr;
  Tensor view;
};

// The earliest source of that type that can take the shape, and in which each
// head comes `repeats` times in a row. The view has each of them once.
std::optional<Choice> Choose(const Sources& sources, DType dtype,
                             const Dims& shape, int64_t repeats = 1);

struct KeysAndValues {
  Choice k;
  Choice v;
};

// With as few heads as their repeats allow.
std::optional<KeysAndValues> ChooseGrouped(const Sources& k,
                                           const Dims& k_shape,
                                           const Sources& v,
                                           const Dims& v_shape, DType dtype);

}  // namespace memplan::fuse
