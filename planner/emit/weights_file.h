// The safetensors file that holds a job's weights and initial state.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"
#include "planner/ir/graph.h"

namespace memplan {

class WeightsFile {
 public:
  // Lays the file out. Reads no data.
  explicit WeightsFile(const Job& job);

  // Reads all the data once, so that the plan and the file can name it.
  llvm::Error DigestContents();

  // Requires DigestContents.
  llvm::Error Write(llvm::raw_ostream& out) const;

  // Where a weight, or state that has contents, lies in the data.
  int64_t OffsetOf(size_t program, StorageId storage) const {
    return offsets_[program][Index(storage)];
  }

  fb::WeightsT Describe() const;

 private:
  llvm::Error ReadAll(ByteSink sink) const;

  // In the order of the file.
  std::vector<Storage> entries_;
  std::vector<std::vector<int64_t>> offsets_;
  // The header's JSON after the stamp, padded.
  std::string table_;
  int64_t data_bytes_ = 0;
  uint64_t layout_digest_ = 0;
  uint64_t content_digest_ = 0;
};

}  // namespace memplan
