#pragma once

#include "runtime/core/plan.h"

namespace memplan {

// The status's message, or that of the model's assertion if one has failed.
inline const char* MessageOf(const Status& status, const Program& program) {
  if (status.code != Code::kIndexOutOfRange || !status.step) {
    return status.message;
  }
  const flatbuffers::String* text =
      program.AttributesOf(program.steps[*status.step]).arguments();
  return text != nullptr && text->size() > 0 ? text->c_str() : status.message;
}

}  // namespace memplan
