// The part of kMatmul that has prepared state.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>

#include "runtime/core/backend.h"
#include "runtime/cpu/context.h"

namespace memplan::cpu {

// One f32 product, such as a linear layer, that oneDNN reads in place and
// spreads over the threads itself. It keeps nothing of its operands.
class LibraryMatmul {
 public:
  // M, N, K, the row and column strides of a, b and y, and whether it adds to
  // y. Calls with equal shapes can share one object.
  using Shape = std::array<int64_t, 10>;

  // Null if oneDNN has no fast code for it, or wants too much workspace.
  static std::unique_ptr<LibraryMatmul> Create(const Shape& shape);
  ~LibraryMatmul();

  int64_t workspace_bytes() const;

  // y = a @ b, or y += a @ b.
  Status Multiply(std::byte* a, std::byte* b, std::byte* y,
                  Context& context) const;

 private:
  struct Handles;

  explicit LibraryMatmul(std::unique_ptr<Handles> handles);

  std::unique_ptr<Handles> handles_;
};

// Nothing if the call is better done in tiles.
std::optional<LibraryMatmul::Shape> LibraryShapeOf(const Call& call);

// Needs no scratch memory but the library's.
Status Matmul(const Call& call, const LibraryMatmul& library, Context& context);

}  // namespace memplan::cpu
