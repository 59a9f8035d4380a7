// Between the C API's arguments and the core's types.
#pragma once

#include <bit>
#include <cstddef>
#include <span>

#include "memplan/runtime.h"
#include "runtime/core/backend.h"
#include "runtime/core/plan.h"

namespace memplan::api {

inline Status Expect(bool holds, const char* message) {
  return holds ? Status{} : Status{Code::kBadArgument, message};
}

// A caller's struct may end before the fields that were appended since its
// release. Such a field must make the struct larger, so it cannot lie in the
// final padding.
template <typename Struct>
Status ExpectStruct(const Struct* given, size_t least_bytes = sizeof(Struct)) {
  return Expect(given != nullptr && given->size >= least_bytes,
                "a struct is null, or its first field is not its size");
}

// A plan is one pointer, which serves as its handle.
inline const memplan_plan* HandleOf(const Plan& plan) {
  return std::bit_cast<const memplan_plan*>(plan);
}
inline Plan PlanOf(const memplan_plan* handle) {
  return std::bit_cast<Plan>(handle);
}

Status ExpectRank(const memplan_plan* handle, uint32_t rank);

inline std::span<const std::byte> BytesAt(const void* data, size_t bytes) {
  return {static_cast<const std::byte*>(data), data != nullptr ? bytes : 0};
}
inline std::span<std::byte> BytesOf(const memplan_region& region) {
  return {static_cast<std::byte*>(region.data),
          region.data != nullptr ? region.bytes : 0};
}

// Terminated, as FlatBuffers' strings are.
const char* TextOf(const Plan& plan, uint32_t index);

uint32_t ExternalCount(const Program& program);

Status Describe(const TensorRef& tensor, const char* name, memplan_tensor* out);

// `operation` names the status's step.
memplan_code Report(const Status& status, memplan_error* error,
                    const char* operation = "");

}  // namespace memplan::api
