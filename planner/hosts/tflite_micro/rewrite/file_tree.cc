#include "planner/hosts/tflite_micro/rewrite/file_tree.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/Endian.h"
#include "planner/hosts/tflite_micro/zip.h"
#include "planner/import/tflite/model_generated.h"
#include "schema/support/error.h"

namespace memplan::tflite {
namespace {

using llvm::support::endian::read16le;
using llvm::support::endian::read32le;

// A layout has a letter for each field of a table:
//   1 4 8   a number of so many bytes
//   b w l   a list of numbers of 1, 4 and 8 bytes
//   d       data
//   s       a text
//   o       an operator's options, whose type is the field before
//   -       something that cannot be copied
// Any other letter is that of a row below.
struct TableLayout {
  char letter;
  const char* name;
  std::string_view fields;
  // Whether a field with its letter has one such table or a list.
  FieldKind kind = FieldKind::kTables;
};

constexpr TableLayout kRootLayout = {'R', "the root table", "4CGsBwMSXE"};
constexpr TableLayout kTableLayouts[] = {
    {'C', "an operator code", "1s44"},
    {'G', "a subgraph", "TwwOs4"},
    {'T', "a tensor", "w14sQ1-w1V4"},
    {'Q', "a tensor's quantisation", "wwwl1-4", FieldKind::kTable},
    {'V', "a variant", "w11"},
    {'O', "an operator", "4ww1ob1bw881-4"},
    {'B', "a buffer", "d88"},
    {'M', "a metadata entry", "s4"},
    {'S', "a signature", "PPss4"},
    {'P', "a signature's port", "s4"},
    {'X', "a group of external buffers", "s"},
    {'E', "an external buffer", "4488s"},
};

// By the union's numbers. The other options have no fields.
constexpr std::pair<uint8_t, std::string_view> kOptionLayouts[] = {
    {1, "1441441"},     // Conv2D
    {2, "1444144"},     // DepthwiseConv2D
    {3, "4ww"},         // ConcatEmbeddings
    {4, "1"},           // LSHProjection
    {5, "144441"},      // Pool2D
    {6, "411"},         // SVDF
    {7, "11"},          // RNN
    {8, "11111"},       // FullyConnected
    {9, "4"},           // Softmax
    {10, "41"},         // Concatenation
    {11, "11"},         // Add
    {12, "1"},          // L2Norm
    {13, "4444"},       // LocalResponseNormalization
    {14, "14411"},      // LSTM
    {15, "4411"},       // ResizeBilinear
    {16, "4"},          // Call
    {17, "w"},          // Reshape
    {18, "441"},        // SkipGram
    {19, "4"},          // SpaceToDepth
    {20, "1"},          // EmbeddingLookupSparse
    {21, "1"},          // Mul
    {23, "44"},         // Gather
    {27, "1"},          // Reducer
    {28, "11"},         // Sub
    {29, "1"},          // Div
    {30, "w"},          // Squeeze
    {31, "111"},        // SequenceRNN
    {32, "444441"},     // StridedSlice
    {35, "4"},          // Split
    {37, "11"},         // Cast
    {40, "1"},          // ArgMax
    {49, "14411"},      // TransposeConv
    {50, "1"},          // SparseToDense
    {55, "1"},          // Shape
    {57, "1"},          // ArgMin
    {58, "4441"},       // FakeQuant
    {59, "44"},         // Pack
    {61, "4"},          // OneHot
    {64, "44"},         // Unpack
    {69, "144111"},     // BidirectionalSequenceLSTM
    {70, "1111"},       // BidirectionalSequenceRNN
    {71, "144111"},     // UnidirectionalSequenceLSTM
    {74, "11"},         // ResizeNearestNeighbor
    {75, "4"},          // LeakyRelu
    {77, "1"},          // MirrorPad
    {79, "4"},          // SplitV
    {80, "1"},          // Unique
    {87, "44"},         // ReverseSequence
    {92, "44"},         // If
    {93, "44"},         // While
    {94, "4"},          // DepthToSpace
    {101, "111"},       // BatchMatMul
    {102, "11"},        // Cumsum
    {103, "4"},         // CallOnce
    {106, "14441444"},  // Conv3D
    {107, "411"},       // Hashtable
    {111, "ss"},        // VarHandle
    {114, "88"},        // Random
    {115, "w"},         // Bucketize
    {116, "1"},         // Gelu
};

TableLayout LayoutOfOptions(uint64_t type) {
  TableLayout layout = {'o', "an operator's options", "", FieldKind::kTable};
  for (const auto& [number, fields] : kOptionLayouts) {
    if (number == type) layout.fields = fields;
  }
  return layout;
}

// A vtable begins with its own size and its table's.
constexpr size_t kVTableHeaderBytes = 4;

class TreeReader {
 public:
  explicit TreeReader(std::string_view file) : file_(file) {}

