// How messages and reports name the parts of a plan.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <system_error>

#include "llvm/Support/Error.h"
#include "runtime/core/plan.h"

namespace memplan {

// Text from a model as valid UTF-8 that cannot steer a terminal.
std::string Printable(std::string_view text);

// Borrows the plan.
class Names {
 public:
  Names(const Plan& plan, const Program& program)
      : plan_(&plan), program_(program) {}

  std::string Text(uint32_t string) const {
    return Printable(plan_->string(string));
  }
  std::string Buffer(uint32_t buffer) const {
    return Text(program_.buffers[buffer].name());
  }
  const fb::Origin& OriginOf(uint32_t step) const {
    return *program_.table->origins()->Get(program_.steps[step].origin());
  }

  // The source operator, or else the primitive.
  std::string Operator(uint32_t step) const;
  // "model.py:12", or empty.
  std::string SourceLine(uint32_t step) const;
  // "step 7 (aten.mm.default 'mm_1' at model.py:12)".
  std::string Step(uint32_t step) const;
  // The step that failed, and why.
  std::string Failure(const Status& status) const;

 private:
  const Plan* plan_;
  Program program_;
};

// A failure of the runtime as an error of the right kind. With `names`, it
// says which step failed.
llvm::Error ToError(const Status& status, const Names* names = nullptr);

// The status behind an error from ToError. Any other error gets the nearest.
Code CodeOf(std::error_code code);

}  // namespace memplan
