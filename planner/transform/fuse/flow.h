// Which node made the value that an operand reads, and who else reads it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "planner/analysis/use_lists.h"
#include "planner/ir/graph.h"

namespace memplan::fuse {

using NodeList = llvm::SmallVector<uint32_t, 8>;

// What a node reads: a literal, or a sequence of elements.
struct Value {
  Tensor elements;
  uint32_t reader = 0;
  // The node that wrote all of the storage, if its work could move to the
  // reader: they share a stream, with no region or event between them.
  std::optional<uint32_t> producer;
  std::optional<double> literal;

  Value With(Tensor other) const {
    return {std::move(other), reader, producer};
  }
};

// A kElementwise or kCopy, with its arguments in the order of some view of its
// result.
struct Formula {
  uint32_t node = 0;
  // Nothing for a copy.
  std::optional<Function> function;
  llvm::SmallVector<Value, 3> arguments;
};

// The sole reader of a result, and what it writes, in the order of that result.
struct Successor {
  Formula formula;
  Tensor result;
};

// Whether a number may come from the data of a small weight. Such a number is
// fixed in the plan, so this is for those that a primitive needs as attributes.
enum class Weights : bool { kUnknown, kRead };

// Borrows the graph, which may gain storages but must not otherwise change.
class Flow {
 public:
  Flow(const Graph& graph, const EntryPoint& entry);

  const Graph& graph() const { return graph_; }
  const UseLists& uses() const { return uses_; }
  uint32_t size() const { return static_cast<uint32_t>(nodes_.size()); }
  const Node& node(uint32_t index) const { return nodes_[index]; }
  // Of a node with a single result, which is its last operand.
  const Tensor& result(uint32_t index) const {
    return nodes_[index].operands.back().tensor;
  }

  // The listed readers of what a node wrote, in order and with repeats.
  llvm::ArrayRef<uint32_t> readers(uint32_t index) const {
    return links_[index].readers;
  }
  // Whether anything but those may see it.
  bool IsExposed(uint32_t index) const { return links_[index].exposed; }

  // `view` is of the storage of that operand.
  Value ValueOf(uint32_t reader, size_t operand, const Tensor& view) const;
  // The node that made `x`, if it has that primitive.
  const Node* Producer(const Value& x, Op op) const;

  // A kElementwise or kCopy, in the order of `view` of its result, which need
  // not cover its storage if `view` is all of it.
  std::optional<Formula> FormulaOf(uint32_t index, const Tensor& view) const;
  std::optional<Formula> FormulaOf(const Value& x) const;
  std::optional<Formula> FormulaOf(const Value& x, Function function) const;
  std::optional<Successor> SuccessorOf(uint32_t index,
                                       const Tensor& view) const;

  // What a kReduce read for `x`, a run of `length` elements for each of x's.
  std::optional<Value> Reduced(const Value& x, Reduction reduction,
                               int64_t length) const;

  // These add the nodes that they look through to `passed`.

  // Before any copies and casts among floating-point types.
  Value BeforeCasts(Value x, NodeList& passed) const;
  // Before those that lose nothing.
  Value BeforeWidening(Value x, NodeList& passed) const;
  // The number that every element holds.
  std::optional<double> Constant(const Value& x, Weights weights,
                                 NodeList& passed) const;

  // Each number that Constant has read from a weight since the last call, as
  // "name=value".
  std::vector<std::string> TakeNumbersRead() const {
    return std::exchange(numbers_read_, {});
  }

  bool AreSame(const Value& a, const Value& b) const;
  // Whether the node at `index`, after the reader, would read the same.
  bool LastsUntil(const Value& x, uint32_t index) const;

 private:
  struct Links {
    // By operand.
    llvm::SmallVector<std::optional<uint32_t>, 4> producers;
    llvm::SmallVector<uint32_t, 2> readers;
    bool exposed = false;
  };

  bool HoldsWholeValues(StorageId id,
                        const std::vector<uint32_t>& stretches) const;
  void LinkUses(StorageId id, const std::vector<uint32_t>& stretches);
  std::optional<Formula> InOrderOf(uint32_t index, const Tensor& view,
                                   const Tensor& from) const;

  const Graph& graph_;
  const std::vector<Node>& nodes_;
  UseLists uses_;
  std::vector<Links> links_;
  mutable std::vector<std::string> numbers_read_;
};

// The number as a kernel would store it. Unchanged unless the type is a
// floating-point one.
double RoundedTo(DType dtype, double number);

// Whether every value of `narrow` is one of `wide`.
bool Holds(DType wide, DType narrow);

}  // namespace memplan::fuse
