// The feed-forward block down(activation(gate(x)) * up(x)), or without a gate
// down(activation(up(x))).
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "planner/build/pointwise.h"
#include "planner/models/linear.h"

namespace memplan::models {

struct Activation {
  Function function = Function::kSilu;
  bool squared = false;
  // Of kSilu: x * sigmoid(sharpness * x).
  double sharpness = 1;
  // With a gate: the most that the gate, and the size of up, may be. 0 is none.
  double limit = 0;
  // Added to up after that.
  double up_offset = 0;

  Pointwise Of(const Pointwise& x) const;
  Pointwise Gated(const Pointwise& gate, const Pointwise& up) const;
  // Of all but the function; empty if that says all.
  std::string OptionFacts() const;
};

struct Mlp {
  int64_t intermediate = 0;
  Activation activation;
  bool biased = false;
  bool gated = true;

  // The gate if it has one, up and down.
  std::vector<Linear> Projections(const std::string& module,
                                  int64_t hidden) const;
  // This rank's part of the input of down.
  Tensor Inner(DecoderBuilder& build, const std::string& module,
               const Tensor& x) const;

  std::vector<Parameter> Parameters(int64_t layer, int64_t hidden) const;
  Tensor Build(DecoderBuilder& build, int64_t layer, const Tensor& x,
               const std::optional<Tensor>& residual) const;
  int64_t Width() const { return intermediate; }
  std::string Facts() const;
  std::string OptionFacts() const;
};

}  // namespace memplan::models
