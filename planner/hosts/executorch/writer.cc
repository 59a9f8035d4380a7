// An offset of zero has no field to overwrite, so new allocation tables go
// after the program, and the tensors are pointed at them:
//
//   | header | program | vtable, tables | padding | segments |

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <numeric>
#include <utility>

#include "llvm/Support/Endian.h"
#include "planner/hosts/executorch/executorch.h"
#include "planner/hosts/executorch/program.h"
#include "planner/hosts/executorch/reader.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan::pte {
namespace {

using llvm::support::endian::write32le;
using llvm::support::endian::write64le;

// The largest page that segments may have been aligned to.
constexpr int64_t kLargestPage = 1 << 16;

class ProgramPatcher {
 public:
  explicit ProgramPatcher(std::string& program) : program_(program) {}

  void SetAllocation(size_t reference_at, uint32_t memory_id, int64_t offset) {
    const auto [table, added] = tables_.try_emplace({memory_id, offset});
    if (added) table->second = AppendTable(memory_id, offset);
    write32le(&program_[reference_at], table->second - reference_at);
  }

 private:
  template <typename Word, size_t kCount>
  size_t Append(const std::array<Word, kCount>& words) {
    program_.resize(RoundUp(std::ssize(program_), sizeof(uint32_t)));
    const size_t at = program_.size();
    program_.append(reinterpret_cast<const char*>(words.data()), sizeof words);
    return at;
  }

  size_t AppendTable(uint32_t memory_id, int64_t offset) {
    if (!vtable_at_) {
      // Its own size, a table's size, and where a table keeps each field.
      vtable_at_ = Append(std::to_array<uint16_t>({10, 16, 4, 8, 12}));
    }
    const size_t at = Append(
        std::to_array<uint32_t>({0, memory_id, static_cast<uint32_t>(offset),
                                 static_cast<uint32_t>(offset >> 32)}));
    write32le(&program_[at], at - *vtable_at_);
    return at;
  }

  std::string& program_;
  std::optional<size_t> vtable_at_;
  std::map<std::pair<uint32_t, int64_t>, size_t> tables_;
};

int64_t NewOffset(const Allocation& allocation, int64_t arena_bytes,
                  const HostModel& model, const HostPlan& plan) {
  if (!allocation.storage) return 0;
  const uint32_t storage = Index(*allocation.storage);
  const int64_t offset =
      plan.offsets[storage] + allocation.offset - model.slots[storage]->offset;
  assert(offset >= 0 && offset + allocation.size_bytes <= arena_bytes);
  return offset;
}

}  // namespace

llvm::Expected<std::string> WriteHostPlan(std::span<const std::byte> file,
                                          Sharing sharing,
                                          const HostPlan& plan) {
  MEMPLAN_ASSIGN_OR_RETURN(const PlannedFile read, ReadFile(file, sharing));
  const std::string_view old(reinterpret_cast<const char*>(file.data()),
                             file.size());
  std::string out(old.substr(0, read.layout.program_bytes));
  ProgramPatcher patcher(out);
  for (size_t i = 0; i < read.arenas.size(); ++i) {
    const FileArena& arena = read.arenas[i];
    const int64_t bytes = plan.arena_bytes[i];
    const auto moves = [&](const Allocation& allocation) {
      return NewOffset(allocation, bytes, read.model, plan) !=
             allocation.offset;
    };
    if (bytes == read.model.arenas[i].host_bytes &&
        std::ranges::none_of(arena.allocations, [&](const Allocation& a) {
          return a.storage && moves(a);
        })) {
      continue;
    }
    write64le(&out[arena.size_at], bytes);
    for (const Allocation& allocation : arena.allocations) {
      if (!moves(allocation)) continue;
      patcher.SetAllocation(allocation.reference_at, arena.memory_id,
                            NewOffset(allocation, bytes, read.model, plan));
    }
  }
  if (out.size() >= size_t{std::numeric_limits<int32_t>::max()}) {
    return BadInput("with a new plan, its program would pass 2 GiB");
  }

  if (read.layout.has_header) write64le(&out[kProgramBytesAt], out.size());
  if (read.layout.segment_base == 0) {
    out += old.substr(read.layout.program_bytes);
    return out;
  }
  // Segments' offsets are from the base, so they stay as they are.
  const auto old_base = static_cast<int64_t>(read.layout.segment_base);
  const int64_t base = std::max(
      old_base, RoundUp(std::ssize(out), std::gcd(old_base, kLargestPage)));
  write64le(&out[kSegmentBaseAt], base);
  out.resize(base);
  out += old.substr(read.layout.segment_base);
  return out;
}

}  // namespace memplan::pte
