#pragma once

#include <string>

#include "llvm/Support/Error.h"
#include "llvm/Support/FileSystem.h"

namespace memplan {

// Notices writes to a file from its construction on. One that is deleted, or
// replaced by a rename, stays as it was for those who have it open.
class WatchedFile {
 public:
  // Watches nothing unless the path is a regular file's.
  explicit WatchedFile(std::string path);
  WatchedFile(const WatchedFile&) = delete;
  WatchedFile& operator=(const WatchedFile&) = delete;
  ~WatchedFile();

  // By size and time. Cheap, and for any thread.
  llvm::Error CheckUntouched() const;

  // What CheckUntouched fails with.
  llvm::Error Changed() const;

 private:
  std::string path_;
  int descriptor_ = -1;
  llvm::sys::fs::file_status first_;
};

}  // namespace memplan
