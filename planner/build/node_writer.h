// Appends nodes to a graph, for the code that makes graphs of its own.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "planner/build/builder.h"
#include "planner/build/pointwise.h"
#include "planner/ir/graph.h"

namespace memplan {

// Of one entry point.
inline constexpr int64_t kMaxWrittenNodes = 2'000'000;

// Throws Refusal for a tensor or a graph that is too large. Borrows both of its
// arguments.
class NodeWriter : public Builder {
 public:
  NodeWriter(Graph& graph, std::vector<Node>& nodes)
      : graph_(&graph), nodes_(&nodes) {}

  Graph& graph() const { return *graph_; }

  // These hold for what is written from now on. Tensors take the origin's name.
  void set_origin(OriginId origin) { origin_ = origin; }
  void set_role(BufferRole role) { role_ = role; }

  Tensor New(std::string name, DType dtype, const Dims& shape, BufferRole role,
             Space space = Space::kArena);
  // Named like the origin, with `suffix`.
  Tensor New(const char* suffix, DType dtype, const Dims& shape);
  Tensor Temporary(DType dtype, const Dims& shape) override {
    return New("", dtype, shape);
  }

  void Emit(Op op, Attributes attributes,
            std::vector<Operand> operands) override;
  void Append(Node node);

  // A new tensor, as New names it. An integer or a bool is computed exactly.
  Tensor Compute(const char* suffix, DType dtype, const Dims& shape,
                 const Pointwise& value);

  // first, first + step, and so on, as i64.
  Tensor Count(int64_t count, int64_t first = 0, int64_t step = 1);

  // The variable's value times `scale`, as an i64 of rank 0.
  Tensor ValueOf(VariableId variable, int64_t scale = 1);

  // They join and split the first axis. In a group of one, each gives `x`. See
  // JoinStreams for a stream other than 0.
  Tensor AllReduce(const Tensor& x, uint32_t communicator,
                   Reduction reduction = Reduction::kSum, uint8_t stream = 0);
  Tensor AllGather(const Tensor& x, uint32_t communicator, uint8_t stream = 0);
  Tensor ReduceScatter(const Tensor& x, uint32_t communicator,
                       uint8_t stream = 0);

  // Swaps equal parts of the first axis; see AllToAllOp.
  Tensor AllToAll(const Tensor& x, uint32_t communicator, uint8_t stream = 0);
  void SumInPlace(const Tensor& x, uint32_t communicator, uint8_t stream = 0);

  // Sends to the member `shift` places on, or receives from it.
  struct Message {
    Tensor tensor;
    int64_t shift = 0;
  };
  void Exchange(uint32_t communicator, const std::vector<Message>& sent,
                const std::vector<Message>& received, uint8_t stream = 0);

  int64_t GroupSize(uint32_t communicator) const {
    return graph_->communicators[communicator].size;
  }

 private:
  Tensor Collective(Op op, const Tensor& x, const Dims& shape,
                    Attributes attributes, uint8_t stream);

  Graph* graph_;
  std::vector<Node>* nodes_;
  OriginId origin_{};
  BufferRole role_ = BufferRole::kActivation;
};

}  // namespace memplan
