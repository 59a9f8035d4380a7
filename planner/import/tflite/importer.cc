#include "planner/import/tflite/importer.h"

#include <algorithm>

#include "llvm/ADT/STLExtras.h"
#include "schema/limits.h"

namespace memplan::tflite {

ModelImporter::ModelImporter(const Model& model)
    : GraphImporter("round"),
      model_(model),
      constants_(graph_),
      values_(model.tensors.size()) {
  for (const TensorInfo& info : model.tensors) {
    // Even an empty tensor has strides, which must not overflow.
    int64_t room = int64_t{1} << 40;
    for (const int64_t extent : info.shape) {
      room /= std::max<int64_t>(extent, 1);
    }
    if (room == 0 || info.shape.size() > kMaxRank) {
      throw Unlowerable(Format("'{0}' has too many axes or too long ones, {1}",
                               info.name, FormatShape(info.shape)));
    }
  }
}

Tensor ModelImporter::AddFor(const TensorInfo& info, Space space) {
  return graph_.AddTensor(info.name, info.dtype, info.shape, space);
}

Tensor ModelImporter::AddState(const TensorInfo& info) {
  Tensor state = AddFor(info, Space::kState);
  const auto fill = static_cast<char>(info.ZeroPoint(0));
  if (fill == 0 || ElementBytes(info.dtype) > 1) return state;
  graph_.storage(state.storage).contents =
      [fill, size = ElementCount(info.shape)](ByteSink sink) {
        const std::string piece(std::min<int64_t>(size, 1 << 16), fill);
        for (int64_t left = size; left > 0; left -= std::ssize(piece)) {
          sink(std::string_view(piece).substr(0, left));
        }
        return llvm::Error::success();
      };
  return state;
}

Tensor ModelImporter::AddStored(const TensorInfo& info) {
  const int64_t count = ElementCount(info.shape);
  DType dtype = DType::kU8;
  Dims shape = {info.bytes};
  if (info.packed_bits == 0 && info.bytes >= count * ElementBytes(info.dtype)) {
    dtype = info.dtype;
    shape = info.shape;
  } else if (info.packed_bits == 4 && info.dtype == DType::kI8 &&
             info.bytes >= count / 2 && !info.shape.empty() &&
             info.shape.back() % 2 == 0) {
    dtype = DType::kI4x2;
    shape = info.shape;
    shape.back() /= 2;
  }
  const int64_t bytes = ElementCount(shape) * ElementBytes(dtype);
  const std::tuple key(info.data.data(), dtype, bytes);
  if (stored_.contains(key) && !info.data.empty()) {
    return {stored_[key], dtype, shape, ContiguousStrides(shape)};
  }
  Tensor weight = graph_.AddTensor(info.name, dtype, shape, Space::kWeight);
  stored_[key] = weight.storage;
  graph_.storage(weight.storage).contents =
      [data = info.data.substr(0, bytes), bytes,
       name = info.name](ByteSink sink) -> llvm::Error {
    if (std::ssize(data) < bytes) {
      return BadInput("the data of '{0}' is in another file", name);
    }
    sink(data);
    return llvm::Error::success();
  };
  return weight;
}

Value ModelImporter::Find(TensorIndex index) {
  std::optional<Value>& value = values_[index];
  if (value) return *value;
  const TensorInfo& info = model_.tensors[index];
  if (info.home == Home::kVariable) {
    value = Value{AddState(info)};
  } else if (info.home == Home::kConstant || info.bytes == 0) {
    value = Value{AddStored(info)};
  } else {
    throw Unlowerable(Format("nothing writes '{0}'", info.name));
  }
  return *value;
}

Resource& ModelImporter::ResourceNamed(const OperatorInfo& handle) {
  Resource& resource = resources_[NameOfResource(handle)];
  if (resource.name.empty()) {
    resource.name = model_.tensors[handle.outputs.front()].name;
  }
  return resource;
}

bool ModelImporter::FoldFrom(size_t first) {
  std::vector<Node>& nodes = entry().nodes;
  if (!constants_.Fold(llvm::ArrayRef<Node>(nodes).drop_front(first))) {
    return false;
  }
  nodes.resize(first);
  return true;
}

void ModelImporter::Note(std::string note) {
  if (!llvm::is_contained(graph_.notes, note)) {
    graph_.notes.push_back(std::move(note));
  }
}

Graph ModelImporter::Finish() && {
  for (const auto& [cause, node] : opaque_) {
    graph_.notes.push_back(
        Format("{0} does not run, as in '{1}': {2}. Convert the model without "
               "it, give the runtime a kernel of your own, or plan for TFLite "
               "Micro with --runtime host",
               cause.first, node, cause.second));
  }
  graph_.weights_hold_literals = true;
  return std::move(*this).GraphImporter::Finish();
}

}  // namespace memplan::tflite
