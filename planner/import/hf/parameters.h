// Where a decoder's graph gets its parameters from.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "planner/build/node_writer.h"
#include "planner/import/hf/checkpoint.h"
#include "planner/import/hf/mesh.h"

namespace memplan::hf {

// What every part of a decoder is built from.
struct Model {
  Config config;
  Recipe recipe;
  Mesh mesh;
  std::shared_ptr<Checkpoint> checkpoint;
};

inline constexpr const char* kEmbedding = "model.embed_tokens";

// How tensor-parallel ranks divide a parameter.
enum class Cut : uint8_t {
  kNone,
  // Along the first axis, or the last, padded to equal parts.
  kRows,
  kColumns,
  // As kRows, but ranks that share a key-value head have the same part.
  kKvRows,
};

struct Parameter {
  // As in the checkpoint.
  std::string name;
  Dims shape;
  Cut cut = Cut::kNone;

  size_t axis() const { return cut == Cut::kColumns ? shape.size() - 1 : 0; }
  Dims LocalShape(const Mesh& mesh) const;
  // What the rank with this tensor-parallel coordinate has of it.
  std::optional<AxisRange> RangeAt(const Mesh& mesh, int64_t tp) const;
};

// Serves one graph, and all of its entry points.
class Parameters {
 public:
  virtual ~Parameters() = default;

  // This rank's part, in the type that it is stored in.
  virtual Tensor Get(NodeWriter& out, const Parameter& parameter) = 0;

  // This rank's parts, one after another along the first axis, in one tensor.
  // Nothing if they are stored apart; otherwise they are not to be got singly.
  virtual std::optional<Tensor> GetStacked(
      NodeWriter& /*out*/, const std::string& /*name*/,
      const std::vector<Parameter>& /*parts*/) {
    return std::nullopt;
  }
};

// For inference: each is a weight.
class FrozenParameters : public Parameters {
 public:
  explicit FrozenParameters(std::shared_ptr<const Model> model)
      : model_(std::move(model)) {}

  Tensor Get(NodeWriter& out, const Parameter& parameter) override;
  std::optional<Tensor> GetStacked(
      NodeWriter& out, const std::string& name,
      const std::vector<Parameter>& parts) override;

 private:
  std::shared_ptr<const Model> model_;
  std::map<std::string, Tensor> known_;
};

}  // namespace memplan::hf
