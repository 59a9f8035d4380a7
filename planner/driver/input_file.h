#pragma once

#include <any>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "llvm/Support/Error.h"
#include "llvm/Support/MemoryBuffer.h"

namespace memplan {

// A file, mapped where possible, so that unread parts cost nothing.
class InputFile {
 public:
  // Errors name the file. A folder stands for its config.json.
  static llvm::Expected<InputFile> Open(const std::string& path);

  // Copies it into memory, where later changes to the file do not reach.
  void Detach() {
    buffer_ = llvm::MemoryBuffer::getMemBufferCopy(buffer_->getBuffer());
  }

  const std::string& path() const { return path_; }
  std::string_view text() const {
    return {buffer_->getBufferStart(), buffer_->getBufferSize()};
  }
  // Aligned to 16.
  std::span<const std::byte> bytes() const {
    return std::as_bytes(std::span(text()));
  }

  // For its reader, to keep what every plan of one command needs of it.
  std::any& memo() const { return memo_; }

 private:
  std::string path_;
  std::unique_ptr<llvm::MemoryBuffer> buffer_;
  mutable std::any memo_;
};

}  // namespace memplan
