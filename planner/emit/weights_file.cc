#include "planner/emit/weights_file.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/StringSet.h"
#include "schema/limits.h"
#include "schema/support/digest.h"
#include "schema/support/error.h"
#include "schema/weights_stamp.h"

namespace memplan {
namespace {

constexpr int64_t kDataAlignment = 256;

// Safetensors allows no holes, so the order does the aligning: when sizes fall
// in the power of two that divides them, each tensor is aligned to its own.
int64_t AlignmentGiven(const Storage& storage) {
  const int64_t bits = storage.size_bytes() | kDataAlignment;
  return bits & -bits;
}

// The plan's validation then refuses the sizes.
int64_t AddSaturating(int64_t a, int64_t b) {
  return std::min(a + b, 2 * kMaxBytes);
}

// Ends a rank's part where the next may begin.
Storage Padding(int64_t bytes) {
  return {
      .name = "padding", .shape = {bytes}, .contents = [bytes](ByteSink sink) {
        sink(std::string(bytes, '\0'));
        return llvm::Error::success();
      }};
}

llvm::Error ReadEntry(const Storage& entry, uint32_t shard, ByteSink sink) {
  if (entry.size_bytes() == 0) return llvm::Error::success();
  if (!entry.has_contents())
    return BadInput("weight '{0}' has no data", entry.name);
  int64_t read_bytes = 0;
  const auto count = [&](std::string_view bytes) {
    read_bytes += std::ssize(bytes);
    sink(bytes);
  };
  MEMPLAN_RETURN_IF_ERROR(entry.contents ? entry.contents(count)
                                         : entry.shard_contents(shard, count));
  if (read_bytes == entry.size_bytes()) return llvm::Error::success();
  return BadInput("weight '{0}' has {1} bytes of data instead of {2}",
                  entry.name, read_bytes, entry.size_bytes());
}

}  // namespace

int64_t WeightsFile::AddLayout(const Job& job, size_t begin, size_t end) {
  std::vector<Stored>& stored = layouts_.emplace_back();
  for (size_t program = begin; program < end; ++program) {
    const std::vector<Storage>& storages = job.programs[program].storages;
    offsets_.emplace_back(storages.size());
    for (size_t i = 0; i < storages.size(); ++i) {
      if (storages[i].space == Space::kWeight ||
          (storages[i].space == Space::kState && storages[i].has_contents())) {
        stored.push_back({program, i, storages[i]});
      }
    }
  }
  std::ranges::stable_sort(stored, std::greater<>(), [](const Stored& s) {
    return AlignmentGiven(s.storage);
  });

  llvm::StringSet<> names = {"__metadata__"};
  int64_t bytes = 0;
  for (auto& [program, index, entry] : stored) {
    if (end - begin > 1)
      entry.name = Format("program{0}.{1}", program, entry.name);
    while (!names.insert(entry.name).second)
      entry.name += Format("#{0}", index);
    offsets_[program][index] = bytes;
    bytes = AddSaturating(bytes, entry.size_bytes());
  }
  return bytes;
}

void WeightsFile::AddPart(Part part, const std::string& prefix) {
  parts_.push_back(part);
  for (const Stored& stored : layouts_[part.layout]) {
    const Storage& entry = stored.storage;
    header_.Add(prefix + entry.name, entry.dtype, entry.shape,
                entry.size_bytes());
  }
}

WeightsFile::WeightsFile(const Job& job) {
  if (job.ranks.empty() || !job.ranks[0].shard) {
    AddLayout(job, 0, job.programs.size());
    AddPart({}, "");
  } else {
    for (size_t program = 0; program < job.programs.size(); ++program) {
      const int64_t bytes = AddLayout(job, program, program + 1);
      part_bytes_.push_back(RoundUp(bytes, kDataAlignment));
      if (part_bytes_.back() == bytes) continue;
      layouts_.back().push_back(
          {.storage = Padding(part_bytes_.back() - bytes)});
    }
    for (size_t i = 0; i < job.ranks.size(); ++i) {
      const Rank& rank = job.ranks[i];
      if (part_offsets_
              .try_emplace({rank.program, *rank.shard}, header_.data_bytes())
              .second) {
        AddPart({rank.program, *rank.shard}, Format("rank{0}.", i));
      }
    }
  }
  const WeightsStamp blank(0, 0);
  const std::string text = header_.Serialize(blank.text(), kDataAlignment);
  data_offset_ = std::ssize(text);
  Digest digest;
  digest.AddBytes(
      std::string_view(text).substr(kWeightsLengthBytes + blank.text().size()));
  layout_digest_ = digest.value();
}

fb::WeightsT WeightsFile::Describe() const {
  return {.data_offset = data_offset_,
          .data_bytes = header_.data_bytes(),
          .layout_digest = layout_digest_,
          .content_digest = content_digest_};
}

int64_t WeightsFile::PartOffset(const Rank& rank) const {
  return rank.shard ? part_offsets_.at({rank.program, *rank.shard}) : 0;
}

std::optional<int64_t> WeightsFile::PartBytes(size_t program) const {
  if (part_bytes_.empty()) return std::nullopt;
  return part_bytes_[program];
}

llvm::Error WeightsFile::ReadAll(ByteSink sink) const {
  for (const Part& part : parts_) {
    for (const Stored& stored : layouts_[part.layout]) {
      MEMPLAN_RETURN_IF_ERROR(ReadEntry(stored.storage, part.shard, sink));
    }
  }
  return llvm::Error::success();
}

llvm::Error WeightsFile::DigestContents() {
  Digest digest;
  MEMPLAN_RETURN_IF_ERROR(
      ReadAll([&](std::string_view bytes) { digest.AddBytes(bytes); }));
  content_digest_ = digest.value();
  return llvm::Error::success();
}

llvm::Error WeightsFile::Write(llvm::raw_ostream& out) const {
  const WeightsStamp stamp(layout_digest_, content_digest_);
  out << header_.Serialize(stamp.text(), kDataAlignment);
  return ReadAll([&](std::string_view bytes) { out << bytes; });
}

}  // namespace memplan
