// The entry points of a stage that decoder.h describes.
#pragma once

#include "planner/parallel/rank_builder.h"

namespace memplan::hf {

EntryPoint WriteForward(Stage& stage);
EntryPoint WritePrefill(Stage& stage);
EntryPoint WriteDecode(Stage& stage);

}  // namespace memplan::hf
