// What a device's memory should hold, kept on the host.
#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <vector>

#include "runtime/core/device.h"

namespace memplan {

// Each call costs the bytes that it names; on a GPU, a tensor's whole extent.
// A tensor or range must lie within one that was covered. No step may be
// running.
class Shadow {
 public:
  explicit Shadow(Device& device) : device_(device) {}

  // From now on, the memory should stay as it is.
  Status Cover(std::span<const std::byte> memory);

  // These set `changed` to the first byte that is not as it should be, or to
  // null. A change is reported once.
  Status Check(std::span<const std::byte> range, const std::byte*& changed);
  Status Check(const TensorRef& tensor, const std::byte*& changed);

  // The tensor's elements are right as they are. Bytes between them are not
  // its.
  Status Accept(const TensorRef& tensor);

  // Of the device and of the copy.
  Status Fill(std::span<std::byte> range, std::byte value);

 private:
  std::byte* CopyOf(const std::byte* address);
  // `bytes` is then the range's contents, readable here until the next call.
  Status Fetch(std::span<const std::byte> range, const std::byte*& bytes);

  Device& device_;
  // By where the covered memory begins.
  std::map<const std::byte*, std::vector<std::byte>> copies_;
  std::vector<std::byte> staged_;
};

}  // namespace memplan
