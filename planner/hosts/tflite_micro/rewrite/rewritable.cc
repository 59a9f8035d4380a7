#include "planner/hosts/tflite_micro/rewrite/rewritable.h"

#include <cstdint>
#include <string_view>

#include "llvm/ADT/STLExtras.h"
#include "planner/hosts/tflite_micro/offline_plan.h"
#include "planner/import/tflite/model_generated.h"
#include "schema/support/error.h"

namespace memplan::tflite {
namespace {

// What refers to tensors, buffers or operators in a way that we cannot follow.
struct Obstacle {
  std::string_view name;
  const char* why;
};

constexpr Obstacle kMetadataObstacles[] = {
    {"COMPRESSION_METADATA", "its weights are compressed"},
    {"model_control_dependencies", "its metadata fixes its operators' order"},
};
constexpr Obstacle kCustomObstacles[] = {
    {"ethos-u", "Vela has compiled it for an Ethos-U"},
    {"TFLM_DECODE", "its weights are compressed"},
};

std::optional<std::string> TensorObstacle(const TensorInfo& tensor) {
  if (tensor.sparse) return Format("the tensor '{0}' is sparse", tensor.name);
  if (tensor.external_buffer != 0) {
    return Format("the data of '{0}' is in another file", tensor.name);
  }
  if (tensor.quantization && tensor.quantization->details_type() != 0) {
    return Format("'{0}' is quantised in blocks or in a custom way",
                  tensor.name);
  }
  return std::nullopt;
}

std::optional<std::string> OperatorObstacle(const OperatorInfo& op) {
  for (const Obstacle& obstacle : kCustomObstacles) {
    if (op.IsCustom(obstacle.name)) return obstacle.why;
  }
  if (op.table->more_options() != nullptr) {
    return Format("{0} has StableHLO's options", op.name);
  }
  if (op.table->file_offset() > 1) {
    return Format("the options of {0} lie outside the FlatBuffer", op.name);
  }
  if (op.outputs.size() != flatbuffers::VectorLength(op.table->outputs())) {
    return Format("{0} omits one of its results", op.name);
  }
  return std::nullopt;
}

std::optional<std::string> ModelObstacle(const Model& model) {
  for (const TensorInfo& tensor : model.tensors) {
    if (auto why = TensorObstacle(tensor)) return why;
  }
  for (const SubgraphInfo& subgraph : model.subgraphs) {
    for (const OperatorInfo& op : subgraph.operators) {
      if (auto why = OperatorObstacle(op)) return why;
    }
  }
  for (const wire::Buffer* buffer : model.buffers) {
    if (buffer->file_offset() > 1) return "it has data outside the FlatBuffer";
  }
  for (const wire::Metadata* entry : model.metadata) {
    for (const Obstacle& obstacle : kMetadataObstacles) {
      if (flatbuffers::GetStringView(entry->name()) == obstacle.name) {
        return obstacle.why;
      }
    }
  }
  return std::nullopt;
}

}  // namespace

llvm::Expected<FileTree> ReadRewritable(std::span<const std::byte> file,
                                        const Model& model) {
  if (const auto why = ModelObstacle(model)) return BadInput("{0}", *why);
  MEMPLAN_ASSIGN_OR_RETURN(FileTree tree, ReadFileTree(file));
  bool sound = llvm::all_of(model.metadata, [&](const wire::Metadata* entry) {
    return IsPlan(*entry) || entry->buffer() < model.buffers.size();
  });
  const TreeField& old_metadata = tree.root[ModelField::kOldMetadata];
  for (size_t i = 0; i < old_metadata.count(); ++i) {
    sound &= static_cast<uint32_t>(old_metadata.Word(i)) < model.buffers.size();
  }
  if (!sound) return BadInput("its metadata names a buffer that it lacks");
  ForEachSignaturePort(tree.root, [&](const TreeField& tensor) {
    sound &= tensor.number < model.subgraphs[0].end;
  });
  if (!sound) return BadInput("a signature names a tensor that it lacks");
  return tree;
}

std::optional<std::string> WhyNotRewritable(std::span<const std::byte> file,
                                            const Model& model) {
  llvm::Expected<FileTree> tree = ReadRewritable(file, model);
  if (tree) return std::nullopt;
  return llvm::toString(tree.takeError());
}

}  // namespace memplan::tflite
