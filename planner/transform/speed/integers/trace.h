// Follows values back to the integers and constants that they come from.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "planner/analysis/use_lists.h"
#include "planner/build/affine.h"
#include "planner/transform/speed/derived_weights.h"

namespace memplan::speed {

// What kDequantize made a view from. Its tensors have that view's shape.
struct Dequantized {
  Tensor values;
  QParams qparams;
};

// What a float is about to be quantised to.
struct Scheme {
  DType dtype = DType::kI8;
  float scale = 1;
  int32_t zero_point = 0;
  Bounds bounds;

  Quantized Of(Tensor values) const {
    return {std::move(values), {scale}, {zero_point}};
  }
  int32_t Quantize(double real) const;
  bool operator==(const Scheme&) const = default;
};

// Whether DequantizeAffine made it, from 8 or 16 bits.
bool IsAffineDequantize(const Node& node);

// Of a kElementwise, with its literals in their places.
std::vector<Input> InputsInOrder(const Node& node);

// The elements of `operand` at the indices where `result`, which covers its
// storage, has those of `view`. Nothing if no strides give them.
std::optional<Tensor> Behind(const Tensor& view, const Tensor& result,
                             const Tensor& operand);

// Reads the numbers that a plan will rely on. For a model that was saved
// without them it makes some up, which give a plan of the same size.
class NumberReader {
 public:
  explicit NumberReader(Graph& graph) : graph_(graph), deriver_(graph) {}

  WeightDeriver& deriver() { return deriver_; }
  // Without a `stand_in`, the made-up numbers are positive and all differ.
  std::vector<double> Read(const Tensor& x, std::optional<double> stand_in);
  bool guessed() const { return !missing_.empty(); }
  // After a guess, no weights can be written.
  void Finish();

 private:
  Graph& graph_;
  WeightDeriver deriver_;
  // Why the first number could not be read.
  std::string missing_;
};

// Describes an entry point as it was, and borrows all of its arguments. `at` is
// always the node that would read what is found. Methods that must give a
// result throw Unsupported.
class Trace {
 public:
  Trace(Graph& graph, const EntryPoint& entry, NumberReader& numbers);

  Graph& graph() const { return graph_; }
  const UseLists& uses() const { return uses_; }
  const Node& node(uint32_t index) const { return nodes_[index]; }
  NumberReader& numbers() const { return numbers_; }

  // The one node that writes the storage of `x`, if its inputs are unchanged.
  std::optional<uint32_t> Producer(const Tensor& x, uint32_t at) const;
  // It looks through copies.
  std::optional<Dequantized> Source(const Tensor& x, uint32_t at) const;

  // Whether it is a number or a weight, or is computed from those alone.
  bool IsConstant(const Input& x) const;
  // Makes a weight of such a tensor.
  void Fold(const Tensor& x);
  bool IsFolded(uint32_t index) const { return folded_[index]; }

  // Of a constant that varies along at most one axis: its elements along that.
  std::vector<double> List(const Input& x, std::optional<double> stand_in = {});
  // Whether it is a constant whose elements are all one element.
  bool IsNumber(const Input& x) const;
  double Number(const Input& x, std::optional<double> stand_in = {});

  // With constant scales, of which there are several only if `per_axis`.
  Quantized Known(const Dequantized& x, bool per_axis = false);
  // If the node quantises its first operand, with one constant scale.
  std::optional<Scheme> SchemeOf(const Node& node);

 private:
  void FindConstants();

  Graph& graph_;
  const std::vector<Node>& nodes_;
  const UseLists uses_;
  NumberReader& numbers_;
  // By node: how many control nodes have come so far.
  std::vector<uint32_t> stretches_;
  std::vector<bool> folded_;
  // By storage: whether its writers read only constants.
  std::vector<bool> constant_;
};

// The axes along which it has different elements.
Dims VaryingAxes(const Input& x);

}  // namespace memplan::speed
