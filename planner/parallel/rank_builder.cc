#include "planner/parallel/rank_builder.h"

#include <numeric>
#include <utility>

#include "schema/limits.h"

namespace memplan::hf {

Tokens DivideTokens(const Recipe& recipe, int64_t count, int64_t chunks) {
  const int64_t unit =
      std::lcm(chunks, recipe.sequence_parallel ? recipe.tp : 1);
  return {count, RoundUp(DivideUp(count, recipe.cp), unit), recipe.cp > 1,
          recipe.sequence_parallel};
}

Stage::Stage(const Model& model, int64_t index, Graph& graph,
             Parameters& parameters)
    : model_(&model),
      index_(index),
      begin_layer_(std::reduce(model.recipe.stage_layers.begin(),
                               model.recipe.stage_layers.begin() + index)),
      graph_(&graph),
      parameters_(&parameters) {}

const std::vector<Tensor>& Stage::Shared(
    const std::string& name, llvm::function_ref<std::vector<Tensor>()> make) {
  const auto [found, is_new] = shared_.try_emplace(name);
  if (is_new) found->second = make();
  return found->second;
}

void Pass::Enter(const std::string& module, const std::string& op,
                 const std::string& detail) {
  set_origin(graph().AddOrigin(
      {.name = detail.empty() ? module : module + "." + detail,
       .op = op,
       .module = module}));
}

fb::Split Pass::TokenSplit(fb::SplitKind kind) const {
  const int64_t width = tokens.local / (kind == fb::SplitKind::kZigZag ? 2 : 1);
  return {width, 0, Index(mesh.cp.member), 1, kind};
}

fb::ShardingT Pass::ShardingOf(const Tensor& x, Dims shape,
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

Tensor Pass::AddInput(const std::string& name,
                      std::optional<fb::SplitKind> token_split) {
  Dims shape = {recipe.batch * recipe.microbatches};
  Dims whole = shape;
  std::vector<fb::Split> splits;
  if (token_split) {
    shape.push_back(tokens.local);
    whole.push_back(tokens.count);
    if (tokens.spread || tokens.scattered)
      splits.push_back(TokenSplit(*token_split));
  }
  Tensor x = New(name, DType::kI64, shape, BufferRole::kActivation);
  entry_.inputs.push_back(
      {.name = name,
       .operand = Write(x),
       .sharding = ShardingOf(x, whole, std::move(splits))});
  return x;
}

void Pass::AddOutput(const std::string& name, const Tensor& x, Dims shape,
                     std::vector<fb::Split> splits) {
  entry_.outputs.push_back(
      {.name = name,
       .operand = Read(x),
       .sharding = ShardingOf(x, std::move(shape), std::move(splits))});
}

Tensor Pass::Take(const Tensor& table, const Tensor& wanted) {
  const Dims shape(table.shape.begin(), table.shape.end() - 1);
  Tensor y = Temporary(table.dtype, shape);
  Emit(Op::kGather, {},
       {Read(table), Read(Must(Broadcast(wanted, shape))), Write(y)});
  return y;
}

Tensor Pass::TakeOwn(const Tensor& table, const Tensor& wanted,
                     const Tensor& first, int64_t limit) {
  const Pointwise nearest(Function::kClamp,
                          {wanted - first, 0, table.shape.back() - 1});
  const Tensor index = Compute(".index", DType::kI64, wanted.shape,
                               Choose(IsWithin(wanted, 0, limit), nearest, -1));
  const Tensor own = Compute(".own", DType::kBool, wanted.shape,
                             {Function::kEq, {wanted, index + first}});
  return Apply(Function::kWhere, {own, Take(table, index), 0}, table.dtype);
}

}  // namespace memplan::hf