  llvm::Expected<FileTree> Read() {
    FileTree tree;
    MEMPLAN_RETURN_IF_ERROR(ReadTable(Follow(0), kRootLayout, tree.root));
    if (damaged_) return BadInput("one of its tables is cut off or corrupt");
    tree.trailer = file_.substr(end_);
    // Builders pad with zeros.
    if (tree.trailer.find_first_not_of('\0') == std::string_view::npos) {
      tree.trailer = {};
    }
    tree.trailer_position = end_;
    MEMPLAN_RETURN_IF_ERROR(MoveWithZip(tree.trailer, end_, 0).takeError());
    return tree;
  }

 private:
  // Empty, and the file is marked as damaged, if it does not have those bytes.
  std::string_view Bytes(uint64_t at, uint64_t size) {
    if (at > file_.size() || size > file_.size() - at) {
      damaged_ = true;
      return {};
    }
    end_ = std::max<size_t>(end_, at + size);
    return file_.substr(at, size);
  }

  uint64_t Number(uint64_t at, size_t width) {
    uint64_t number = 0;
    llvm::copy(Bytes(at, width), reinterpret_cast<char*>(&number));
    return number;
  }

  uint64_t Follow(uint64_t at) { return at + Number(at, 4); }

  llvm::Error ReadTable(uint64_t at, const TableLayout& layout,
                        TreeTable& table) {
    // One table may be referred to many times, so the file's size is no bound.
    constexpr size_t kMaxVisited = size_t{1} << 22;
    const uint64_t vtable = at - static_cast<int32_t>(Number(at, 4));
    const std::string_view places = Bytes(vtable, Number(vtable, 2));
    visited_ += 1 + places.size() / 2;
    if (visited_ > kMaxVisited) return BadInput("it has too many tables");
    for (size_t i = 0; kVTableHeaderBytes + 2 * i + 2 <= places.size(); ++i) {
      const size_t place = read16le(&places[kVTableHeaderBytes + 2 * i]);
      if (place == 0 || damaged_) continue;
      if (i >= layout.fields.size() || layout.fields[i] == '-') {
        return BadInput("field {0} of {1} is newer than this memplan", i,
                        layout.name);
      }
      const uint64_t before = i > 0 ? table[i - 1].number : 0;
      MEMPLAN_RETURN_IF_ERROR(
          ReadField(at + place, layout.fields[i], before, table.Edit(i)));
    }
    return llvm::Error::success();
  }

  llvm::Error ReadField(uint64_t at, char letter, uint64_t number_before,
                        TreeField& field) {
    if (letter >= '1' && letter <= '8') {
      field = NumberField(letter - '0', Number(at, letter - '0'));
      return llvm::Error::success();
    }
    const uint64_t target = Follow(at);
    if (letter == 'o') {
      return ReadTables(target, LayoutOfOptions(number_before), field);
    }
    for (const TableLayout& layout : kTableLayouts) {
      if (layout.letter == letter) return ReadTables(target, layout, field);
    }
    field.kind = letter == 's'   ? FieldKind::kText
                 : letter == 'd' ? FieldKind::kData
                                 : FieldKind::kNumbers;
    field.width = letter == 'l' ? 8 : letter == 'w' ? 4 : 1;
    field.bytes = Bytes(target + 4, Number(target, 4) * field.width);
    return llvm::Error::success();
  }

  llvm::Error ReadTables(uint64_t at, const TableLayout& layout,
                         TreeField& field) {
    field.kind = layout.kind;
    if (layout.kind == FieldKind::kTable) {
      return ReadTable(at, layout, field.tables.emplace_back());
    }
    const size_t size = Bytes(at + 4, 4 * Number(at, 4)).size();
    for (size_t i = 0; i < size && !damaged_; i += 4) {
      MEMPLAN_RETURN_IF_ERROR(
          ReadTable(Follow(at + 4 + i), layout, field.tables.emplace_back()));
    }
    return llvm::Error::success();
  }

  std::string_view file_;
  // Of the last byte that the FlatBuffer uses.
  size_t end_ = 0;
  size_t visited_ = 0;
  bool damaged_ = false;
};

class TreeWriter {
 public:
  llvm::Expected<std::string> Write(const FileTree& tree) {
    builder_.ForceDefaults(true);
    const Offset root = AddTable(tree.root);
    if (!HasRoom(tree.trailer.size())) {
      return BadInput("the model would be too large for a FlatBuffer");
    }
    builder_.Finish(flatbuffers::Offset<void>(root), wire::ModelIdentifier());
    const size_t size = builder_.GetSize();
    std::string file(reinterpret_cast<const char*>(builder_.GetBufferPointer()),
                     size);
    MEMPLAN_ASSIGN_OR_RETURN(
        const std::string trailer,
        MoveWithZip(tree.trailer, tree.trailer_position, size));
    file += trailer;
    return file;
  }

