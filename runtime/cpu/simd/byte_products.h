// The inner loops of products of bytes. As in gemm.h, the left operand is read
// a word at a time and a panel a vector of outputs at a time, but a word is
// four terms.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/cpu/gemm.h"
#include "runtime/cpu/row.h"

namespace memplan::cpu {

// sums = start + a @ b, wrapping. `start` and each row of `sums` are
// kPanelWidth long and aligned, and hold anything beyond the panel's width.
struct ByteProduct {
  int64_t rows = 0;
  RowSet a;
  // Then each row of a is one vector, which every term reads.
  bool uniform = false;
  std::span<const Stretch> stretches;
  Panel b;
  const int32_t* start = nullptr;
  int32_t* sums = nullptr;
  Upcoming upcoming;
};

struct ByteKernels {
  // Whether the left operand is i8, or else u8. The right one is i8.
  bool takes_signed;
  void (*multiply)(const ByteProduct& product);
  // As in a depthwise convolution: a stretch is one term, at which a has
  // kPanelWidth bytes and b a byte for each column. b's pitch is in bytes.
  void (*multiply_columnwise)(const ByteProduct& product);
  // to = from ^ flip, for rows of bytes. `to` may be `from`.
  void (*flip)(Sink<uint8_t> from, Size size, uint8_t flip,
               const Sink<uint8_t>& to);
  // The same for the byte at `shift` of each 16-bit value.
  void (*split)(Sink<uint16_t> from, Size size, int shift, uint8_t flip,
                const Sink<uint8_t>& to);
};

// Null for a processor without vectors.
const ByteKernels* ByteProducts();

}  // namespace memplan::cpu
