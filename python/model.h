#pragma once

#include <nanobind/nanobind.h>

namespace memplan {

// Adds the class `Model`, which memplan/_core.pyi describes.
void DefineModel(nanobind::module_& module);

}  // namespace memplan
