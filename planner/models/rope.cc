#include "planner/models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "planner/models/decoder_builder.h"
#include "planner/models/facts.h"

namespace memplan::models {
namespace {

constexpr double kFullTurn = 2 * std::numbers::pi;

float Llama3Frequency(const Rope& rope, float frequency) {
  const auto original = static_cast<double>(rope.original_positions);
  const auto factor = static_cast<float>(rope.factor);
  const float wavelength = 1 / frequency * static_cast<float>(kFullTurn);
  if (wavelength > static_cast<float>(original / rope.low_frequency_factor)) {
    return frequency / factor;
  }
  if (wavelength < static_cast<float>(original / rope.high_frequency_factor)) {
    return frequency;
  }
  const float kept = (1 / wavelength * static_cast<float>(original) -
                      static_cast<float>(rope.low_frequency_factor)) /
                     static_cast<float>(rope.high_frequency_factor -
                                        rope.low_frequency_factor);
  return (1 - kept) * frequency / factor + kept * frequency;
}

float YarnFrequency(const Rope& rope, double features, int64_t pair,
                    float period) {
  // The pair that turns so many times over the original context.
  const auto pair_of = [&](double turns) {
    return features *
           std::log(static_cast<double>(rope.original_positions) /
                    (turns * kFullTurn)) /
           (2 * std::log(rope.theta));
  };
  double low = pair_of(rope.beta_fast);
  double high = pair_of(rope.beta_slow);
  low = std::max(rope.truncate ? std::floor(low) : low, 0.0);
  high = std::min(rope.truncate ? std::ceil(high) : high, features - 1);
  if (low == high) high += 0.001;
  const float kept =
      1 - std::clamp((static_cast<float>(pair) - static_cast<float>(low)) /
                         static_cast<float>(high - low),
                     0.0F, 1.0F);
  return 1 / (static_cast<float>(rope.factor) * period) * (1 - kept) +
         1 / period * kept;
}

// `rope` is one of the spec's.
std::string RopeModule(const DecoderBuilder& build, const Rope& rope) {
  const ptrdiff_t index = &rope - build.spec.ropes.data();
  return index == 0 ? "model.rotary_emb"
                    : Format("model.rotary_emb_{0}", index);
}

Tensor RopeConstant(DecoderBuilder& build, const Rope& rope,
                    const std::string& detail, const Dims& shape,
                    const std::vector<float>& values) {
  Tensor x = build.Shared(RopeModule(build, rope) + "." + detail, DType::kF32,
                          shape, BufferRole::kParameter, Space::kWeight);
  build.graph().storage(x.storage).contents = [values](ByteSink sink) {
    sink({reinterpret_cast<const char*>(values.data()),
          values.size() * sizeof(float)});
    return llvm::Error::success();
  };
  return x;
}

// For `length` tokens, as [2, features / 2]: negated, and as they are.
Tensor InverseFrequencies(DecoderBuilder& build, const Rope& rope,
                          const std::string& detail, int64_t length) {
  const std::vector<float> frequencies = rope.InverseFrequencies(length);
  std::vector<float> both;
  for (const float sign : {-1.0F, 1.0F}) {
    for (const float frequency : frequencies) both.push_back(sign * frequency);
  }
  return RopeConstant(build, rope, detail, {2, std::ssize(frequencies)}, both);
}

// The same for each row's own length, as [batch, 1, 2, features / 2].
Tensor FrequenciesOfRows(DecoderBuilder& build, const Rope& rope,
                         const Tensor& lengths) {
  const int64_t pairs = rope.features / 2;
  const int64_t limit = rope.StaticUpTo();
  const Tensor length = ViewAs(lengths, {build.batch, 1, 1, 1});
  const Tensor within = InverseFrequencies(build, rope, "inv_freq", 1);
  const auto beyond = [&]() -> Pointwise {
    if (rope.type == "longrope") {
      return InverseFrequencies(build, rope, "long_inv_freq", limit + 1);
    }
    // The base grows by stretch^(pairs / (pairs - 1)), and a frequency is the
    // base^(-pair / pairs).
    std::vector<float> powers(pairs);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      powers[pair] = static_cast<float>(-pair) / static_cast<float>(pairs - 1);
    }
    const Pointwise stretch =
        (length - limit) * (rope.factor / static_cast<double>(limit)) + 1;
    return within * Pointwise(Function::kPow,
                              {stretch, RopeConstant(build, rope, "powers",
                                                     {pairs}, powers)});
  };
  build.Enter(RopeModule(build, rope), "rope", "frequencies");
  return build.Compute("", DType::kF32, {build.batch, 1, 2, pairs},
                       Choose(limit < length, beyond(), within));
}

Rotation RotationAt(DecoderBuilder& build, const Rope& rope,
                    const Tensor& positions,
                    const std::optional<Tensor>& lengths) {
  const double magnitude = rope.magnitude;
  const Tensor frequencies =
      lengths && build.recipe.seq > rope.StaticUpTo()
          ? FrequenciesOfRows(build, rope, *lengths)
          : InverseFrequencies(build, rope, "inv_freq", build.recipe.seq);
  const size_t halves = frequencies.rank() - 2;
  const Tensor at = Unsqueeze(Unsqueeze(Unsqueeze(positions, 2), 3), 4);
  const auto table = [&](const char* name, Function function,
                         const Tensor& of) {
    build.Enter(RopeModule(build, rope), "rope", name);
    const Pointwise unit(function, {at * of});
    return build.Compute(
        "", build.recipe.dtype,
        {at.shape[0], at.shape[1], 1, of.shape[halves], of.shape.back()},
        magnitude == 1 ? unit : unit * magnitude);
  };
  return {table("cos", Function::kCos, Slice(frequencies, halves, 1, 1)),
          table("sin", Function::kSin, frequencies)};
}

}  // namespace

