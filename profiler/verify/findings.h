#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "schema/support/error.h"

namespace memplan {

// What is wrong with a plan: the first few faults, in words.
class Findings {
 public:
  static constexpr size_t kMax = 20;

  template <typename... Values>
  void Add(const char* format, Values&&... values) {
    if (full()) return;
    std::string message =
        prefix_ + Format(format, std::forward<Values>(values)...);
    if (messages_.empty() || messages_.back() != message) {
      messages_.push_back(std::move(message));
    }
  }

  // Goes before each later message.
  void set_prefix(std::string prefix) { prefix_ = std::move(prefix); }

  bool full() const { return messages_.size() == kMax; }
  const std::vector<std::string>& messages() const { return messages_; }

 private:
  std::string prefix_;
  std::vector<std::string> messages_;
};

}  // namespace memplan
