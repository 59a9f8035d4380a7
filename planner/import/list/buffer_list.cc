#include "planner/import/list/buffer_list.h"

#include <algorithm>
#include <array>
#include <cassert>
#include <charconv>
#include <optional>
#include <string>

#include "llvm/ADT/DenseSet.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/ConvertUTF.h"
#include "planner/import/list/cells.h"
#include "planner/import/list/csv_reader.h"
#include "schema/limits.h"
#include "schema/support/error.h"
#include "schema/support/text_limit.h"

namespace memplan {
namespace {

struct ListHeader {
  enum Column {
    kId,
    kLower,
    kUpper,
    kSize,
    kAlignment,
    kOffset,
    kHint,
    kGaps,
    kPool,
    kUses
  };
  static constexpr size_t kColumnCount = kUses + 1;
  static constexpr std::array kRequired = {kId, kLower, kUpper, kSize};

  // The text from the header row on, and the line where that starts.
  std::string_view table;
  size_t line = 1;
  char separator = ',';
  // Every cell of the row, trimmed, as the file spells it.
  std::vector<std::string> titles;
  // Indices into `titles`. The required columns have one.
  std::array<std::optional<size_t>, kColumnCount> positions;
  // Whether kUpper is titled `end`.
  bool inclusive_end = false;
};

using Column = ListHeader::Column;

// Bounds the time spent on a file that is no list.
constexpr size_t kMaxTitleLines = 1000;

struct Spelling {
  llvm::StringLiteral name;
  Column column;
};

// Starts with the usual names, in the order of the enum.
constexpr Spelling kSpellings[] = {
    {"id", Column::kId},
    {"lower", Column::kLower},
    {"upper", Column::kUpper},
    {"size", Column::kSize},
    {"alignment", Column::kAlignment},
    {"offset", Column::kOffset},
    {"hint", Column::kHint},
    {"gaps", Column::kGaps},
    {"pool", Column::kPool},
    {"uses", Column::kUses},
    {"buffer", Column::kId},
    {"bufferid", Column::kId},
    {"begin", Column::kLower},
    {"start", Column::kLower},
    {"end", Column::kUpper},
};

// "Buffer ID" gives "bufferid", and "Size (bytes)" gives "size".
std::string Normalize(llvm::StringRef title) {
  std::string letters;
  for (const char letter : title) {
    if (llvm::isAlnum(letter)) letters += llvm::toLower(letter);
  }
  llvm::StringRef name = letters;
  name.consume_back("bytes");
  return name.str();
}

std::optional<Column> ColumnTitled(llvm::StringRef title) {
  const std::string name = Normalize(title);
  for (const Spelling& spelling : kSpellings) {
    if (spelling.name == name) return spelling.column;
  }
  return std::nullopt;
}

// The first row of `table`, taken as a header.
ListHeader ReadCandidate(std::string_view table, size_t line, char separator) {
  ListHeader header{.table = table, .line = line, .separator = separator};
  CsvReader row(table, separator, line);
  // Titles need not be CSV, and the wrong separator misplaces quotes.
  if (llvm::errorToBool(row.Next().takeError()) || row.line() != line) {
    return header;
  }
  for (size_t i = 0; i < row.width(); ++i) {
    header.titles.push_back(TrimCell(row.cell(i)).str());
    if (const std::optional<Column> column = ColumnTitled(row.cell(i))) {
      if (!header.positions[*column]) header.positions[*column] = i;
    }
  }
  return header;
}

std::vector<llvm::StringRef> MissingColumns(const ListHeader& header) {
  std::vector<llvm::StringRef> missing;
  for (const Column column : ListHeader::kRequired) {
    if (!header.positions[column]) missing.push_back(kSpellings[column].name);
  }
  return missing;
}

// Ignoring "align" or "ofset" as an unknown column would drop a constraint.
std::optional<Column> MisspelledColumn(const ListHeader& header,
                                       llvm::StringRef title) {
  const std::string name = Normalize(title);
  for (const Column column :
       {Column::kAlignment, Column::kOffset, Column::kGaps}) {
    const llvm::StringRef usual = kSpellings[column].name;
    const bool shortened =
        name.size() >= 3 && usual.take_front(name.size()) == name;
    if (!header.positions[column] &&
        (shortened || usual.edit_distance(name) < usual.size() / 3)) {
      return column;
    }
  }
  return std::nullopt;
}

llvm::Error CheckTitles(const ListHeader& header) {
  for (size_t i = 0; i < header.titles.size(); ++i) {
    const std::string& title = header.titles[i];
    if (const std::optional<Column> column = ColumnTitled(title)) {
      const size_t first = *header.positions[*column];
      if (first == i) continue;
      return BadInput(
          "line {0}: columns {1} ({2}) and {3} ({4}) both give '{5}'; delete "
          "or rename one",
          header.line, first + 1, QuoteCell(header.titles[first]), i + 1,
          QuoteCell(title), kSpellings[*column].name);
    }
    if (const std::optional<Column> meant = MisspelledColumn(header, title)) {
      return BadInput(
          "line {0}: column {1} looks like '{2}'; spell it so, or give it "
          "another name to have it ignored",
          header.line, QuoteCell(title), kSpellings[*meant].name);
    }
  }
  return llvm::Error::success();
}

llvm::Error NoHeader(const ListHeader& closest) {
  const std::vector<llvm::StringRef> missing = MissingColumns(closest);
  if (missing.size() > 2) {
    return BadInput(
        "found no header row; a buffer list is a UTF-8 CSV file that starts "
        "with id,lower,upper,size");
  }
  return BadInput(
      "line {0}: the header {1} has no '{2}' column; a buffer list needs id, "
      "lower, upper and size",
      closest.line, QuoteCell(llvm::join(closest.titles, ",")),
      llvm::join(missing, "' or '"));
}

// The first row that names the required columns. The result borrows `text`.
llvm::Expected<ListHeader> FindListHeader(std::string_view text) {
  std::string separators = ",;\t|";
  // Excel's own way to declare one.
  llvm::StringRef declared =
      llvm::StringRef(text).take_front(FirstLineLength(text)).trim("\"\r\n");
  if (declared.consume_front_insensitive("sep=") && !declared.empty()) {
    separators.insert(0, 1, declared.front());
  }
  ListHeader closest;
  for (size_t line = 1; line <= kMaxTitleLines && !text.empty(); ++line) {
    for (const char separator : separators) {
      ListHeader header = ReadCandidate(text, line, separator);
      const size_t missing = MissingColumns(header).size();
      if (missing == 0) {
        MEMPLAN_RETURN_IF_ERROR(CheckTitles(header));
        header.inclusive_end =
            Normalize(header.titles[*header.positions[Column::kUpper]]) ==
            "end";
        return header;
      }
      if (missing < MissingColumns(closest).size()) closest = std::move(header);
    }
    text.remove_prefix(FirstLineLength(text));
  }
  return NoHeader(closest);
}

// Reads the rows under a header. Borrows it.
class TableReader {
 public:
  TableReader(const ListHeader& header, bool with_uses)
      : header_(header),
        with_uses_(with_uses && header.positions[Column::kUses]),
        row_(header.table, header.separator, header.line) {}

