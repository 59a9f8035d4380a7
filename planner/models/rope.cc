#include "planner/models/rope.h"

#include "planner/models/decoder_builder.h"

namespace memplan::models {
namespace {

Tensor RopeConstant(DecoderBuilder& build, const std::string& detail,
                    const Dims& shape, const std::vector<float>& values) {
  const std::string name = "model.rotary_emb." + detail;
  return build.stage.Shared(name, [&] {
    const Tensor x = build.New(name, DType::kF32, shape, BufferRole::kParameter,
                               Space::kWeight);
    build.graph().storages.back().contents = [values](ByteSink sink) {
      sink({reinterpret_cast<const char*>(values.data()),
            values.size() * sizeof(float)});
      return llvm::Error::success();
    };
    return std::vector{x};
  })[0];
}

// For `length` tokens, as [2, features / 2]: negated, and as they are.
Tensor InverseFrequencies(DecoderBuilder& build, const std::string& detail,
                          int64_t length) {
  const std::vector<float> frequencies =
      build.spec.rope.InverseFrequencies(length);
  std::vector<float> both;
  for (const float sign : {-1.0F, 1.0F}) {
    for (const float frequency : frequencies) both.push_back(sign * frequency);
  }
  return RopeConstant(build, detail, {2, std::ssize(frequencies)}, both);
}

// The same for each row's own length, as [batch, 1, 2, features / 2].
Tensor FrequenciesOfRows(DecoderBuilder& build, const Tensor& lengths) {
  const Rope& rope = build.spec.rope;
  const int64_t pairs = rope.features / 2;
  const int64_t limit = rope.StaticUpTo();
  const Tensor length = ViewAs(lengths, {build.recipe.batch, 1, 1, 1});
  const Tensor within = InverseFrequencies(build, "inv_freq", 1);
  const auto beyond = [&]() -> Pointwise {
    if (rope.type == "longrope") {
      return InverseFrequencies(build, "long_inv_freq", limit + 1);
    }
    // The base grows by stretch^(pairs / (pairs - 1)), and a frequency is the
    // base^(-pair / pairs).
    std::vector<float> powers(pairs);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      powers[pair] = static_cast<float>(-pair) / static_cast<float>(pairs - 1);
    }
    const Pointwise stretch =
        (length - limit) * (rope.factor / static_cast<double>(limit)) + 1;
    return within *
           Pointwise(Function::kPow,
                     {stretch, RopeConstant(build, "powers", {pairs}, powers)});
  };
  build.Enter("model.rotary_emb", "rope", "frequencies");
  return build.Compute("", DType::kF32, {build.recipe.batch, 1, 2, pairs},
                       Choose(limit < length, beyond(), within));
}

}  // namespace

Rotation RotationAt(DecoderBuilder& build, const Tensor& positions,
                    const std::optional<Tensor>& lengths) {
  const double magnitude = build.spec.rope.magnitude;
  const Tensor frequencies =
      lengths ? FrequenciesOfRows(build, *lengths)
              : InverseFrequencies(build, "inv_freq", build.recipe.seq);
  const size_t halves = frequencies.rank() - 2;
  const Tensor at = Unsqueeze(Unsqueeze(Unsqueeze(positions, 2), 3), 4);
  const auto table = [&](const char* name, Function function,
                         const Tensor& of) {
    build.Enter("model.rotary_emb", "rope", name);
    const Pointwise unit(function, {at * of});
    return build.Compute(
        "", build.recipe.dtype,
        {at.shape[0], at.shape[1], 1, of.shape[halves], of.shape.back()},
        magnitude == 1 ? unit : unit * magnitude);
  };
  return {table("cos", Function::kCos, Slice(frequencies, halves, 1, 1)),
          table("sin", Function::kSin, frequencies)};
}

Tensor Rotate(DecoderBuilder& build, const std::string& module,
              const Tensor& x) {
  build.Enter(module, "rope", "rotated");
  return build.Rope(x, build.rotation.cosines, build.rotation.sines,
                    {.fused = build.fuses_pointwise()});
}

}  // namespace memplan::models
