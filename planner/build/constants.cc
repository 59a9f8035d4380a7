#include "planner/build/constants.h"

#include <algorithm>
#include <utility>

#include "schema/support/digest.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

std::optional<Tensor> FindMadeWeight(const Graph& graph,
                                     const std::string& name, DType dtype,
                                     const Dims& shape) {
  for (size_t id = 0; id < graph.storages.size(); ++id) {
    const Storage& storage = graph.storages[id];
    if (storage.space == Space::kWeight && storage.name == name &&
        storage.dtype == dtype && storage.shape == shape) {
      return Tensor{static_cast<StorageId>(id), dtype, shape,
                    ContiguousStrides(shape)};
    }
  }
  return {};
}

}  // namespace

Tensor AddConstantBytes(Graph& graph, const char* kind, DType dtype,
                        const Dims& shape, std::string bytes) {
  Digest digest;
  digest.AddBytes(bytes);
  std::string name = Format("{0}.{1:x-16}", kind, digest.value());
  if (auto made = FindMadeWeight(graph, name, dtype, shape)) return *made;
  Tensor made = graph.AddTensor(std::move(name), dtype, shape, Space::kWeight);
  graph.storage(made.storage).contents = [bytes =
                                              std::move(bytes)](ByteSink sink) {
    sink(bytes);
    return llvm::Error::success();
  };
  return made;
}

Tensor AddConverted(Graph& graph, StorageId source, const char* suffix,
                    DType dtype, const Dims& shape,
                    std::function<std::string(std::string)> convert) {
  const Storage original = graph.storage(source);
  std::string name = original.name + suffix;
  // Until a reader finishes, two storages may have one name.
  if (std::ranges::count(graph.storages, original.name, &Storage::name) == 1) {
    if (auto made = FindMadeWeight(graph, name, dtype, shape)) return *made;
  }
  Tensor made = graph.AddTensor(std::move(name), dtype, shape, Space::kWeight);
  if (!original.contents) return made;
  graph.storage(made.storage).contents =
      [read = original.contents,
       convert = std::move(convert)](ByteSink sink) -> llvm::Error {
    std::string bytes;
    if (llvm::Error error =
            read([&](std::string_view piece) { bytes += piece; })) {
      return error;
    }
    sink(convert(std::move(bytes)));
    return llvm::Error::success();
  };
  return made;
}

}  // namespace memplan
