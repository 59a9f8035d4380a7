// An ONNX file as plain values. All text is valid UTF-8.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "planner/ir/graph.h"

namespace memplan::onnx {

struct SourceTensor {
  std::string name;
  int type_code = 0;
  Dims shape;
  // Why it cannot be used. An unused tensor may have a fault.
  std::string fault;
  // Gives what the file holds, whose length is unchecked. Empty for no data.
  Contents contents;
  // Unknown for external data that does not say.
  std::optional<int64_t> stored_bytes;
  // Where the data is, unless it is in the model's own file.
  std::string location;
  int64_t offset = 0;
};

// A number, a symbol, or neither.
struct SourceExtent {
  std::optional<int64_t> number;
  std::string symbol;
};

// What the file says of a value.
struct ValueInfo {
  std::string name;
  // "a sequence", for example; empty for a tensor.
  std::string other_kind;
  // 0 if it does not say.
  int type_code = 0;
  std::optional<std::vector<SourceExtent>> shape;
};

struct SourceGraph;

struct Attribute {
  // ONNX's numbers.
  enum class Kind {
    kReal = 1,
    kInt = 2,
    kText = 3,
    kTensor = 4,
    kGraph = 5,
    kReals = 6,
    kInts = 7,
    kTexts = 8,
  };

  std::string name;
  // The attribute of the enclosing function that it stands for, if any.
  std::string reference;
  Kind kind{};
  // A single value is a list of one.
  Dims ints;
  std::vector<double> reals;
  std::vector<std::string> texts;
  std::vector<SourceTensor> tensors;
  std::vector<SourceGraph> graphs;
};

struct SourceNode {
  // Empty for the default domain.
  std::string domain;
  std::string op;
  std::string overload;
  // An empty name leaves an operand out.
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<Attribute> attributes;
  // Its `op` is qualified by the domain.
  Origin origin;
};

struct SourceGraph {
  // In the main graph, without those that have an initializer.
  std::vector<ValueInfo> inputs;
  std::vector<std::string> outputs;
  std::map<std::string, SourceTensor> initializers;
  // Of outputs and intermediate values.
  std::map<std::string, ValueInfo> infos;
  // Each after those that it reads from.
  std::vector<SourceNode> nodes;
  // The names that it, or a graph inside it, takes from an enclosing graph.
  std::set<std::string> captures;
};

// Versions by domain.
using Opsets = std::map<std::string, int64_t>;

struct SourceFunction {
  SourceGraph body;
  std::vector<Attribute> defaults;
  Opsets opsets;
};

struct Model {
  SourceGraph graph;
  Opsets opsets;
  // By domain, name and overload.
  std::map<std::tuple<std::string, std::string, std::string>, SourceFunction>
      functions;
  // Of the file.
  int64_t size_bytes = 0;
};

// Leaves the main graph's raw data where it is in the mapped file.
Model ParseModel(const std::string& path);

// Sorts the nodes, keeping their order where it is valid, and finds the
// captures. Refuses a cycle, or a name that is defined twice.
void SortNodes(SourceGraph& graph);

// Of operators, attributes, edges and shapes; not of names or of weights' data.
uint64_t Fingerprint(const Model& model, const std::vector<DimBinding>& dims,
                     uint64_t shapes_digest);

// Every initializer and tensor attribute, used or not, in subgraphs and
// functions too. Shapes and axes are no weights, and are left out.
std::vector<SavedWeight> ListSavedWeights(const Model& model);

// See OnnxDataFiles.
std::vector<std::string> DataFiles(const std::string& path);

// Streams `size_bytes` of a tensor whose data is in a file beside the model.
// Refuses at once a location that leaves the model's folder. The file is not
// looked at until the result is called.
Contents ExternalContents(const std::string& model_path,
                          const SourceTensor& tensor, int64_t size_bytes);

}  // namespace memplan::onnx
