#include "planner/import/list/csv_reader.h"

#include "schema/support/error.h"

namespace memplan {

size_t FirstLineLength(std::string_view text) {
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\n') return i + 1;
    if (text[i] == '\r') return i + (text.substr(i, 2) == "\r\n" ? 2 : 1);
  }
  return text.size();
}

CsvReader::CsvReader(std::string_view text, char separator, size_t first_line)
    : rest_(text), next_line_(first_line) {
  // Strict, because a stray quote would otherwise swallow whole rows.
  csv_init(&parser_, CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL);
  csv_set_delim(&parser_, separator);
}

CsvReader::~CsvReader() { csv_free(&parser_); }

llvm::Expected<bool> CsvReader::Next() {
  while (!rest_.empty()) {
    MEMPLAN_RETURN_IF_ERROR(ReadRow());
    if (cells_.find_first_not_of(' ') != std::string::npos) return true;
  }
  return false;
}

void CsvReader::OnCell(void* data, size_t size, void* self) {
  auto& reader = *static_cast<CsvReader*>(self);
  reader.cells_.append(static_cast<const char*>(data), size);
  reader.cell_ends_.push_back(reader.cells_.size());
}

void CsvReader::OnRowEnd(int /*terminator*/, void* self) {
  static_cast<CsvReader*>(self)->row_ended_ = true;
}

// libcsv reports no positions, so it is fed a line at a time.
llvm::Error CsvReader::ReadRow() {
  line_ = next_line_;
  row_ended_ = false;
  cells_.clear();
  cell_ends_.clear();
  while (!row_ended_ && !rest_.empty()) {
    const size_t length = FirstLineLength(rest_);
    if (csv_parse(&parser_, rest_.data(), length, OnCell, OnRowEnd, this) !=
        length) {
      return BadInput(
          "line {0}, cell {1}: misplaced quote; put the whole cell in quotes "
          "and double those inside it",
          line_, width() + 1);
    }
    rest_.remove_prefix(length);
    ++next_line_;
  }
  if (!row_ended_ && csv_fini(&parser_, OnCell, OnRowEnd, this) != 0) {
    return BadInput(
        "line {0}, cell {1}: the quote is never closed; close it, or check "
        "that the file is complete",
        line_, width() + 1);
  }
  return llvm::Error::success();
}

}  // namespace memplan
