#include "planner/import/pt2/saved_weights.h"

#include "llvm/ADT/StringSet.h"

namespace memplan::pt2 {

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
