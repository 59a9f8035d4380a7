// How a weights file names the plan that it belongs to.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

namespace memplan {

// A safetensors file is an 8-byte length, that many bytes of JSON, and data.
inline constexpr int64_t kWeightsLengthBytes = 8;

// The JSON of our files begins with this text, so that a runtime can compare
// bytes instead of parsing.
class WeightsStamp {
 public:
  WeightsStamp(uint64_t layout_digest, uint64_t content_digest) {
    std::ranges::copy(kPattern, text_.begin());
    PutHex(layout_digest, kLayoutAt);
    PutHex(content_digest, kContentAt);
  }

  std::string_view text() const { return {text_.data(), text_.size()}; }

  // The beginning, which does not depend on the contents.
  std::string_view layout_text() const { return {text().data(), kContentAt}; }

 private:
  static constexpr std::string_view kPattern =
      R"({"__metadata__":{"memplan_layout":"LLLLLLLLLLLLLLLL",)"
      R"("memplan_contents":"CCCCCCCCCCCCCCCC"})";
  static constexpr size_t kLayoutAt = kPattern.find('L');
  static constexpr size_t kContentAt = kPattern.find('C');

  void PutHex(uint64_t value, size_t at) {
    for (size_t digit = 16; digit-- > 0; value >>= 4) {
      text_[at + digit] = "0123456789abcdef"[value & 15];
    }
  }

  std::array<char, kPattern.size()> text_;
};

}  // namespace memplan
