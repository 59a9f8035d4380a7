// A plan that the file has is overwritten where it lies; otherwise the file
// gains a prefix. Nothing is unpacked, so fields that we do not know survive.
// FlatBuffers refer only forwards, so lists that name the old tables must come
// before them:
//
//   header | root | buffer list | metadata list | the plan | the old file

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/Endian.h"
#include "planner/hosts/tflite_micro/blocks.h"
#include "planner/hosts/tflite_micro/offsets.h"
#include "planner/hosts/tflite_micro/rewrite/rewrite.h"
#include "planner/hosts/tflite_micro/tflite_micro.h"
#include "planner/hosts/tflite_micro/zip.h"
#include "planner/import/tflite/model_generated.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan::tflite {
namespace {

namespace endian = llvm::support::endian;

// Weights keep any alignment up to this.
constexpr int64_t kKeptAlignment = 64;
constexpr int32_t kPlanVersion = 1;
// The metadata entry of a model that was rewritten for its smallest arena.
constexpr std::string_view kSmallestName = "memplan_smallest";

// A vtable holds its own size, its table's size, and each field's position.
using VTable = std::vector<uint16_t>;
constexpr size_t kFirstField = 2;
// Of the root table, up to `external_buffers`. The first is the version, and
// the others are references.
constexpr size_t kKnownRootFields = 10;

bool HasName(const wire::Metadata& entry, std::string_view name) {
  return flatbuffers::GetStringView(entry.name()) == name;
}

// Converters merge equal buffers, so something else may use the plan's bytes.
bool HasBytesToItself(const Model& model, const OfflinePlan& plan) {
  const uint8_t* end = plan.stored + 4 * plan.offsets.size();
  const auto shares = [&](const void* data, size_t size) {
    const auto* begin = static_cast<const uint8_t*>(data);
    return size > 0 && begin < end && plan.stored < begin + size;
  };
  for (const TensorInfo& tensor : model.tensors) {
    if (shares(tensor.data.data(), tensor.data.size())) return false;
  }
  for (const wire::Metadata* entry : model.metadata) {
    const auto* data = IsPlan(*entry) ? nullptr : DataOf(model, *entry);
    if (data != nullptr && shares(data->data(), data->size())) return false;
  }
  return true;
}

class Splicer {
 public:
  Splicer(std::span<const std::byte> file, const Model& model)
      : old_(reinterpret_cast<const char*>(file.data()), file.size()),
        model_(model) {}

  std::string Overwrite(const OfflinePlan& plan,
                        std::span<const int32_t> offsets) {
    out_ = old_;
    for (size_t i = 0; i < offsets.size(); ++i) {
      Set(Position(plan.stored) + 4 * i, offsets[i]);
    }
    return std::move(out_);
  }

  // Adds a metadata entry, in place of any of that name.
  llvm::Expected<std::string> Prepend(std::string_view name,
                                      std::span<const int32_t> words) {
    const size_t root_reference = Word(0);
    out_ += wire::ModelIdentifier();
    MEMPLAN_RETURN_IF_ERROR(AddRoot(root_reference));
    const size_t buffers = Word(0);
    const size_t metadata = Word(0);
    const size_t new_buffer = AddList(buffers, model_.buffers);
    // The host would refuse the model for a stale plan, even before a good one.
    std::vector<const wire::Metadata*> kept = model_.metadata;
    std::erase_if(kept,
                  [&](const auto* entry) { return HasName(*entry, name); });
    const size_t new_entry = AddList(metadata, kept);
    AddEntry(new_entry, name, model_.buffers.size());
    AddBuffer(new_buffer, words);
    Pad(kKeptAlignment);

    const size_t shift = out_.size();
    for (const auto& [from, to] : to_old_) Set(from, shift + to - from);
    MEMPLAN_ASSIGN_OR_RETURN(const std::string moved,
                             WithContext("the model cannot take a plan",
                                         MoveWithZip(old_, 0, shift)));
    out_ += moved;
    ShiftFileOffsets(shift);
    return std::move(out_);
  }

