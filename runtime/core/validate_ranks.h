// The part of Validate that concerns several ranks.
#pragma once

#include "runtime/core/plan.h"

namespace memplan {

// Of a step that communicates and has passed SignatureFault.
Status ValidateTransfer(const Program& program, const fb::Step& step);

// Of an entry point whose ports are valid.
Status ValidateShardings(const Program& program, const fb::EntryPoint& entry);

// Of a plan whose programs are valid.
Status ValidateRanks(const fb::Plan& plan);

}  // namespace memplan
