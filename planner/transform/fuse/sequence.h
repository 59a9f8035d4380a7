// Views compared and composed by the elements that they address.
//
// A sequence is a tensor of which only the elements and their C order matter.
// It has as few axes as those allow, so equal sequences compare equal, and
// Reshape gives it a shape again. None may be empty.
#pragma once

#include <cstdint>
#include <optional>

#include "planner/ir/tensor.h"

namespace memplan::fuse {

Tensor Sequence(const Tensor& x);

// The elements of `to` at the indices where `from` has those of `view`. `from`
// has the shape of `to` and covers the storage of `view`. Nothing if no strides
// give them.
std::optional<Tensor> Corresponding(const Tensor& view, const Tensor& from,
                                    const Tensor& to);

// A sequence cut into runs of evenly spaced elements.
struct Runs {
  Tensor starts;
  // 0 for runs of one.
  int64_t stride = 0;
};

std::optional<Runs> CutIntoRuns(const Tensor& sequence, int64_t length);

// One element for each run, if each run repeats a single one.
std::optional<Tensor> OnePerRun(const Tensor& sequence, int64_t length);

// With a new innermost axis.
Tensor Extended(Tensor x, int64_t extent, int64_t stride);

// Whether it repeats a single element.
bool IsUniform(const Tensor& sequence);

}  // namespace memplan::fuse
