// The zip file that torch.export.save writes.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "planner/ir/graph.h"

struct zip;

namespace memplan::pt2 {

// Entries are named from below the top folder, whatever that is called.
class Archive {
 public:
  explicit Archive(const std::string& path);

  // The exported program's name: "model" unless it was packaged as another.
  const std::string& model() const { return model_; }

  // Unpacked; nothing if there is no such entry.
  std::optional<int64_t> SizeBytes(const std::string& entry) const;

  // All of an entry that is meant to fit in memory.
  std::string ReadText(const std::string& entry) const;

  // The range must lie within the entry. Any thread may call this.
  void Stream(const std::string& entry, ByteRange range, ByteSink sink) const;

 private:
  void FindRoot();
  void FindModel();

  std::unique_ptr<zip, void (*)(zip*)> zip_;
  mutable std::mutex mutex_;
  std::string root_;
  std::string model_;
};

}  // namespace memplan::pt2
