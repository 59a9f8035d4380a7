// The graph that a model lowers to, and the tensors behind the file's own.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "planner/build/fold/constant_folder.h"
#include "planner/build/graph_importer.h"
#include "planner/import/tflite/model.h"
#include "planner/ir/refusal.h"

namespace memplan::tflite {

// No part of the model runs, since an opaque step could not stand for all the
// memory of some operator. It says why.
class Unlowerable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A resource variable.
struct Resource {
  std::string name;
  // From its first use on.
  std::optional<Tensor> state;
};

// A contiguous tensor that nothing changes, unless it is state, or else the
// handle of a resource.
struct Value {
  Tensor tensor;
  Resource* resource = nullptr;
};

// Borrows the model, and the graph's weights borrow from its file.
class ModelImporter : public GraphImporter {
 public:
  explicit ModelImporter(const Model& model);

  const Model& model() const { return model_; }
  ConstantFolder& constants() { return constants_; }

  // Appends the steps of a subgraph, and gives its outputs (lower.cc).
  std::vector<Value> Lower(uint32_t subgraph, const std::vector<Value>& inputs);
  // Whether the steps that are being made run once in every call of the model.
  bool in_main_subgraph() const { return depth_ == 1; }
  // Whether those of CALL_ONCE's own subgraph are being made.
  bool initializing() const { return initializing_ && depth_ == 2; }
  void set_initializing(bool on) { initializing_ = on; }

  // A constant's tensor has its bytes as stored, and is of u8 and rank 1 unless
  // they are whole elements, or pairs of 4 bits along its last axis.
  Value Find(TensorIndex index);
  // A new tensor of its type and shape.
  Tensor AddFor(const TensorInfo& info, Space space = Space::kArena);
  // State whose elements start as their zero point.
  Tensor AddState(const TensorInfo& info);
  Resource& ResourceNamed(const OperatorInfo& handle);

  // Makes weights of what the steps from `first` on write, if they read only
  // constants.
  bool FoldFrom(size_t first);
  // A sentence for the user, once.
  void Note(std::string note);

  Graph Finish() && override;

 private:
  void LowerOperator(const OperatorInfo& op, const SubgraphInfo& subgraph);
  std::vector<Value> LowerOpaque(const OperatorInfo& op, Origin origin,
                                 const std::string& why);
  Tensor AddStored(const TensorInfo& info);

  const Model& model_;
  ConstantFolder constants_;
  // By tensor.
  std::vector<std::optional<Value>> values_;
  std::map<std::tuple<const void*, DType, int64_t>, StorageId> stored_;
  std::map<ResourceName, Resource> resources_;
  // By operator and reason: the first such node.
  std::map<std::pair<std::string, std::string>, std::string> opaque_;
  size_t depth_ = 0;
  bool initializing_ = false;
  int64_t work_ = 0;
};

}  // namespace memplan::tflite
