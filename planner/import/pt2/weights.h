#pragma once

#include <memory>

#include "planner/import/pt2/archive.h"
#include "planner/import/pt2/builder.h"

namespace memplan::pt2 {

// Gives each used parameter, buffer and constant its tensor. Those that share
// bytes of an entry share a storage, whose `contents` keeps the archive open.
void BindWeights(const std::shared_ptr<const Archive>& archive,
                 Builder& builder);

}  // namespace memplan::pt2
