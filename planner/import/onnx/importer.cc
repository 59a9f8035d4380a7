#include "planner/import/onnx/importer.h"

#include <algorithm>
#include <bit>

#include "schema/limits.h"

namespace memplan::onnx {

OnnxValue OnnxValue::Sequence(OnnxValues items) {
  CheckSequenceLength(std::ssize(items));
  OnnxValue sequence;
  for (const OnnxValue& item : items) {
    if (item.items) Refuse("a sequence cannot hold sequences");
    sequence.sizing.Merge(item.sizing);
  }
  sequence.items = std::make_shared<const OnnxValues>(std::move(items));
  return sequence;
}

void CheckSequenceLength(int64_t length) {
  constexpr int64_t kMaxItems = 1 << 16;
  if (length <= kMaxItems) return;
  Refuse("a sequence has {0} tensors; the limit is {1}", length, kMaxItems);
}

Sizing Site::sizing() const {
  Sizing merged;
  for (const std::optional<OnnxValue>& input : inputs) {
    if (input) merged.Merge(input->sizing);
  }
  return merged;
}

std::string Describe(const OnnxValue& value) {
  if (value.items) return Format("a sequence of {0}", value.items->size());
  return value.type.name() + FormatShape(value.shape);
}

void CheckShape(Type type, const Dims& shape) {
  if (shape.size() > kMaxRank) {
    Refuse("a tensor has {0} axes; the limit is {1}", shape.size(), kMaxRank);
  }
  // Even an empty tensor has strides, which must not overflow.
  int64_t room = kMaxBytes / ElementBytes(type.dtype());
  for (const int64_t extent : shape) {
    if (extent < 0)
      RefuseShapes("the shape {0} is negative", FormatShape(shape));
    room /= std::max<int64_t>(extent, 1);
  }
  if (room == 0) Refuse("the size of {0} overflows", FormatShape(shape));
}

OnnxValue ModelImporter::Add(std::string name, Type type, const Dims& shape) {
  CheckShape(type, shape);
  const Dims stored =
      type.packed() ? Dims{(ElementCount(shape) * type.bits() + 7) / 8} : shape;
  return {type, shape, graph_.AddTensor(std::move(name), type.dtype(), stored)};
}

OnnxValue ModelImporter::Weight(const SourceTensor& tensor,
                                const std::string& name) {
  if (weights_.contains(&tensor)) return weights_.at(&tensor);
  try {
    if (!tensor.fault.empty()) Refuse("{0}", tensor.fault);
    OnnxValue value = AddWeight(name, Type::FromCode(tensor.type_code),
                                tensor.shape, tensor.contents);
    Storage& storage = graph_.storage(value.tensor.storage);
    const int64_t bytes = storage.size_bytes();
    if (tensor.stored_bytes.value_or(bytes) != bytes) {
      Refuse("{0} takes {1} bytes, but its data has {2}", Describe(value),
             bytes, *tensor.stored_bytes);
    }
    if (!tensor.location.empty()) {
      storage.contents = ExternalContents(model_path_, tensor, bytes);
    }
    return weights_[&tensor] = std::move(value);
  } catch (const Refusal& refusal) {
    Refuse("tensor '{0}': {1}", name, refusal.what());
  }
}

OnnxValue ModelImporter::AddWeight(std::string name, Type type,
                                   const Dims& shape, Contents contents) {
  OnnxValue value = Add(std::move(name), type, shape);
  Storage& storage = graph_.storage(value.tensor.storage);
  storage.space = Space::kWeight;
  storage.contents = std::move(contents);
  return value;
}

Tensor ModelImporter::Literal(std::string name, DType dtype, const Dims& shape,
                              const std::vector<Scalar>& elements) {
  // Stored in the widest type of its kind, and cast as any constant is.
  const DType wide = IsFloat(dtype) ? DType::kF64 : DType::kI64;
  Tensor stored = AddWeight(name, wide, shape).tensor;
  Require(IsComputeType(dtype) && ElementCount(shape) == std::ssize(elements));
  std::vector<int64_t> words;
  for (const Scalar& element : elements) {
    words.push_back(IsFloat(dtype) ? std::bit_cast<int64_t>(element.real)
                                   : element.integer);
  }
  graph_.storage(stored.storage).contents =
      [words = std::move(words)](ByteSink sink) {
        sink({reinterpret_cast<const char*>(words.data()), 8 * words.size()});
        return llvm::Error::success();
      };
  if (dtype == wide) return stored;
  Tensor cast = Add(std::move(name), dtype, shape).tensor;
  constants_.Fold(
      Node{.op = Op::kCopy, .operands = {Read(stored), Write(cast)}});
  return cast;
}

}  // namespace memplan::onnx