int64_t Rope::StaticUpTo() const {
  if (type == "longrope") return original_positions;
  return type == "dynamic" && features > 2 ? max_positions : INT64_MAX;
}

int64_t Rope::LongestSequence() const {
  // For llama3 and longrope, max_position_embeddings is the stretched length.
  int64_t unscaled = 0;
  if (type == "yarn") unscaled = original_positions;
  if (type == "linear" || type == "dynamic") unscaled = max_positions;
  const double scaled =
      std::min(factor * static_cast<double>(unscaled), double{kMaxPositions});
  return std::max(max_positions, static_cast<int64_t>(scaled));
}

// Where transformers computes with f32 tensors, so do this and its helpers: at
// long positions the last bit of a frequency is a visible angle.
std::vector<float> Rope::InverseFrequencies(int64_t length) const {
  const bool is_long = length > StaticUpTo();
  const auto width = static_cast<double>(features);
  double base = theta;
  if (type == "dynamic" && is_long) {
    const double stretch =
        static_cast<double>(length) / static_cast<double>(max_positions);
    base *= std::pow(factor * stretch - (factor - 1), width / (width - 2));
  }
  std::vector<float> frequencies;
  for (int64_t pair = 0; pair < features / 2; ++pair) {
    const float exponent =
        static_cast<float>(2 * pair) / static_cast<float>(width);
    // In f64 and then rounded, so that no C library's powf shows in a plan.
    const auto period = static_cast<float>(
        std::pow(double{static_cast<float>(base)}, double{exponent}));
    float frequency = 1 / period;
    if (pair >= features / 2 - still_pairs) {
      frequency = 0;
    } else if (type == "linear" || type == "proportional") {
      frequency /= static_cast<float>(factor);
    } else if (type == "llama3") {
      frequency = Llama3Frequency(*this, frequency);
    } else if (type == "yarn") {
      frequency = YarnFrequency(*this, width, pair, period);
    } else if (type == "longrope") {
      const double own = (is_long ? long_factors : short_factors)[pair];
      frequency = 1 / (static_cast<float>(own) * period);
    }
    frequencies.push_back(frequency);
  }
  return frequencies;
}

std::string Rope::Facts() const {
  return Format(" {0} {1:e9} {2:e9} {3} {4:e9} {5:e9} {6:e9} {7:e9} {8:e6}",
                type, theta, factor, original_positions, low_frequency_factor,
                high_frequency_factor, beta_fast, beta_slow, magnitude) +
         Fact("still_pairs", static_cast<double>(still_pairs)) +
         Fact("interleaved", interleaved);
}

Positions PositionsAt(DecoderBuilder& build, const Tensor& of_tokens,
                      const std::optional<Tensor>& lengths) {
  Positions positions{of_tokens};
  for (const Rope& rope : build.spec.ropes)
    positions.rotations.push_back(RotationAt(build, rope, of_tokens, lengths));
  return positions;
}

Tensor Rotate(DecoderBuilder& build, const std::string& module, const Tensor& x,
              size_t rope, std::optional<Tensor> y) {
  build.Enter(module, "rope", "rotated");
  const Rotation& rotation = build.positions.rotations[rope];
  const int64_t turned = build.spec.ropes[rope].features;
  RopeOptions options{.interleaved = build.spec.ropes[rope].interleaved,
                      .fused = build.fuses_pointwise()};
  if (const int64_t rest = x.shape[3] - turned; rest > 0) {
    if (!y) y = build.Temporary(x.dtype, x.shape);
    build.Copy(Slice(x, 3, turned, rest), Slice(*y, 3, turned, rest));
  }
  if (y) options.result = Slice(*y, 3, 0, turned);
  return y.value_or(build.Rope(Slice(x, 3, 0, turned), rotation.cosines,
                               rotation.sines, options));
}

}  // namespace memplan::models
