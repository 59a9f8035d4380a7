// The weights that an archive holds.

#include <algorithm>
#include <map>
#include <span>
#include <vector>

#include "llvm/ADT/StringSet.h"
#include "planner/import/pt2/lower.h"
#include "planner/ir/refusal.h"

namespace memplan::pt2 {
namespace {

constexpr const char* kPickled =
    "is pickled or not listed, and memplan never unpickles; export plain "
    "tensors with PyTorch 2.9 or newer";

// A weight that has data: `tensor` and `bytes` count from its entry's start.
struct Saved {
  llvm::StringRef name;
  ValueId id{};
  Tensor tensor;
  ByteRange bytes;
};

void BindWithoutData(llvm::StringRef name, ValueId id, const char* reason,
                     ProgramImporter& importer) {
  const Tensor tensor =
      importer.AddLike(name.str(), importer.Example(id), Space::kWeight);
  Storage& storage = importer.graph().storage(tensor.storage);
  if (!IsContiguous(tensor.layout())) {
    storage.shape = {ElementCount(tensor.shape)};
  }
  storage.contents = [empty = storage.size_bytes() == 0, name = name.str(),
                      reason](ByteSink) -> llvm::Error {
    if (empty) return llvm::Error::success();
    return BadInput("weight '{0}' {1}", name, reason);
  };
  importer.Bind(id, tensor);
}

// `group` covers `span` of the entry.
void BindGroup(const std::shared_ptr<const Archive>& archive,
               const std::string& entry, std::span<const Saved> group,
               ByteRange span, ProgramImporter& importer) {
  for (const Saved& saved : group) {
    span.begin -= span.begin % ElementBytes(saved.tensor.dtype);
  }
  const Saved& first = group.front();
  const bool one_type = std::ranges::all_of(group, [&](const Saved& saved) {
    return saved.tensor.dtype == first.tensor.dtype;
  });
  const DType dtype = one_type ? first.tensor.dtype : DType::kU8;
  const auto whole = std::ranges::find_if(group, [&](const Saved& saved) {
    return saved.bytes.size() == span.size() &&
           IsContiguous(saved.tensor.layout());
  });
  Graph& graph = importer.graph();
  const StorageId id =
      (whole != group.end()
           ? graph.AddTensor(whole->name.str(), whole->tensor.dtype,
                             whole->tensor.shape, Space::kWeight)
           : graph.AddTensor(first.name.str(), dtype,
                             {span.size() / ElementBytes(dtype)},
                             Space::kWeight))
          .storage;
  graph.storage(id).contents = [archive, entry,
                                span](ByteSink sink) -> llvm::Error {
    try {
      archive->Stream(entry, span, sink);
    } catch (const Refusal& refusal) {
      return BadInput("{0}", refusal.what());
    }
    return llvm::Error::success();
  };
  for (const Saved& saved : group) {
    Tensor tensor = saved.tensor;
    tensor.storage = id;
    tensor.offset -= span.begin / ElementBytes(tensor.dtype);
    importer.Bind(saved.id, tensor);
  }
}

// Weights whose bytes lie apart get storages apart, so that neither the gaps
// are kept nor all become state when one is written.
void BindEntry(const std::shared_ptr<const Archive>& archive,
               const std::string& entry, std::vector<Saved> weights,
               ProgramImporter& importer) {
  std::ranges::stable_sort(
      weights, {}, [](const Saved& saved) { return saved.bytes.begin; });
  for (auto first = weights.begin(); first != weights.end();) {
    ByteRange span = first->bytes;
    auto last = first + 1;
    for (; last != weights.end() && last->bytes.begin < span.end; ++last) {
      span.end = std::max(span.end, last->bytes.end);
    }
    BindGroup(archive, entry, {first, last}, span, importer);
    first = last;
  }
}

}  // namespace

void BindWeights(const std::shared_ptr<const Archive>& archive,
                 ProgramImporter& importer) {
  const Program& program = importer.program();
  std::map<std::string, std::vector<Saved>> by_entry;
  for (size_t i = 0; i < program.input_specs.size(); ++i) {
    const auto [kind, name] = program.input_specs[i];
    const ValueId id = program.graph.inputs[i].value;
    if (kind != InputSpec::Kind::kWeight || !program.value(id).used) continue;
    const auto found = program.payloads.find(name);
    if (found == program.payloads.end() || found->second.pickled) {
      BindWithoutData(name, id, kPickled, importer);
      continue;
    }
    const auto& [entry, pickled, value] = found->second;
    if (!value.fault.empty()) Refuse("weight '{0}' {1}", name, value.fault);
    const std::optional<int64_t> size = archive->SizeBytes(entry);
    if (!size) {
      Refuse("it lacks '{0}', the data of weight '{1}'; save the model again",
             entry, name);
    }
    const ByteRange bytes = Extent(value.example.layout());
    if (*size == 0 || bytes.empty() || value.device == "meta") {
      BindWithoutData(name, id,
                      "has no data: the model was exported on the meta device "
                      "or with fake tensors; export it with its weights",
                      importer);
    } else if (bytes.end > *size) {
      Refuse(
          "weight '{0}' needs {1} bytes of '{2}', which has {3}; save the "
          "model again",
          name, bytes.end, entry, *size);
    } else {
      by_entry[entry].push_back({name, id, value.example, bytes});
    }
  }
  for (auto& [entry, weights] : by_entry) {
    BindEntry(archive, entry, std::move(weights), importer);
  }
}

bool BindInnerWeight(const SourceNode& node, ProgramImporter& importer) {
  if (node.target != "export.access_subclass_inner_tensor.default" ||
      node.arguments.size() != 2 || node.results.size() != 1 ||
      !node.arguments[0].argument.is_tensor()) {
    return false;
  }
  const Storage& outer = importer.graph().storage(
      importer.TensorOf(node.arguments[0].argument.value).storage);
  if (outer.space != Space::kWeight) return false;
  const std::string name =
      outer.name + "." + node.arguments[1].argument.text.str();
  const ValueId id = node.results[0];
  const auto [known, added] = importer.inner_weights().try_emplace(name, id);
  if (added) {
    BindWithoutData(name, id, kPickled, importer);
  } else {
    importer.Bind(id, importer.TensorOf(known->second));
  }
  return true;
}

std::vector<SavedWeight> ListSavedWeights(const Archive& archive,
                                          const Program& program) {
  std::vector<SavedWeight> saved;
  llvm::StringSet<> entries;
  // So that tied weights get the name by which steps read them.
  for (const bool used : {true, false}) {
    for (size_t i = 0; i < program.input_specs.size(); ++i) {
      const InputSpec& spec = program.input_specs[i];
      if (spec.kind != InputSpec::Kind::kWeight) continue;
      const SourceValue& value = program.value(program.graph.inputs[i].value);
      if (value.used != used) continue;
      int64_t bytes = 0;
      if (const auto payload = program.payloads.find(spec.name);
          payload != program.payloads.end()) {
        bytes = archive.SizeBytes(payload->second.entry).value_or(0);
        if (bytes > 0 && !entries.insert(payload->second.entry).second)
          continue;
      }
      if (bytes == 0 && value.fault.empty()) {
        bytes = Extent(value.example.layout()).size();
      }
      saved.push_back({spec.name.str(), bytes});
    }
  }
  return saved;
}

}  // namespace memplan::pt2
