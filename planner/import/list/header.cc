#include "planner/import/list/header.h"

#include "llvm/ADT/StringExtras.h"
#include "planner/import/list/cells.h"
#include "planner/import/list/csv_reader.h"
#include "schema/error.h"

namespace memplan {
namespace {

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

}  // namespace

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

}  // namespace memplan
