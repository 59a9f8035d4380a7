// The hash behind fingerprints and weight digests.
#pragma once

#include <xxhash.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string_view>

namespace memplan {

// XXH3, 64 bits. It detects mix-ups and damage, not forgery.
class Digest {
 public:
  Digest() { XXH3_64bits_reset(state_.get()); }

  // Successive calls hash as one run of bytes.
  void AddBytes(std::string_view bytes) {
    XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
  }

  void AddNumber(int64_t number) {
    XXH3_64bits_update(state_.get(), &number, sizeof number);
  }

  // With its length, so that "ab", "c" differs from "a", "bc".
  void AddText(std::string_view text) {
    AddNumber(static_cast<int64_t>(text.size()));
    AddBytes(text);
  }

  // Never 0, which a plan uses for "none".
  uint64_t value() const {
    return std::max<uint64_t>(XXH3_64bits_digest(state_.get()), 1);
  }

 private:
  std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state_{
      XXH3_createState(), XXH3_freeState};
};

}  // namespace memplan
