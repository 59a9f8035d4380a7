// Values as bytes, from one process of a job to another of the same program.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

namespace memplan {

// Writes or reads, so that one list of a type's fields serves both ways. For a
// type that is not trivially copyable, that is `Carry(Message&, Type&)`.
class Message {
 public:
  // To write.
  Message() = default;
  // To read. Values beyond the end stay as they are.
  explicit Message(std::vector<std::byte> bytes)
      : bytes_(std::move(bytes)), reading_(true) {}

  std::span<const std::byte> bytes() const { return bytes_; }

  template <typename... Values>
  void operator()(Values&... values) {
    (One(values), ...);
  }

 private:
  template <typename Value>
  void One(Value& value) {
    if constexpr (std::is_trivially_copyable_v<Value>) {
      Raw(std::as_writable_bytes(std::span(&value, 1)));
    } else if constexpr (requires { value.resize(0); }) {
      uint64_t size = value.size();
      One(size);
      value.resize(size);
      for (auto& element : value) One(element);
    } else if constexpr (requires { value.has_value(); }) {
      bool present = value.has_value();
      One(present);
      if (present) One(value ? *value : value.emplace());
    } else {
      Carry(*this, value);
    }
  }

  void Raw(std::span<std::byte> value) {
    if (!reading_) {
      bytes_.insert(bytes_.end(), value.begin(), value.end());
    } else if (value.size() <= bytes_.size() - read_) {
      std::ranges::copy(bytes().subspan(read_, value.size()), value.begin());
      read_ += value.size();
    }
  }

  std::vector<std::byte> bytes_;
  bool reading_ = false;
  size_t read_ = 0;
};

}  // namespace memplan