 private:
  size_t Position(const void* in_old) const {
    return static_cast<const char*>(in_old) - old_.data();
  }

  void Set(size_t at, uint32_t value) { endian::write32le(&out_[at], value); }

  // Returns where it is.
  size_t Word(uint32_t value) {
    const size_t at = out_.size();
    out_.resize(at + 4);
    Set(at, value);
    return at;
  }

  // Until the size is `remainder` more than a multiple.
  void Pad(int64_t multiple, size_t remainder = 0) {
    while (out_.size() % multiple != remainder) out_ += '\0';
  }

  void ReferHere(size_t from) { Set(from, out_.size() - from); }

  // The caller appends the fields. Returns where the table begins.
  size_t BeginTable(size_t reference, const VTable& vtable,
                    size_t remainder = 0) {
    Pad(2);
    const size_t start = out_.size();
    out_.resize(start + 2 * vtable.size());
    for (size_t i = 0; i < vtable.size(); ++i) {
      endian::write16le(&out_[start + 2 * i], vtable[i]);
    }
    Pad(8, remainder);
    ReferHere(reference);
    return Word(out_.size() - start);
  }

  // A copy of the old root's bytes. The caller appends its references to the
  // new lists of buffers and of metadata.
  llvm::Error AddRoot(size_t reference) {
    constexpr size_t kMaxRootBytes = 4096;
    const size_t old_table = Position(model_.root);
    const uint8_t* stored =
        reinterpret_cast<const flatbuffers::Table*>(model_.root)->GetVTable();
    VTable vtable(endian::read16le(stored) / 2);
    for (size_t i = 0; i < vtable.size(); ++i) {
      vtable[i] = endian::read16le(stored + 2 * i);
    }
    vtable.resize(
        std::max<size_t>(vtable.size(), wire::Model::VT_METADATA / 2 + 1));
    const size_t size = vtable[1];
    bool corrupt =
        size < 4 || size > kMaxRootBytes || old_table + size > old_.size();
    for (size_t field = kFirstField; field < vtable.size(); ++field) {
      const size_t at = vtable[field];
      if (at == 0) continue;
      // The copy must adjust a reference and keep a number, and the file says
      // neither which of the two a field is nor how wide.
      if (field - kFirstField >= kKnownRootFields) {
        return BadInput(
            "the model cannot take a plan: field {0} of its root table is "
            "newer "
            "than this memplan, and moving the table could change its value",
            field - kFirstField);
      }
      corrupt |= at % 4 != 0 || at + 4 > size;
    }
    if (corrupt) return BadInput("the model's root table is corrupt");

    VTable changed = vtable;
    const auto appended = static_cast<uint16_t>(RoundUp(size, 4));
    changed[0] = 2 * changed.size();
    changed[1] = appended + 8;
    changed[wire::Model::VT_BUFFERS / 2] = appended;
    changed[wire::Model::VT_METADATA / 2] = appended + 4;
    const size_t table = BeginTable(reference, changed, old_table % 8);
    out_ += old_.substr(old_table + 4, size - 4);
    Pad(4);
    for (size_t field = kFirstField + 1; field < vtable.size(); ++field) {
      if (vtable[field] == 0) continue;
      const size_t from = old_table + vtable[field];
      to_old_.emplace_back(table + vtable[field],
                           from + endian::read32le(&old_[from]));
    }
    return llvm::Error::success();
  }

  // Of the old tables and one more. Returns where it refers to that one.
  template <typename Table>
  size_t AddList(size_t reference,
                 const std::vector<const Table*>& old_tables) {
    ReferHere(reference);
    Word(old_tables.size() + 1);
    for (const Table* table : old_tables) {
      to_old_.emplace_back(Word(0), Position(table));
    }
    return Word(0);
  }

  void AddEntry(size_t reference, std::string_view name, uint32_t buffer) {
    BeginTable(reference, {8, 12, 4, 8});
    const size_t text = Word(0);
    Word(buffer);
    ReferHere(text);
    Word(name.size());
    out_ += name;
    out_ += '\0';
  }