  llvm::Expected<PooledList> Read() && {
    buffers_.reserve(EstimateRows());
    while (true) {
      MEMPLAN_ASSIGN_OR_RETURN(const bool more, row_.Next());
      if (!more) break;
      // Besides the first row, pages and joined files repeat the header.
      if (IsHeaderRow()) continue;
      MEMPLAN_RETURN_IF_ERROR(CheckRowShape());
      MEMPLAN_RETURN_IF_ERROR(ReadBuffer(buffers_.emplace_back()));
      MEMPLAN_RETURN_IF_ERROR(ReadPool());
      MEMPLAN_RETURN_IF_ERROR(ReadUses());
      lines_.push_back(row_.line());
    }
    MEMPLAN_RETURN_IF_ERROR(CheckIdsDiffer());
    if (pools_.names.empty()) pools_ = {};
    return PooledList{std::move(buffers_), std::move(pools_), std::move(uses_),
                      IgnoredTitles()};
  }

 private:
  std::vector<std::string> IgnoredTitles() const {
    std::vector<std::string> titles;
    for (size_t i = 0; i < header_.titles.size(); ++i) {
      const bool read = header_.positions[Column::kUses] == i
                            ? with_uses_
                            : llvm::is_contained(header_.positions, i);
      if (read || header_.titles[i].empty()) continue;
      titles.push_back(QuoteCell(header_.titles[i]));
    }
    return titles;
  }

