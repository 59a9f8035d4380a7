// The header of a safetensors file: an 8-byte length, and that many bytes of
// JSON. The tensors' data follows it, without holes.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "schema/layout.h"

namespace memplan {

// How the JSON begins in the files that training saves. transformers asks which
// framework a file is for.
inline constexpr std::string_view kTrainedStamp =
    R"({"__metadata__":{"format":"pt","producer":"memplan"})";
// And the adapter_config.json beside them, which PEFT writes in another order.
inline constexpr std::string_view kAdapterStamp =
    R"({"peft_type": "LORA", "task_type": "CAUSAL_LM",)";

// Empty for a type that safetensors lacks.
std::string_view SafetensorsName(DType dtype);

class SafetensorsHeader {
 public:
  // The tensor's data follows that of the one added before. A type that the
  // format lacks is described as bytes.
  void Add(const std::string& name, DType dtype, std::span<const int64_t> shape,
           int64_t size_bytes);

  // Stops growing at twice kMaxBytes, which no valid plan has.
  int64_t data_bytes() const { return data_bytes_; }

  // All that precedes the data, padded to `alignment`. `stamp` opens the JSON
  // and holds its metadata.
  std::string Serialize(std::string_view stamp, int64_t alignment) const;

 private:
  std::string entries_;
  int64_t data_bytes_ = 0;
};

}  // namespace memplan
