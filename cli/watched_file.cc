#include "cli/watched_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <utility>

#include "schema/error.h"

namespace memplan {

WatchedFile::WatchedFile(std::string path) : path_(std::move(path)) {
  if (!llvm::sys::fs::is_regular_file(path_)) return;
  descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  llvm::sys::fs::status(descriptor_, first_);
}

WatchedFile::~WatchedFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

llvm::Error WatchedFile::CheckUntouched() const {
  llvm::sys::fs::file_status now;
  if (descriptor_ < 0 ||
      (!llvm::sys::fs::status(descriptor_, now) &&
       now.getSize() == first_.getSize() &&
       now.getLastModificationTime() == first_.getLastModificationTime())) {
    return llvm::Error::success();
  }
  return Changed();
}

llvm::Error WatchedFile::Changed() const {
  return EnvironmentFailure(
      "{0}: it was cut or changed while in use, so there are no results; to "
      "replace it during a run, rename a new file over it",
      path_);
}

}  // namespace memplan
