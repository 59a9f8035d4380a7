#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "llvm/Support/Error.h"

namespace memplan {

// Zeroed host memory that takes room only where it is written.
class Pages {
 public:
  // `purpose` names it in the error. With `sparse` the caller promises to
  // write little at a time, so the size may pass the machine's memory.
  static llvm::Expected<Pages> Map(int64_t bytes, int64_t alignment,
                                   const char* purpose, bool sparse = false);

  std::span<std::byte> bytes() const { return bytes_; }

  // Gives back the whole pages within `range`, which then read as zeros.
  static void Release(std::span<std::byte> range);

 private:
  struct Unmap {
    size_t size;
    void operator()(void* mapping) const;
  };

  std::unique_ptr<void, Unmap> mapping_{nullptr, {0}};
  std::span<std::byte> bytes_;
};

}  // namespace memplan
