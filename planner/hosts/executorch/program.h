// An ExecuTorch program with every index checked and every list expanded.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/ir/graph.h"

namespace memplan::pte {

// Where the extended header keeps these, as 64-bit numbers.
inline constexpr size_t kProgramBytesAt = 16;
inline constexpr size_t kSegmentBaseAt = 24;
// As the location of a delegate's blob.
inline constexpr int8_t kInSegment = 1;

// Bytes [begin, end) of the arena with a memory id.
struct Place {
  uint32_t memory = 0;
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool Overlaps(const Place& other) const {
    return memory == other.memory && begin < other.end && other.begin < end;
  }
  bool Contains(const Place& other) const {
    return memory == other.memory && begin <= other.begin && other.end <= end;
  }
  auto operator<=>(const Place&) const = default;
};

// A tensor, or a delegate's scratch.
struct Data {
  // Its place in the file's list of values. Scratch is numbered after those.
  uint32_t value = 0;
  // Usually empty.
  std::string name;
  DType dtype = DType::kU8;
  Dims shape;
  int64_t size_bytes = 0;
  bool dynamic = false;
  // The host fills it at load.
  bool initialised = false;
  // Its contents are in another file.
  bool external = false;
  std::optional<Place> place;
  // Where the file keeps the reference to its allocation.
  size_t reference_at = 0;
  // Into Program::weights.
  std::optional<uint32_t> weight;
};

// What the file lets one tell of an instruction's use of a value.
enum class Role : uint8_t {
  kRead,
  // Read, and written in place.
  kUpdate,
  // An out tensor.
  kWrite,
  // Written whole by an in-place operator, so it may be a view or state.
  kOverwrite,
  // Read, unless this is its first mention: then it may be anything.
  kUnknown,
};

struct Mention {
  // Into Method::data.
  uint32_t data = 0;
  Role role = Role::kUnknown;
};

// Which bytes of an operand an operator's result may lie on.
enum class Overlap : uint8_t {
  kNone,
  // From the first on, and the operand is lost.
  kReplaces,
  // All of them, which then stay as they were.
  kCopies,
  // Any, on purpose: the operand may still be needed.
  kAnyhow,
};

struct Instruction {
  enum class Kind : uint8_t { kKernel, kDelegate, kMove, kView, kJump, kFree };

  Kind kind = Kind::kKernel;
  Origin origin;
  Overlap overlap = Overlap::kReplaces;
  std::vector<Mention> mentions;
  // The tensor that now has, or may have, the bytes of the first mention.
  std::optional<uint32_t> alias;
  // Its result gains a row in each turn of the loop around it.
  bool writes_a_row = false;
  // Of a jump.
  uint32_t destination = 0;
  bool always_jumps = false;
  // Into Program::weights.
  std::vector<uint32_t> blobs;
};

struct Method {
  std::string name;
  std::vector<Data> data;
  // The chains, one after another.
  std::vector<Instruction> instructions;
  // The tensors among them, as indices into `data`.
  std::vector<uint32_t> inputs;
  std::vector<uint32_t> outputs;
  // By memory id, and where the file keeps the first.
  std::vector<int64_t> arena_bytes;
  size_t arena_bytes_at = 0;
  int64_t slack_bytes = 0;

  // For messages.
  std::string NameOf(uint32_t index) const;
};

struct FileLayout {
  // Where the FlatBuffer ends.
  size_t program_bytes = 0;
  bool has_header = false;
  // 0 without segments.
  size_t segment_base = 0;
};

struct Program {
  std::vector<Method> methods;
  std::vector<Storage> weights;
  FileLayout layout;
  uint64_t fingerprint = 0;
  std::optional<std::string> untouchable;
};

// Bounds the work that a file can cause.
class Budget {
 public:
  // By default a few seconds' work.
  explicit Budget(int64_t units = int64_t{1} << 31) : left_(units) {}

  void Spend(size_t units) { left_ -= static_cast<int64_t>(units); }
  bool spent() const { return left_ < 0; }
  // Spends, and fails if that or anything before has used it up.
  llvm::Error Check(size_t units = 0);

 private:
  int64_t left_;
};

llvm::Expected<Program> ParseProgram(std::span<const std::byte> file);

}  // namespace memplan::pte
