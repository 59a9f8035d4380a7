// Who shares each process group in a plan of exported ranks.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "runtime/core/plan.h"

namespace memplan {

// The sets of ranks that use one name among themselves, all ascending.
using RankSets = std::vector<std::vector<uint32_t>>;

// By communicators' names. This is all that a plan records of --group.
std::map<std::string, RankSets> NamedGroups(const Plan& plan);

// As --group takes them: "0-3/4,6".
std::string FormatRankSets(const RankSets& sets);

}  // namespace memplan
