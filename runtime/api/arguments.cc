#include "runtime/api/arguments.h"

#include <algorithm>
#include <iterator>

namespace memplan::api {

static_assert(static_cast<int>(Code::kRankLost) == MEMPLAN_RANK_LOST);
static_assert(static_cast<int>(DType::kF64) == MEMPLAN_F64);
static_assert(kWorkspaceAlignment == MEMPLAN_WORKSPACE_ALIGNMENT);
static_assert(kWidestElementBytes == MEMPLAN_WEIGHTS_ALIGNMENT);

Status ExpectRank(const memplan_plan* handle, uint32_t rank) {
  MEMPLAN_TRY(Expect(handle != nullptr, "the plan is null"));
  return Expect(rank < PlanOf(handle).rank_count(),
                "the plan has no such rank");
}

const char* TextOf(const Plan& plan, uint32_t index) {
  const std::string_view text = plan.string(index);
  return text.empty() ? "" : text.data();
}

uint32_t ExternalCount(const Program& program) {
  uint32_t count = 0;
  for (const fb::Buffer& buffer : program.buffers) {
    if (buffer.space() == Space::kCaller) {
      count = std::max<uint32_t>(count, buffer.pool() + 1);
    }
  }
  return count;
}

Status Describe(const TensorRef& tensor, const char* name,
                memplan_tensor* out) {
  MEMPLAN_TRY(ExpectStruct(out));
  *out = {.size = out->size, .name = name, .present = tensor.present()};
  if (!tensor.present()) return {};
  out->contiguous = IsContiguous(tensor);
  out->writable = Writes(tensor.access);
  out->dtype = static_cast<memplan_dtype>(tensor.dtype);
  out->axis_count = tensor.rank();
  out->shape = tensor.shape.data();
  out->strides = tensor.strides.data();
  // A view that repeats its elements can have more than any memory holds.
  if (__builtin_mul_overflow(ElementCount(tensor.shape),
                             ElementBytes(tensor.dtype), &out->bytes)) {
    out->bytes = UINT64_MAX;
  }
  out->data = tensor.data;
  return {};
}

memplan_code Report(const Status& status, memplan_error* error,
                    const char* operation) {
  const auto code = static_cast<memplan_code>(status.code);
  if (status.ok() || !ExpectStruct(error).ok()) return code;
  error->code = code;
  // snprintf would be a third of the core's size in firmware.
  char* next = error->message;
  const auto append = [&](const char* text) {
    while (*text != '\0' && next + 1 < std::end(error->message))
      *next++ = *text++;
    *next = '\0';
  };
  if (status.step) {
    char digits[11] = {};
    char* first = std::end(digits) - 1;
    for (uint32_t rest = *status.step; rest > 0 || *first == '\0'; rest /= 10) {
      *--first = static_cast<char>('0' + rest % 10);
    }
    append("step ");
    append(first);
    append(*operation != '\0' ? ", " : "");
    append(operation);
    append(": ");
  }
  append(status.message);
  return code;
}

}  // namespace memplan::api
