#pragma once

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
  enum class Kind { kPlan, kPt2, kOnnx, kBufferList, kTflite, kPte, kConfig };

  // Errors here and below name the file. A folder stands for its config.json.
  static llvm::Expected<InputFile> Open(const std::string& path);

  // By its first bytes, or else its name.
  llvm::Expected<Kind> Classify() const;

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

 private:
  std::string path_;
  std::unique_ptr<llvm::MemoryBuffer> buffer_;
};

}  // namespace memplan
