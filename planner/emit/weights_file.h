// The safetensors file that holds a job's weights and initial state.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"
#include "planner/ir/graph.h"
#include "schema/support/safetensors.h"

namespace memplan {

class WeightsFile {
 public:
  // Lays the file out. Reads no data.
  explicit WeightsFile(const Job& job);

  // Reads all the data once, so that the plan and the file can name it.
  llvm::Error DigestContents();

  // Requires DigestContents.
  llvm::Error Write(llvm::raw_ostream& out) const;

  // Where a weight, or state that has contents, lies in a rank's part of the
  // data.
  int64_t OffsetOf(size_t program, StorageId storage) const {
    return offsets_[program][Index(storage)];
  }

  // See Rank.weights_offset and Program.weights_part_bytes in plan.fbs.
  int64_t PartOffset(const Rank& rank) const;
  std::optional<int64_t> PartBytes(size_t program) const;

  fb::WeightsT Describe() const;

  // The data alone.
  llvm::Error ReadAll(ByteSink sink) const;

 private:
  struct Stored {
    size_t program = 0;
    size_t index = 0;
    Storage storage;
  };

  // What some ranks see of the data.
  struct Part {
    // Indexes `layouts_`.
    size_t layout = 0;
    uint32_t shard = 0;
  };

  // Returns its size.
  int64_t AddLayout(const Job& job, size_t begin, size_t end);
  void AddPart(Part part, const std::string& prefix);

  // Each in the order of the file. One for each program of a job with shards,
  // else one for all.
  std::vector<std::vector<Stored>> layouts_;
  std::vector<Part> parts_;
  // By program and shard.
  std::map<std::pair<uint32_t, uint32_t>, int64_t> part_offsets_;
  std::vector<int64_t> part_bytes_;
  std::vector<std::vector<int64_t>> offsets_;
  SafetensorsHeader header_;
  int64_t data_offset_ = 0;
  uint64_t layout_digest_ = 0;
  uint64_t content_digest_ = 0;
};

}  // namespace memplan
