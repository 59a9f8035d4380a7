#pragma once

#include "runtime/core/device.h"

namespace memplan {

Device& CpuDevice();

}  // namespace memplan
