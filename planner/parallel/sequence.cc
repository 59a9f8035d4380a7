#include "planner/parallel/sequence.h"

namespace memplan::hf {

Tokens SequenceTokens(const Recipe& recipe) {
  return DivideTokens(recipe, recipe.seq, recipe.cp > 1 ? 2 : 1);
}

fb::SplitKind SequenceSplit(const Recipe& recipe) {
  return recipe.cp > 1 ? fb::SplitKind::kZigZag : fb::SplitKind::kBlock;
}

Tensor SequencePositions(Pass& pass) {
  pass.Enter("model", "positions", "positions");
  const Axis& cp = pass.mesh.cp;
  if (cp.size == 1) return Unsqueeze(pass.Count(pass.tokens.local), 1);
  const int64_t chunk = pass.tokens.local / 2;
  // The chunks start at r and at 2C - 1 - r times their length.
  const Tensor base = Unsqueeze(pass.Count(2, 0, (2 * cp.size - 1) * chunk), 1);
  const Tensor sign = Unsqueeze(pass.Count(2, 1, -2), 1);
  const Pointwise start = base + sign * pass.ValueOf(cp.member, chunk);
  const Tensor positions =
      pass.Compute("", DType::kI64, {2, chunk}, start + pass.Count(chunk));
  return ViewAs(positions, {2 * chunk, 1});
}

int64_t PlaceInRing(const Pass& pass, int64_t position) {
  const int64_t size = pass.mesh.cp.size;
  if (size == 1) return position;
  const int64_t length = pass.tokens.local / 2;
  const int64_t chunk = position / length;
  const int64_t place =
      chunk < size ? 2 * chunk : 2 * (2 * size - 1 - chunk) + 1;
  return place * length + position % length;
}

Attend AttendInRing(Pass& pass) {
  return [&pass](int64_t layer, const Tensor& q, const Tensor& k,
                 const Tensor& v) {
    Tensor y = pass.Temporary(q.dtype, q.shape);
    pass.Emit(
        Op::kAttention,
        RingAttention(AttentionScale(pass.config), pass.config.windows[layer]),
        {Read(HeadsFirst(q)),
         Read(HeadsFirst(k)),
         Read(HeadsFirst(v)),
         {},
         Write(HeadsFirst(y)),
         {}});
    return y;
  };
}

}  // namespace memplan::hf
