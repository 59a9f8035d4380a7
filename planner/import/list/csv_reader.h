// Rows of a CSV text, one at a time, with the lines they start on.
#pragma once

#include <csv.h>

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "llvm/Support/Error.h"

namespace memplan {

// The length of the first line, with its LF, CRLF or CR.
size_t FirstLineLength(std::string_view text);

// Borrows the text.
class CsvReader {
 public:
  CsvReader(std::string_view text, char separator, size_t first_line);
  CsvReader(const CsvReader&) = delete;
  CsvReader& operator=(const CsvReader&) = delete;
  ~CsvReader();

  // Moves to the next row that is not all empty cells. False at the end.
  llvm::Expected<bool> Next();

  size_t line() const { return line_; }
  size_t width() const { return cell_ends_.size(); }

  // Unquoted, and valid until Next(). Empty beyond the row's width.
  std::string_view cell(size_t index) const {
    if (index >= width()) return {};
    const size_t begin = index == 0 ? 0 : cell_ends_[index - 1];
    return {cells_.data() + begin, cell_ends_[index] - begin};
  }

 private:
  static void OnCell(void* data, size_t size, void* self);
  static void OnRowEnd(int terminator, void* self);
  llvm::Error ReadRow();

  csv_parser parser_{};
  std::string_view rest_;
  size_t next_line_;
  size_t line_ = 0;
  bool row_ended_ = false;
  std::string cells_;
  std::vector<size_t> cell_ends_;
};

}  // namespace memplan