 private:
  using Offset = flatbuffers::uoffset_t;

  // Once there is none, nothing more is added.
  bool HasRoom(size_t bytes) {
    constexpr size_t kMaxBytes = FLATBUFFERS_MAX_BUFFER_SIZE - 4096;
    full_ |= builder_.GetSize() + bytes > kMaxBytes;
    return !full_;
  }

  Offset AddNewBytes(const TreeField& field) {
    if (!HasRoom(field.bytes.size())) return 0;
    if (field.kind == FieldKind::kText) {
      return builder_.CreateString(field.bytes.data(), field.bytes.size()).o;
    }
    const size_t alignment = field.kind == FieldKind::kData ? 16 : field.width;
    builder_.PreAlign(field.bytes.size(), alignment);
    builder_.PreAlign(field.bytes.size(), sizeof(Offset));
    builder_.PushBytes(reinterpret_cast<const uint8_t*>(field.bytes.data()),
                       field.bytes.size());
    return builder_.PushElement(static_cast<Offset>(field.count()));
  }

  Offset AddBytes(const TreeField& field) {
    Offset& same = by_address_[{field.bytes.data(), field.bytes.size(),
                                field.kind, field.width}];
    if (same != 0) return same;
    if (field.kind == FieldKind::kData) return same = AddNewBytes(field);
    Offset& equal = by_contents_[{field.kind, field.width, field.bytes}];
    if (equal == 0) equal = AddNewBytes(field);
    return same = equal;
  }

  // Returns what the field's table holds: a number or an offset.
  uint64_t AddField(const TreeField& field) {
    if (field.kind == FieldKind::kAbsent || field.kind == FieldKind::kNumber) {
      return field.number;
    }
    if (field.kind == FieldKind::kTable) return AddTable(field.tables[0]);
    if (field.kind != FieldKind::kTables) return AddBytes(field);
    std::vector<flatbuffers::Offset<void>> list;
    for (const TreeTable& table : field.tables) {
      list.emplace_back(AddTable(table));
    }
    return HasRoom(4 * list.size()) ? builder_.CreateVector(list).o : 0;
  }

  Offset AddTable(const TreeTable& table) {
    llvm::SmallVector<uint64_t, 16> values;
    std::string key;
    for (const TreeField& field : table.fields) {
      values.push_back(AddField(field));
      key += {static_cast<char>(field.kind), static_cast<char>(field.width)};
      key.append(reinterpret_cast<const char*>(&values.back()), 8);
    }
    Offset& equal = tables_[key];
    if (equal != 0 || !HasRoom(0)) return equal;
    const Offset start = builder_.StartTable();
    // The widest go first, so that nothing is padded.
    for (const uint8_t width : {8, 4, 1}) {
      for (size_t i = 0; i < values.size(); ++i) {
        AddToTable(i, table.fields[i], values[i], width);
      }
    }
    return equal = builder_.EndTable(start);
  }

  void AddToTable(size_t i, const TreeField& field, uint64_t value,
                  uint8_t width) {
    const flatbuffers::voffset_t slot = kVTableHeaderBytes + 2 * i;
    if (field.kind == FieldKind::kNumber && field.width == width) {
      if (width == 8) builder_.AddElement<uint64_t>(slot, value, 0);
      if (width == 4) builder_.AddElement<uint32_t>(slot, value, 0);
      if (width == 1) builder_.AddElement<uint8_t>(slot, value, 0);
    } else if (field.kind > FieldKind::kNumber && width == sizeof(Offset)) {
      builder_.AddOffset(slot, flatbuffers::Offset<void>(value));
    }
  }

  flatbuffers::FlatBufferBuilder builder_;
  bool full_ = false;
  std::map<std::tuple<const void*, size_t, FieldKind, uint8_t>, Offset>
      by_address_;
  std::map<std::tuple<FieldKind, uint8_t, std::string_view>, Offset>
      by_contents_;
  llvm::StringMap<Offset> tables_;
};

}  // namespace

int32_t TreeField::Word(size_t i) const {
  return static_cast<int32_t>(read32le(&bytes[4 * i]));
}

const TreeField& TreeTable::operator[](size_t field) const {
  static const TreeField absent;
  return field < fields.size() ? fields[field] : absent;
}

TreeField& TreeTable::Edit(size_t field) {
  if (field >= fields.size()) fields.resize(field + 1);
  return fields[field];
}

llvm::Expected<FileTree> ReadFileTree(std::span<const std::byte> file) {
  return TreeReader({reinterpret_cast<const char*>(file.data()), file.size()})
      .Read();
}

llvm::Expected<std::string> WriteFileTree(const FileTree& tree) {
  return TreeWriter().Write(tree);
}

}  // namespace memplan::tflite
