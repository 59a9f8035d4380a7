#pragma once

#include <memory>

#include "planner/import/pt2/archive.h"
#include "planner/import/pt2/importer.h"

namespace memplan::pt2 {

// Gives each used parameter, buffer and constant its tensor. Those that share
// bytes of an entry share a storage, whose `contents` keeps the archive open.
void BindWeights(const std::shared_ptr<const Archive>& archive,
                 ProgramImporter& importer);

// If the node takes a tensor out of a weight that is a subclass, as torchao's
// are, that tensor becomes a weight of its own. The outer one, which has no
// bytes of its own, then counts only if something else reads it.
bool BindInnerWeight(const SourceNode& node, ProgramImporter& importer);

}  // namespace memplan::pt2
