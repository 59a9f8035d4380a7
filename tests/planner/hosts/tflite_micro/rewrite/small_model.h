// Builds .tflite files for the tests of rewrites.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "planner/hosts/tflite_micro/rewrite/draft.h"
#include "planner/hosts/tflite_micro/rewrite/file_tree.h"

namespace memplan::tflite {

// The format's numbers.
enum class WireType : uint8_t { kF32, kI32 = 2, kI16 = 7, kI8 = 9, kI4 = 17 };
enum class WireBuiltin : uint8_t {
  kAdd = 0,
  kConcatenation = 2,
  kConv = 3,
  kDepthwiseConv = 4,
  kFullyConnected = 9,
  kMaxPool = 17,
  kRelu = 19,
  kReshape = 22,
  kCustom = 32,
  kPad = 34,
  kPadV2 = 60,
  kSlice = 65,
  kResizeNearest = 97,
};

template <typename T>
std::string BytesOf(const std::vector<T>& list) {
  return {reinterpret_cast<const char*>(list.data()), list.size() * sizeof(T)};
}

struct ParsedFile {
  explicit ParsedFile(std::string contents)
      : text(std::move(contents)), model(llvm::cantFail(ParseModel(bytes()))) {}
  ParsedFile(const ParsedFile&) = delete;

  std::span<const std::byte> bytes() const {
    return std::as_bytes(std::span(text));
  }
  TreeTable Root() const { return llvm::cantFail(ReadFileTree(bytes())).root; }
  ParsedFile With(const Draft& draft) const {
    return ParsedFile(llvm::cantFail(WriteDraft(bytes(), model, draft)));
  }

  std::string text;
  Model model;
};

class SmallModel {
 public:
  SmallModel() {
    Append(root(), ModelField::kSubgraphs);
    Append(root(), ModelField::kBuffers);
  }

  static TreeTable& Append(TreeTable& table, size_t field,
                           FieldKind kind = FieldKind::kTables) {
    table.Edit(field).kind = kind;
    return table.Edit(field).tables.emplace_back();
  }

  TreeTable& root() { return tree_.root; }
  TreeTable& subgraph() {
    return root().Edit(ModelField::kSubgraphs).tables.back();
  }
  TreeTable& tensor(int i) {
    return subgraph().Edit(SubgraphField::kTensors).tables[i];
  }

  TreeField Text(std::string text, FieldKind kind = FieldKind::kText) {
    return {.kind = kind, .bytes = owned_.emplace_back(std::move(text))};
  }
  template <typename T = int32_t>
  TreeField List(const std::vector<T>& list) {
    TreeField field = Text(BytesOf(list), FieldKind::kNumbers);
    field.width = sizeof(T);
    return field;
  }

  TreeField Buffer(std::string data) {
    Append(root(), ModelField::kBuffers).fields = {
        Text(std::move(data), FieldKind::kData)};
    return NumberField(4, root()[ModelField::kBuffers].tables.size() - 1);
  }
  void Metadata(std::string name, std::string data) {
    const TreeField buffer = Buffer(std::move(data));
    Append(root(), ModelField::kMetadata).fields = {Text(std::move(name)),
                                                    buffer};
  }

  int Tensor(std::string name, const std::vector<int32_t>& shape,
             WireType type = WireType::kI8, std::string data = "") {
    const TreeField buffer = Buffer(std::move(data));
    Append(subgraph(), SubgraphField::kTensors).fields = {
        List(shape), NumberField(1, static_cast<uint8_t>(type)), buffer,
        Text(std::move(name))};
    return subgraph()[SubgraphField::kTensors].tables.size() - 1;
  }
  void Quantize(int i, const std::vector<float>& scales, int64_t zero_point = 0,
                int axis = 0) {
    TreeTable& table =
        Append(tensor(i), TensorField::kQuantization, FieldKind::kTable);
    table.Edit(QuantizationField::kScales) = List(scales);
    table.Edit(QuantizationField::kZeroPoints) =
        List(std::vector(scales.size(), zero_point));
    table.Edit(QuantizationField::kAxis) = NumberField(4, axis);
  }

  // Each operator has a code of its own.
  TreeTable& Operator(WireBuiltin builtin, const std::vector<int32_t>& inputs,
                      const std::vector<int32_t>& outputs,
                      std::string custom = "") {
    const size_t code = root()[ModelField::kCodes].tables.size();
    Append(root(), ModelField::kCodes).fields = {
        NumberField(1, static_cast<uint8_t>(builtin)), Text(std::move(custom))};
    TreeTable& op = Append(subgraph(), SubgraphField::kOperators);
    op.fields = {NumberField(4, code), List(inputs), List(outputs)};
    return op;
  }
  static void Options(TreeTable& op, uint8_t type,
                      std::vector<TreeField> fields) {
    op.Edit(OperatorField::kOptionsType) = NumberField(1, type);
    Append(op, OperatorField::kOptions, FieldKind::kTable).fields =
        std::move(fields);
  }

  void Ports(const std::vector<int32_t>& inputs,
             const std::vector<int32_t>& outputs) {
    subgraph().Edit(SubgraphField::kInputs) = List(inputs);
    subgraph().Edit(SubgraphField::kOutputs) = List(outputs);
  }

  ParsedFile Finish() const {
    return ParsedFile(llvm::cantFail(WriteFileTree(tree_)));
  }

 private:
  FileTree tree_;
  std::deque<std::string> owned_;
};

}  // namespace memplan::tflite
