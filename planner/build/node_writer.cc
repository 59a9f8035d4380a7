#include "planner/build/node_writer.h"

#include <utility>

namespace memplan {

Tensor NodeWriter::New(std::string name, DType dtype, const Dims& shape,
                       BufferRole role, Space space) {
  const std::optional<int64_t> count = CheckedElementCount(shape);
  if (!count || !CheckedElementCount(Dims{*count, ElementBytes(dtype)})) {
    Refuse("the size of '{0}' {1} overflows; lower --batch or --seq", name,
           FormatShape(shape));
  }
  Tensor tensor = graph_->AddTensor(std::move(name), dtype, shape, space);
  graph_->storages.back().role = role;
  return tensor;
}

Tensor NodeWriter::New(const char* suffix, DType dtype, const Dims& shape) {
  return New(graph_->origins[Index(origin_)].name + suffix, dtype, shape,
             role_);
}

void NodeWriter::Emit(Op op, Attributes attributes,
                      std::vector<Operand> operands) {
  Append({op, std::move(attributes), std::move(operands), origin_});
}

void NodeWriter::Append(Node node) {
  if (std::ssize(*nodes_) == kMaxWrittenNodes) {
    Refuse(
        "a rank would take more than {0:N} steps; raise --pp, or lower --cp or "
        "--microbatches",
        kMaxWrittenNodes);
  }
  nodes_->push_back(std::move(node));
}

Tensor NodeWriter::Compute(const char* suffix, DType dtype, const Dims& shape,
                           const Pointwise& value) {
  Tensor y = New(suffix, dtype, shape);
  if (IsFloat(dtype)) {
    value.Store(*this, y);
  } else {
    value.StoreExact(*this, y);
  }
  return y;
}

Tensor NodeWriter::Count(int64_t count, int64_t first, int64_t step) {
  Tensor y = New(".indices", DType::kI64, {count});
  Fill(y, first, step);
  return y;
}

Tensor NodeWriter::ValueOf(VariableId variable, int64_t scale) {
  return Select(Count(graph_->variables[Index(variable)].count, 0, scale), 0,
                variable);
}

Tensor NodeWriter::Collective(Op op, const Tensor& x, const Dims& shape,
                              Attributes attributes, uint8_t stream) {
  if (GroupSize(attributes.communicator) == 1) return x;
  Tensor y = New(
      Format("{0}.{1}", graph_->origins[Index(origin_)].name,
             std::string(OpName(op))),
      x.dtype, shape,
      role_ == BufferRole::kActivation ? BufferRole::kCommunication : role_);
  Append({op, std::move(attributes), {Read(x), Write(y)}, origin_, stream});
  return y;
}

Tensor NodeWriter::AllReduce(const Tensor& x, uint32_t communicator,
                             Reduction reduction, uint8_t stream) {
  return Collective(Op::kAllReduce, x, x.shape,
                    {.reduction = reduction, .communicator = communicator},
                    stream);
}

Tensor NodeWriter::AllGather(const Tensor& x, uint32_t communicator,
                             uint8_t stream) {
  Dims shape = x.shape;
  shape[0] *= GroupSize(communicator);
  return Collective(Op::kAllGather, x, shape, {.communicator = communicator},
                    stream);
}

Tensor NodeWriter::ReduceScatter(const Tensor& x, uint32_t communicator,
                                 uint8_t stream) {
  Dims shape = x.shape;
  shape[0] /= GroupSize(communicator);
  return Collective(Op::kReduceScatter, x, shape,
                    {.communicator = communicator}, stream);
}

Tensor NodeWriter::AllToAll(const Tensor& x, uint32_t communicator,
                            uint8_t stream) {
  return Collective(Op::kAllToAll, x, x.shape, {.communicator = communicator},
                    stream);
}

void NodeWriter::SumInPlace(const Tensor& x, uint32_t communicator,
                            uint8_t stream) {
  if (GroupSize(communicator) == 1 || ElementCount(x.shape) == 0) return;
  Append({Op::kAllReduce,
          {.communicator = communicator},
          {Read(x), Write(x)},
          origin_,
          stream});
}

void NodeWriter::Exchange(uint32_t communicator,
                          const std::vector<Message>& sent,
                          const std::vector<Message>& received,
                          uint8_t stream) {
  Node node{Op::kExchange, {.communicator = communicator}, {}, origin_, stream};
  const int64_t size = GroupSize(communicator);
  for (const auto& [messages, access] :
       {std::pair(&sent, Access::kRead),
        std::pair(&received, Access::kWrite)}) {
    for (const Message& message : *messages) {
      node.operands.push_back({message.tensor, access});
      node.attributes.peers.push_back((message.shift + size) % size);
    }
  }
  if (!node.operands.empty()) Append(std::move(node));
}

}  // namespace memplan
