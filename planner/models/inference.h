// The entry points of a stage that schema/decoder_ports.h describes.
#pragma once

#include "planner/models/decoder_builder.h"

namespace memplan::models {

EntryPoint WriteForward(Stage& stage);
// Prefill, or else decode.
EntryPoint WriteCached(Stage& stage, bool prefills);

}  // namespace memplan::models