  void AddBuffer(size_t reference, std::span<const int32_t> words) {
    BeginTable(reference, {6, 8, 4});
    const size_t data = Word(0);
    // The data follows its length, and the format aligns it to 16.
    Pad(16, 12);
    ReferHere(data);
    Word(4 * words.size());
    for (const int32_t word : words) Word(word);
  }

  template <typename Table>
  void ShiftFileOffset(const Table& table, size_t shift) {
    if (table.file_offset() <= 1) return;
    const uint8_t* field =
        reinterpret_cast<const flatbuffers::Table&>(table).GetAddressOf(
            Table::VT_FILE_OFFSET);
    endian::write64le(&out_[shift + Position(field)],
                      table.file_offset() + shift);
  }

  void ShiftFileOffsets(size_t shift) {
    for (const auto* buffer : model_.buffers) ShiftFileOffset(*buffer, shift);
    for (const SubgraphInfo& subgraph : model_.subgraphs) {
      for (const OperatorInfo& op : subgraph.operators) {
        ShiftFileOffset(*op.table, shift);
      }
    }
  }

  std::string_view old_;
  const Model& model_;
  std::string out_;
  // References from the prefix, and their targets in the old file.
  std::vector<std::pair<size_t, size_t>> to_old_;
};

}  // namespace

llvm::Expected<std::optional<std::string>> ReplanFile(
    std::span<const std::byte> file, const ReplanGoal& goal) {
  MEMPLAN_ASSIGN_OR_RETURN(const Analysis analysis, Analyse(file));
  MEMPLAN_ASSIGN_OR_RETURN(const auto chosen, ChooseOffsets(analysis, goal));
  const OfflinePlan& old = analysis.plan;
  if (!chosen || (old.stored != nullptr && old.offsets == *chosen)) {
    return std::nullopt;
  }
  const std::vector<int32_t>& offsets = *chosen;
  const bool overwrites =
      old.stored != nullptr && HasBytesToItself(analysis.model, old);
  std::vector<int32_t> words = {
      kPlanVersion, static_cast<int32_t>(analysis.model.subgraphs.size()),
      static_cast<int32_t>(offsets.size())};
  llvm::append_range(words, offsets);
  Splicer splicer(file, analysis.model);
  MEMPLAN_ASSIGN_OR_RETURN(std::string written,
                           overwrites ? splicer.Overwrite(old, offsets)
                                      : splicer.Prepend(kPlanName, words));
  // In a damaged file, the bytes that we change may serve a second purpose.
  auto again = ParseModel(std::as_bytes(std::span(written)));
  if (!again) {
    return WithContext("the model cannot take a plan", again.takeError());
  }
  if (ReadOfflinePlan(*again).offsets != offsets) {
    return BadInput("the model cannot take a plan: its tables overlap");
  }
  return written;
}

llvm::Expected<RewrittenModel> RewriteFile(std::span<const std::byte> file,
                                           const RewriteGoal& goal) {
  if (goal.budget_bytes) return RewriteModel(file, goal);
  MEMPLAN_ASSIGN_OR_RETURN(const Model given, ParseModel(file));
  if (std::ranges::any_of(given.metadata, [](const wire::Metadata* entry) {
        return HasName(*entry, kSmallestName);
      })) {
    return RewrittenModel{
        .held_by =
            "It has been rewritten for `min` before, which spent the "
            "arithmetic allowed; for other flags, start from the original"};
  }
  MEMPLAN_ASSIGN_OR_RETURN(RewrittenModel result, RewriteModel(file, goal));
  if (result.file.empty()) return result;
  const std::string unmarked = std::move(result.file);
  const std::span<const std::byte> bytes = std::as_bytes(std::span(unmarked));
  MEMPLAN_ASSIGN_OR_RETURN(const Model model, ParseModel(bytes));
  constexpr int32_t kMark[] = {1};
  MEMPLAN_ASSIGN_OR_RETURN(result.file,
                           Splicer(bytes, model).Prepend(kSmallestName, kMark));
  return result;
}

}  // namespace memplan::tflite
