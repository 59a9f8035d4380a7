#pragma once

#include <cstdint>
#include <optional>

namespace memplan {

enum class Code : uint8_t {
  kOk,
  kNotAPlan,
  kNewerFormat,
  kDamagedPlan,
  kWrongWeights,
  kBadArgument,
  kNoKernel,
  kIndexOutOfRange,
  kBackendFailed,
  // Another rank has failed, fallen silent or holds another plan.
  kRankLost,
};

struct [[nodiscard]] Status {
  Code code = Code::kOk;
  // A literal, or owned by the backend that failed.
  const char* message = "";
  // The step at fault, where there is one.
  std::optional<uint32_t> step;

  bool ok() const { return code == Code::kOk; }
};

}  // namespace memplan

#define MEMPLAN_TRY(expression)                                      \
  do {                                                               \
    if (const ::memplan::Status tried = (expression); !tried.ok()) { \
      return tried;                                                  \
    }                                                                \
  } while (false)
