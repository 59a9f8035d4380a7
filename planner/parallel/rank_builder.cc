#include "planner/parallel/rank_builder.h"

#include <numeric>
#include <utility>

#include "schema/limits.h"

namespace memplan {

Tokens DivideTokens(const Mesh& mesh, int64_t count, int64_t chunks) {
  const int64_t unit =
      std::lcm(chunks, mesh.sequence_parallel ? mesh.tp.size : 1);
  return {count, RoundUp(DivideUp(count, mesh.cp.size), unit), mesh.cp.size > 1,
          mesh.sequence_parallel};
}

Tokens SequenceTokens(const Mesh& mesh, int64_t count) {
  return DivideTokens(mesh, count, mesh.cp.size > 1 ? 2 : 1);
}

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

Tensor RankBuilder::SequencePositions() {
  Enter("model", "positions", "positions");
  const ProcessGroup& cp = mesh.cp;
  if (cp.size == 1) return Unsqueeze(Count(tokens.local), 1);
  const int64_t chunk = tokens.local / 2;
  // The chunks start at r and at 2C - 1 - r times their length.
  const Tensor base = Unsqueeze(Count(2, 0, (2 * cp.size - 1) * chunk), 1);
  const Tensor sign = Unsqueeze(Count(2, 1, -2), 1);
  const Pointwise start = base + sign * ValueOf(cp.member, chunk);
  const Tensor positions =
      Compute("", DType::kI64, {2, chunk}, start + Count(chunk));
  return ViewAs(positions, {2 * chunk, 1});
}

int64_t RankBuilder::PlaceInRing(int64_t position) const {
  const int64_t size = mesh.cp.size;
  if (size == 1) return position;
  const int64_t length = tokens.local / 2;
  const int64_t chunk = position / length;
  const int64_t place =
      chunk < size ? 2 * chunk : 2 * (2 * size - 1 - chunk) + 1;
  return place * length + position % length;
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
