#include "runtime/comm/diagnostic.h"

#include <cinttypes>
#include <cstdarg>
#include <cstdio>

namespace memplan::comm {
namespace {

std::array<char, 96> EnvelopeText(const Envelope& envelope) {
  std::array<char, 96> text = {};
  const std::string_view op = OpName(envelope.op);
  const std::string_view dtype = DTypeName(envelope.dtype);
  const char* reduction = envelope.reduction == Reduction::kMax   ? " (max)"
                          : envelope.reduction == Reduction::kMin ? " (min)"
                                                                  : "";
  std::snprintf(text.data(), text.size(), "%.*s%s of %" PRId64 " bytes of %.*s",
                static_cast<int>(op.size()), op.data(), reduction,
                envelope.bytes, static_cast<int>(dtype.size()), dtype.data());
  return text;
}

}  // namespace

Diagnostic Diagnostic::Against(uint32_t rank, const char* format, ...) {
  Diagnostic diagnostic{rank};
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(diagnostic.text.data(), diagnostic.text.size(), format,
                 arguments);
  va_end(arguments);
  return diagnostic;
}

Diagnostic Diagnostic::Failed(uint32_t rank, const char* reason) {
  return Against(rank, "rank %u failed: %s", rank, reason);
}

Diagnostic Diagnostic::Silent(uint32_t rank, double seconds) {
  return Against(rank,
                 "rank %u has died or hangs: it has done nothing for %g s; if "
                 "it is only slow, raise the timeout",
                 rank, seconds);
}

Diagnostic Diagnostic::Circular(uint32_t rank, uint32_t waiter,
                                double seconds) {
  return Against(rank,
                 "rank %u has waited %g s for rank %u, and the ranks wait for "
                 "one another; give them all the same command",
                 waiter, seconds, rank);
}

Diagnostic Diagnostic::Mismatch(uint32_t rank, const Envelope& envelope,
                                uint32_t other, const Envelope& expected) {
  return Against(rank, "rank %u has an %s where rank %u has an %s", rank,
                 EnvelopeText(envelope).data(), other,
                 EnvelopeText(expected).data());
}

}  // namespace memplan::comm
