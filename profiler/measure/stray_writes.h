// Finds writes outside a live buffer, and the steps that made them.
#pragma once

#include <span>

#include "llvm/ADT/STLFunctionalExtras.h"
#include "profiler/measure/margin_device.h"
#include "profiler/measure/profile.h"
#include "profiler/measure/tracer.h"
#include "profiler/verify/lives.h"

namespace memplan {

// What memory holds where nothing is live: unlikely as a result in any type.
inline constexpr std::byte kUntouched{0xA5};

// A kernel's fault: a change to any byte of the arenas, the state, the external
// inputs or the margins that is no element of its step's results. It takes one
// run, and a second if there is a step to name. The session must have been
// loaded on `device`; `prepare` readies it for a run. `values` are those of a
// traced run, if one ended, and `lives` those that the plan gives.
llvm::Error FindStrayWrites(Session& session, const MarginDevice& device,
                            llvm::function_ref<llvm::Error()> prepare,
                            std::span<const ObservedValue> values,
                            std::span<const Life> lives, Findings& findings);

// A plan's fault: a step that ran and wrote a buffer at a time when its bytes
// were another's. `lives` are in order of their beginnings.
void FindUntimelyWrites(const Session& session, std::span<const Life> lives,
                        std::span<const StepTime> steps_run,
                        Findings& findings);

}  // namespace memplan
