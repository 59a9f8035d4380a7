#include "planner/parallel/sequence.h"

#include <numeric>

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

fb::SplitKind SequenceSplit(const Mesh& mesh) {
  return mesh.cp.size > 1 ? fb::SplitKind::kZigZag : fb::SplitKind::kBlock;
}

Tensor SequencePositions(RankBuilder& build) {
  build.Enter("model", "positions", "positions");
  const ProcessGroup& cp = build.mesh.cp;
  if (cp.size == 1) return Unsqueeze(build.Count(build.tokens.local), 1);
  const int64_t chunk = build.tokens.local / 2;
  // The chunks start at r and at 2C - 1 - r times their length.
  const Tensor base =
      Unsqueeze(build.Count(2, 0, (2 * cp.size - 1) * chunk), 1);
  const Tensor sign = Unsqueeze(build.Count(2, 1, -2), 1);
  const Pointwise start = base + sign * build.ValueOf(cp.member, chunk);
  const Tensor positions =
      build.Compute("", DType::kI64, {2, chunk}, start + build.Count(chunk));
  return ViewAs(positions, {2 * chunk, 1});
}

int64_t PlaceInRing(const RankBuilder& build, int64_t position) {
  const int64_t size = build.mesh.cp.size;
  if (size == 1) return position;
  const int64_t length = build.tokens.local / 2;
  const int64_t chunk = position / length;
  const int64_t place =
      chunk < size ? 2 * chunk : 2 * (2 * size - 1 - chunk) + 1;
  return place * length + position % length;
}

}  // namespace memplan
