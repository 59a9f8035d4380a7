#pragma once

#include <memory>
#include <vector>

#include "planner/import/pt2/archive.h"
#include "planner/import/pt2/importer.h"
#include "planner/import/pt2/program.h"
#include "planner/ir/graph.h"

namespace memplan::pt2 {

// Gives each used parameter, buffer and constant its tensor. Those that share
// bytes of an entry share a storage, whose `contents` keeps the archive open.
void BindWeights(const std::shared_ptr<const Archive>& archive,
                 ProgramImporter& importer);

// If the node takes a tensor out of a weight that is a subclass, as torchao's
// are, that tensor becomes a weight of its own. The outer one, which has no
// bytes of its own, then counts only if something else reads it.
bool BindInnerWeight(const SourceNode& node, ProgramImporter& importer);

// Every parameter, buffer and constant, used or not. Those that share an entry
// of the archive are one, and one without data has the size of its shape.
std::vector<SavedWeight> ListSavedWeights(const Archive& archive,
                                          const Program& program);

}  // namespace memplan::pt2
