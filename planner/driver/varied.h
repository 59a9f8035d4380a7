// The dimension that `fit` varies, and the values that a model allows of it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/driver/input_file.h"
#include "planner/driver/options.h"
#include "planner/ir/graph.h"
#include "planner/ir/unbound.h"

namespace memplan {

struct Varied {
  // As `--dim` takes it, or a configuration's setting.
  std::string name;
  bool is_setting = false;
  // The least value, which need not be in step with the rest.
  int64_t first = 1;
  Progression rest;

  int64_t count() const {
    return rest.least > rest.most ? 1
                                  : 2 + (rest.most - rest.least) / rest.step;
  }
  int64_t At(int64_t position) const {
    return position == 0 ? first : rest.least + (position - 1) * rest.step;
  }
};

// The options must bind all the other dimensions.
llvm::Expected<Varied> FindVaried(const InputFile& file,
                                  const std::string& vary,
                                  const PlanOptions& options);

// The message of bad input. Any other error stays one.
llvm::Expected<std::string> RefusalIn(llvm::Error error);

}  // namespace memplan
