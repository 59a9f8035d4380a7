#include "planner/models/recurrent_state.h"

#include <variant>

#include "llvm/ADT/STLExtras.h"
#include "planner/models/layers.h"

namespace memplan::models {
namespace {

// The call's part of a state of which each row has `shape`.
Tensor StateOfRows(DecoderBuilder& build, const std::string& name, DType dtype,
                   const Dims& shape) {
  Dims all = {build.recipe.lanes, build.recipe.batch};
  llvm::append_range(all, shape);
  return build.RowsOfCall(
      build.Shared(name, dtype, all, BufferRole::kCache, Space::kState));
}

}  // namespace

Tensor FollowRows(DecoderBuilder& build, const Tensor& positions,
                  const Tensor& lengths) {
  // A stage without such a layer checks too, before it changes its own caches.
  if (!build.spec.HasRecurrentState()) return positions;
  const Tensor stopped =
      StateOfRows(build, "model.recurrent_position", DType::kI64, {});

  build.Enter("model", "cache_positions", "recurrent_state_is_elsewhere");
  const Pointwise jumps = Choose(positions, positions - stopped, 0);
  const Tensor index =
      build.Compute(".index", DType::kI64, positions.shape,
                    Choose(0 < lengths, Choose(jumps, -1, 0), 0));
  Tensor checked = build.Temporary(DType::kI64, positions.shape);
  build.Gather({Unsqueeze(positions, 1), {index}}, checked,
               {.failure = "a recurrent state cannot go back or skip; give a "
                           "row the position where it stopped, or 0"});

  build.Enter("model", "cache_positions", "recurrent_tokens");
  Choose(0 < lengths, checked + lengths, stopped).StoreExact(build, stopped);
  const Dims shape = {build.tokens.local, build.batch, 1};
  const Tensor token = ViewAs(build.Count(shape[0]), {shape[0], 1, 1});
  const Tensor present =
      build.Apply(Function::kLt, {token, Unsqueeze(lengths, 1)}, DType::kBool);
  build.progress = {
      lengths, present,
      build.Compute(".first", DType::kBool, shape,
                    Choose(token + Unsqueeze(checked, 1), 0, present))};
  return checked;
}

Pointwise IfPresent(const DecoderBuilder& build, const Pointwise& x,
                    double otherwise) {
  return build.progress ? Choose(build.progress->present, x, otherwise) : x;
}

void PrependHistory(DecoderBuilder& build, const std::string& module,
                    int64_t earlier, const Tensor& window) {
  if (earlier == 0) return;
  const Tensor history = Slice(window, 0, 0, earlier);
  if (!build.progress) return build.Fill(history, 0);
  const Tensor kept =
      Transpose(StateOfRows(build, module + ".conv_state", window.dtype,
                            {earlier, window.shape[2]}),
                0, 1);
  build.Map(Function::kWhere, {Slice(build.progress->first, 0, 0, 1), 0, kept},
            history);
  const Tensor last =
      build.Apply(Function::kAdd,
                  {ViewAs(build.Count(earlier), {earlier, 1, 1}),
                   Unsqueeze(build.progress->lengths, 1)},
                  DType::kI64);
  build.Gather({Repeated(MoveToBack(window, {0}), 0, {earlier}),
                {BroadcastTo(last, kept.shape)}},
               kept);
}

Tensor AdvanceState(DecoderBuilder& build, int64_t layer,
                    const std::string& module, const StateInputs& inputs) {
  build.Enter(module, "linear_attention");
  const auto& [q, k, v] = inputs.qkv;
  const DType computed = build.recipe.dtype;
  const DType wide = AccumulatorType(computed);
  const Dims matrices = {v.shape[2], k.shape[3], v.shape[3]};
  Pointwise decay(Function::kExp, {inputs.log_decays});
  Tensor state;
  if (build.progress) {
    const auto& kind = std::get<RecurrentState>(build.spec.layers[layer].cache);
    state = StateOfRows(build, module + ".recurrent_state",
                        computed == wide ? wide : kind.dtype, matrices);
    decay = IfPresent(build, Choose(build.progress->first, 0, decay), 1);
  } else {
    state = build.New(".state", wide, WithAxis(matrices, 0, build.batch));
    build.Fill(state, 0);
  }
  const auto by_head = [](const Tensor& x) { return Permute(x, {1, 2, 0}); };
  LinearAttentionOptions options{
      .decays = by_head(build.Compute(
          ".decays", wide, {v.shape[0], v.shape[1], v.shape[2]}, decay)),
      .scale = inputs.scale};
  if (inputs.strengths) options.strengths = by_head(*inputs.strengths);
  Tensor y = build.Temporary(v.dtype, v.shape);
  build.LinearAttention({HeadsFirst(q), HeadsFirst(k), HeadsFirst(v)}, state,
                        HeadsFirst(y), options);
  return y;
}

}  // namespace memplan::models