  size_t EstimateRows() const {
    constexpr size_t kShortestRow = sizeof("a,0,1,1");
    return std::min<size_t>(llvm::count(header_.table, '\n'),
                            header_.table.size() / kShortestRow);
  }

  llvm::StringRef Cell(Column column) const {
    const std::optional<size_t> position = header_.positions[column];
    return position ? row_.cell(*position) : std::string_view();
  }

  bool IsBlank(Column column) const {
    const llvm::StringRef cell = Cell(column);
    return cell.empty() || (!llvm::isAlnum(cell[0]) && TrimCell(cell).empty());
  }

  const std::string& Title(Column column) const {
    return header_.titles[*header_.positions[column]];
  }

  bool IsHeaderRow() const {
    const llvm::StringRef size = Cell(Column::kSize);
    if (size.empty() || llvm::isDigit(size[0])) return false;
    return llvm::all_of(ListHeader::kRequired, [&](Column column) {
      return TrimCell(Cell(column)) == Title(column);
    });
  }

  llvm::Error At(Column column, llvm::Error error) const {
    return WithContext(
        Format("line {0}, column {1}", row_.line(), QuoteCell(Title(column))),
        std::move(error));
  }

  llvm::Error Refuse(Column column, const std::string& reason) const {
    return At(column, BadInput("{0} {1}", QuoteCell(Cell(column)), reason));
  }

  llvm::Error CheckRowShape() const {
    for (const Column column : ListHeader::kRequired) {
      if (!IsBlank(column)) continue;
      return At(column, BadInput("the cell is empty; fill it in, or delete the "
                                 "row if it holds a total or a note"));
    }
    // An unquoted separator, as in 1,024, pushes cells past the last title.
    size_t titled = header_.titles.size();
    while (header_.titles[titled - 1].empty()) --titled;
    for (size_t i = titled; i < row_.width(); ++i) {
      const llvm::StringRef cell = TrimCell(row_.cell(i));
      if (cell.empty()) continue;
      if (i < header_.titles.size() && !llvm::isDigit(cell[0])) continue;
      return BadInput(
          "line {0}: cell {1} ({2}) has no column; write numbers without "
          "thousands separators, quote text that holds {3}, or name the column",
          row_.line(), i + 1, QuoteCell(cell),
          QuoteCell(llvm::StringRef(&header_.separator, 1)));
    }
    return llvm::Error::success();
  }

  llvm::Expected<int64_t> Integer(Column column,
                                  int64_t minimum = -kMaxBytes) const {
    llvm::Expected<int64_t> value = ParseInteger(Cell(column));
    if (!value) return At(column, value.takeError());
    if (*value < minimum) {
      return Refuse(column, Format("is too small; write {0} or more", minimum));
    }
    return value;
  }

  llvm::Expected<Lifetime> ReadLifetime() const {
    Lifetime live;
    MEMPLAN_ASSIGN_OR_RETURN(live.begin, Integer(Column::kLower));
    MEMPLAN_ASSIGN_OR_RETURN(live.end, Integer(Column::kUpper));
    if (header_.inclusive_end) ++live.end;
    if (live.end < live.begin) {
      return Refuse(Column::kUpper,
                    Format("is before the first step, {0}; swap or correct "
                           "the two",
                           live.begin));
    }
    return live;
  }

