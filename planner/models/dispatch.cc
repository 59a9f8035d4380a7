#include "planner/models/dispatch.h"

#include <algorithm>

#include "planner/models/decoder_builder.h"
#include "schema/limits.h"

namespace memplan::models {
namespace {

// What one rank's tokens may need on another rank.
struct Room {
  int64_t rows = 0;
  int64_t slots = 0;
};

// Balanced routing gives each expert as many tokens, and spreads those of a
// rank's experts over as many tokens as it can.
Room RoomOnRank(const Recipe& recipe, const RoutedRows& rows, int64_t held,
                int64_t experts) {
  const int64_t tokens = rows.choices.shape[0];
  const int64_t chosen = rows.choices.shape[1];
  // A gather views all the tokens once for each row that it takes.
  if (!recipe.balanced_routing ||
      !CheckedElementCount(Dims{experts, tokens, tokens, rows.x.shape[1]})) {
    return {tokens, std::min(chosen, held)};
  }
  const int64_t uses = DivideUp(tokens * chosen * held, experts);
  return {std::min(tokens, uses), DivideUp(uses, tokens)};
}

struct Largest {
  Tensor values;
  Tensor places;
};

Largest LargestAlong(DecoderBuilder& build, const Tensor& x, size_t axis,
                     int64_t count) {
  Dims shape = x.shape;
  shape[axis] = count;
  Largest found{build.Temporary(x.dtype, shape),
                build.Temporary(DType::kI64, shape)};
  build.TopK(x, axis, /*largest=*/true, found.values, found.places);
  return found;
}

// The tokens as each peer sees them, with an axis of peers in front. A token's
// empty slots come last.
RoutedRows ForEachPeer(DecoderBuilder& build, const RoutedRows& tokens,
                       int64_t held, int64_t slots) {
  const ExpertSets& sets = build.mesh.experts;
  const int64_t peers = sets.peers.size;
  const int64_t apart = sets.in_tp * held;
  const Pointwise first = ViewAs(build.Count(peers, 0, apart), {peers, 1, 1}) +
                          build.ValueOf(sets.own, held) % apart;
  const Pointwise own = tokens.choices - first;
  const Tensor numbers = build.Compute(".own", DType::kI64,
                                       WithAxis(tokens.choices.shape, 0, peers),
                                       Choose(IsWithin(own, 0, held), own, -1));
  const Largest used = LargestAlong(build, numbers, 2, slots);
  return {Repeated(tokens.x, 0, {peers}), used.values,
          build.Take(Repeated(Repeated(tokens.weights, 1, {slots}), 0, {peers}),
                     used.places)};
}

// Gives [peers * rows, ...] for x[peers, rows, ...].
Tensor Swap(DecoderBuilder& build, const Tensor& x) {
  return build.AllToAll(ViewAs(x, {x.shape[0] * x.shape[1], x.shape[2]}),
                        build.mesh.experts.peers.communicator);
}

// Sends each peer only `rows` of the tokens. It would drop any more, so such a
// graph is sized and never run.
Tensor DispatchSome(DecoderBuilder& build, const std::string& module,
                    const RoutedRows& all, int64_t rows,
                    llvm::function_ref<Tensor(const RoutedRows&)> apply) {
  const int64_t peers = all.x.shape[0];
  const int64_t tokens = all.x.shape[1];
  const Tensor goes = build.Compute(".goes", DType::kI64, {peers, tokens},
                                    -1 < Select(all.choices, 2, int64_t{0}));
  const Tensor sent = Unsqueeze(LargestAlong(build, goes, 1, rows).places, 2);
  const auto send = [&](const Tensor& x) {
    return Swap(build,
                build.Take(Repeated(MoveToBack(x, {1}), 1, {rows}), sent));
  };
  const Tensor y = apply({send(all.x), send(all.choices), send(all.weights)});

  build.Enter(module, "combine", "combined");
  const Tensor back = build.AllToAll(y, build.mesh.experts.peers.communicator);
  // Counts each token's rows in `back` from 1.
  const Tensor counts = build.Temporary(DType::kI64, goes.shape);
  build.Scan(Reduction::kSum, goes, 1, counts);
  const Tensor numbers = build.Compute(
      ".rows", DType::kI64, goes.shape,
      goes * (counts + Unsqueeze(build.Count(peers, 0, rows), 1)));
  const Tensor found = Unsqueeze(
      LargestAlong(build, numbers, 0, DivideUp(peers * rows, tokens)).values,
      2);
  const Tensor parts =
      build.Take(Repeated(Transpose(back, 0, 1), 0, {found.shape[0], tokens}),
                 build.Compute(".rows", DType::kI64, found.shape,
                               {Function::kMaximum, {found - 1, 0}}));
  Tensor sum = build.Temporary(y.dtype, {tokens, y.shape[1]});
  build.Reduce(Reduction::kSum,
               build.Apply(Function::kWhere, {found, parts, 0}, y.dtype), {0},
               sum);
  return sum;
}

}  // namespace

Tensor DispatchToExperts(DecoderBuilder& build, const std::string& module,
                         int64_t experts, const RoutedRows& tokens,
                         llvm::function_ref<Tensor(const RoutedRows&)> apply) {
  const ExpertSets& sets = build.mesh.experts;
  if (sets.count == 1) return apply(tokens);
  build.Enter(module, "dispatch", "dispatched");
  const int64_t held = DivideUp(experts, sets.count);
  const Room room = RoomOnRank(build.recipe, tokens, held, experts);
  const RoutedRows all = ForEachPeer(build, tokens, held, room.slots);
  if (room.rows < tokens.x.shape[0])
    return DispatchSome(build, module, all, room.rows, apply);
  // All peers get the same rows, so these collectives send what all-to-alls
  // would, without a second buffer of that size.
  const uint32_t peers = sets.peers.communicator;
  const Tensor y = apply({build.AllGather(tokens.x, peers),
                          Swap(build, all.choices), Swap(build, all.weights)});
  build.Enter(module, "combine", "combined");
  return build.ReduceScatter(y, peers);
}

}  // namespace memplan::models
