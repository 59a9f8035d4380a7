#pragma once

#include <cstddef>
#include <functional>

#include "llvm/Support/JSON.h"

namespace memplan {

// A JSON list whose objects are made as they are printed. Each would take
// kilobytes to hold, and a job can have 65,536 ranks.
struct JsonRows {
  size_t size = 0;
  std::function<llvm::json::Object(size_t)> at;

  llvm::json::Array All() const {
    llvm::json::Array all;
    for (size_t i = 0; i < size; ++i) all.push_back(at(i));
    return all;
  }
};

}  // namespace memplan