  llvm::Error ReadPlacement(Buffer& buffer) const {
    if (!IsBlank(Column::kAlignment)) {
      MEMPLAN_ASSIGN_OR_RETURN(buffer.alignment,
                               Integer(Column::kAlignment, 1));
      if (buffer.alignment > kMaxAlignment) {
        return Refuse(Column::kAlignment, "is too large; the limit is 2^30");
      }
    }
    if (!IsBlank(Column::kOffset)) {
      MEMPLAN_ASSIGN_OR_RETURN(buffer.pinned_offset,
                               Integer(Column::kOffset, 0));
      if (*buffer.pinned_offset % buffer.alignment != 0) {
        return Refuse(Column::kOffset,
                      Format("is not a multiple of the alignment, {0}; move "
                             "it, or empty the cell to leave the buffer free",
                             buffer.alignment));
      }
    }
    if (!IsBlank(Column::kHint)) {
      MEMPLAN_ASSIGN_OR_RETURN(const int64_t hint, Integer(Column::kHint, -1));
      // MiniMalloc writes -1 for none.
      if (hint >= 0) buffer.hint = hint;
    }
    return llvm::Error::success();
  }

  llvm::Error ReadBuffer(Buffer& buffer) {
    llvm::Expected<std::string> name = ParseId(Cell(Column::kId));
    if (!name) return At(Column::kId, name.takeError());
    buffer.name = std::move(*name);
    MEMPLAN_ASSIGN_OR_RETURN(buffer.live, ReadLifetime());
    MEMPLAN_ASSIGN_OR_RETURN(buffer.size_bytes, Integer(Column::kSize, 0));
    if (IsTotalsRow(buffer)) {
      return Refuse(Column::kSize,
                    "is the sum of the sizes above; delete this totals row, "
                    "or rename it if it is a buffer");
    }
    size_sum_bytes_ += buffer.size_bytes;
    MEMPLAN_RETURN_IF_ERROR(ReadPlacement(buffer));
    if (!IsBlank(Column::kGaps)) {
      llvm::Expected<std::vector<Piece>> gaps =
          ParseGaps(Cell(Column::kGaps), buffer, header_.inclusive_end);
      if (!gaps) return At(Column::kGaps, gaps.takeError());
      buffer.gaps = std::move(*gaps);
    }
    total_bytes_ +=
        buffer.size_bytes + buffer.alignment + buffer.pinned_offset.value_or(0);
    if (total_bytes_ > kMaxBytes) {
      return Refuse(Column::kSize,
                    "is too large: sizes, alignments and offsets together "
                    "must stay within 2^60 bytes");
    }
    return llvm::Error::success();
  }

  llvm::Error ReadPool() {
    if (!header_.positions[Column::kPool]) return llvm::Error::success();
    std::optional<uint32_t>& pool = pools_.of_buffer.emplace_back();
    if (IsBlank(Column::kPool)) return llvm::Error::success();
    llvm::Expected<std::string> name = ParseId(TrimCell(Cell(Column::kPool)));
    if (!name) return At(Column::kPool, name.takeError());
    const auto [found, is_new] =
        pool_numbers_.try_emplace(*name, pools_.names.size());
    if (is_new) pools_.names.push_back(std::move(*name));
    pool = found->second;
    return llvm::Error::success();
  }

  llvm::Error ReadUses() {
    if (!with_uses_) return llvm::Error::success();
    uses_.push_back(1);
    if (IsBlank(Column::kUses)) return llvm::Error::success();
    MEMPLAN_ASSIGN_OR_RETURN(uses_.back(), Integer(Column::kUses, 0));
    return llvm::Error::success();
  }

  // A totals row that fills every column would pass for a buffer. The name
  // alone proves nothing: models have tensors called "total".
  bool IsTotalsRow(const Buffer& buffer) const {
    return buffer.size_bytes == size_sum_bytes_ && lines_.size() >= 2 &&
           llvm::StringRef(buffer.name).contains_insensitive("total");
  }

