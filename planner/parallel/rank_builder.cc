#include "planner/parallel/rank_builder.h"

#include <utility>

namespace memplan {

void RankBuilder::Enter(const std::string& module, const std::string& op,
                        const std::string& detail) {
  set_origin(graph().AddOrigin(
      {.name = detail.empty() ? module : module + "." + detail,
       .op = op,
       .module = module}));
}

fb::Split RankBuilder::TokenSplit(fb::SplitKind kind) const {
  const int64_t width = tokens.local / (kind == fb::SplitKind::kZigZag ? 2 : 1);
  return {width, 0, Index(mesh.cp.member), 1, kind};
}

fb::ShardingT RankBuilder::ShardingOf(const Tensor& x, Dims shape,
                                      std::vector<fb::Split> splits) const {
  std::erase_if(splits, [&](const fb::Split& split) {
    return x.shape[split.axis()] == shape[split.axis()] &&
           graph().variables[split.variable()].count == 1;
  });
  if (mesh.data.size > 1) {
    splits.emplace_back(shape[0], 0, Index(mesh.data.member), 0,
                        fb::SplitKind::kBlock);
    shape[0] *= mesh.data.size;
  }
  return {.shape = {shape.begin(), shape.end()}, .splits = std::move(splits)};
}

Tensor RankBuilder::AddInput(const std::string& name,
                             std::optional<fb::SplitKind> token_split) {
  Dims shape = {rows_};
  Dims whole = shape;
  std::vector<fb::Split> splits;
  if (token_split) {
    shape.push_back(tokens.local);
    whole.push_back(tokens.count);
    if (tokens.context_parallel || tokens.sequence_parallel)
      splits.push_back(TokenSplit(*token_split));
  }
  Tensor x = New(name, DType::kI64, shape, BufferRole::kActivation);
  entry_.inputs.push_back(
      {.name = name,
       .operand = Write(x),
       .sharding = ShardingOf(x, whole, std::move(splits))});
  return x;
}

void RankBuilder::AddOutput(const std::string& name, const Tensor& x,
                            Dims shape, std::vector<fb::Split> splits) {
  entry_.outputs.push_back(
      {.name = name,
       .operand = Read(x),
       .sharding = ShardingOf(x, std::move(shape), std::move(splits))});
}

Tensor RankBuilder::Take(const Tensor& table, const Tensor& wanted) {
  const Dims shape(table.shape.begin(), table.shape.end() - 1);
  Tensor y = Temporary(table.dtype, shape);
  Gather({table, {BroadcastTo(wanted, shape)}}, y);
  return y;
}

Tensor RankBuilder::TakeOwn(const Tensor& table, const Tensor& wanted,
                            const Tensor& first, int64_t limit) {
  const Pointwise nearest(Function::kClamp,
                          {wanted - first, 0, table.shape.back() - 1});
  const Tensor index = Compute(".index", DType::kI64, wanted.shape,
                               Choose(IsWithin(wanted, 0, limit), nearest, -1));
  const Tensor own = Compute(".own", DType::kBool, wanted.shape,
                             {Function::kEq, {wanted, index + first}});
  return Apply(Function::kWhere, {own, Take(table, index), 0}, table.dtype);
}

}  // namespace memplan
