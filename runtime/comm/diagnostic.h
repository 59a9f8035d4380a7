// Why a job has failed, in the same words under every backend.
#pragma once

#include <array>
#include <cstdint>

#include "runtime/comm/transfer.h"
#include "runtime/core/status.h"

namespace memplan::comm {

// Plain bytes: making one allocates nothing, and it can be sent.
struct Diagnostic {
  static Diagnostic Failed(uint32_t rank, const char* reason);
  static Diagnostic Silent(uint32_t rank, double seconds);
  static Diagnostic Circular(uint32_t rank, uint32_t waiter, double seconds);
  static Diagnostic Mismatch(uint32_t rank, const Envelope& envelope,
                             uint32_t other, const Envelope& expected);
  [[gnu::format(printf, 2, 3)]] static Diagnostic Against(uint32_t rank,
                                                          const char* format,
                                                          ...);

  // Borrows the text.
  Status status() const { return {Code::kRankLost, text.data()}; }

  uint32_t culprit = 0;
  std::array<char, 508> text = {};
};

}  // namespace memplan::comm