  llvm::Error CheckIdsDiffer() const {
    // Hashing first, and comparing names only on a match, lets the set's cache
    // misses overlap. DenseSet reserves the two largest keys.
    std::vector<size_t> hashes(buffers_.size());
    std::ranges::transform(buffers_, hashes.begin(), [](const Buffer& buffer) {
      return std::hash<std::string>()(buffer.name) / 2;
    });
    llvm::DenseSet<size_t> seen(hashes.size());
    for (size_t i = 0; i < hashes.size(); ++i) {
      if (seen.insert(hashes[i]).second) continue;
      const std::string& name = buffers_[i].name;
      size_t first = 0;
      while (buffers_[first].name != name) ++first;
      if (first == i) continue;
      return BadInput(
          "line {0}, column {1}: {2} is already on line {3}; give each buffer "
          "its own id",
          lines_[i], QuoteCell(Title(Column::kId)), QuoteCell(name),
          lines_[first]);
    }
    return llvm::Error::success();
  }

  const ListHeader& header_;
  bool with_uses_;
  CsvReader row_;
  std::vector<Buffer> buffers_;
  ListPools pools_;
  llvm::StringMap<uint32_t> pool_numbers_;
  std::vector<int64_t> uses_;
  std::vector<size_t> lines_;  // Of each buffer.
  int64_t size_sum_bytes_ = 0;
  int64_t total_bytes_ = 0;  // Alignments and pinned offsets included.
};

// Each after a comma. Faster than the stream's own formatting.
void WriteNumbers(const std::array<int64_t, 4>& numbers,
                  llvm::raw_ostream& out) {
  std::array<char, 4 * sizeof(",-9223372036854775808")> text;
  char* end = text.data();
  for (const int64_t number : numbers) {
    *end++ = ',';
    end = std::to_chars(end, end + 20, number).ptr;
  }
  out.write(text.data(), end - text.data());
}

}  // namespace

llvm::Expected<PooledList> ReadPooledList(std::string_view text,
                                          bool with_uses) {
  MEMPLAN_RETURN_IF_ERROR(RefuseOverMib(text.size(), 1024, "a buffer list"));
  std::string converted;
  const llvm::ArrayRef<char> bytes(text.data(), text.size());
  if (llvm::hasUTF16ByteOrderMark(bytes)) {
    if (!llvm::convertUTF16ToUTF8String(bytes, converted)) {
      return BadInput("the UTF-16 text is damaged; save it as CSV UTF-8");
    }
    text = converted;
  }
  llvm::StringRef utf8 = text;
  utf8.consume_front("\ufeff");
  MEMPLAN_ASSIGN_OR_RETURN(const ListHeader header, FindListHeader(utf8));
  return TableReader(header, with_uses).Read();
}

void WriteBufferList(std::span<const Buffer> buffers,
                     std::span<const int64_t> offsets, llvm::raw_ostream& out,
                     std::span<const std::string> arena_names,
                     std::span<const uint32_t> arena_of) {
  assert(buffers.size() == offsets.size());
  const bool aligned = llvm::any_of(
      buffers, [](const Buffer& buffer) { return buffer.alignment != 1; });
  const bool gapped = llvm::any_of(
      buffers, [](const Buffer& buffer) { return !buffer.gaps.empty(); });
  const bool pooled = arena_names.size() > 1;
  out << "id,lower,upper,size,offset" << (pooled ? ",pool" : "")
      << (aligned ? ",alignment" : "") << (gapped ? ",gaps" : "") << '\n';
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Buffer& buffer = buffers[i];
    WriteId(buffer.name, out);
    WriteNumbers(
        {buffer.live.begin, buffer.live.end, buffer.size_bytes, offsets[i]},
        out);
    if (pooled) WriteId(arena_names[arena_of[i]], out << ',');
    if (aligned) out << ',' << buffer.alignment;
    if (gapped) WriteGaps(buffer.gaps, out << ',');
    out << '\n';
  }
}

}  // namespace memplan
