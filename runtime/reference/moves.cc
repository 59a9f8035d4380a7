// The kernels that move elements without converting them.

#include <cstring>

#include "runtime/reference/kernels.h"
#include "runtime/reference/runs.h"

namespace memplan::reference {
namespace {

[[gnu::always_inline]] inline void MoveElement(const void* from, std::byte* to,
                                               size_t width) {
  // A size that the compiler knows needs no call.
  switch (width) {
    case 1:
      std::memcpy(to, from, 1);
      break;
    case 2:
      std::memcpy(to, from, 2);
      break;
    case 4:
      std::memcpy(to, from, 4);
      break;
    default:
      std::memcpy(to, from, width);
  }
}

}  // namespace

Status Move(const Call& call) {
  const auto width =
      static_cast<ptrdiff_t>(ElementBytes(call.operands[CopyOp::kY].dtype));
  // In place, the two have the same elements.
  if (call.operands[CopyOp::kX].data == call.operands[CopyOp::kY].data)
    return {};
  Runs runs(call.operands);
  do {
    const auto& [count, data, steps] = runs.run();
    if (steps[0] == width && steps[1] == width) {
      std::memcpy(data[1], data[0], count * width);
      continue;
    }
    for (ptrdiff_t i = 0; i < count; ++i) {
      MoveElement(data[0] + i * steps[0], data[1] + i * steps[1], width);
    }
  } while (runs.Next());
  return {};
}

Status FillInteger(const Call& call) {
  // Its first bytes are its value in a narrower type.
  const int64_t value = call.attributes->literals()->Get(0)->integer();
  const size_t width = ElementBytes(call.operands[FillOp::kY].dtype);
  Runs runs(call.operands);
  do {
    const auto& [count, data, steps] = runs.run();
    if (steps[0] == 1) {
      std::memset(data[0], static_cast<uint8_t>(value), count);
      continue;
    }
    for (ptrdiff_t i = 0; i < count; ++i) {
      MoveElement(&value, data[0] + i * steps[0], width);
    }
  } while (runs.Next());
  return {};
}

Status Lookup(const Call& call) {
  const uint8_t* entries = call.attributes->entries()->Data();
  const size_t width = ElementBytes(call.operands[LookupOp::kY].dtype);
  Runs runs(call.operands);
  do {
    const auto [count, data, steps] = runs.run();
    for (ptrdiff_t i = 0; i < count; ++i) {
      MoveElement(
          entries + std::to_integer<size_t>(data[0][i * steps[0]]) * width,
          data[1] + i * steps[1], width);
    }
  } while (runs.Next());
  return {};
}

}  // namespace memplan::reference
