#include "planner/hosts/tflite_micro/zip.h"

#include <cstdint>
#include <limits>

#include "llvm/Support/Endian.h"
#include "schema/support/error.h"

namespace memplan::tflite {

// A zip ends with a record that gives the size and position of its directory,
// whose entries give the positions of the files.
llvm::Expected<std::string> MoveWithZip(std::string_view bytes, size_t from,
                                        size_t to) {
  namespace endian = llvm::support::endian;
  constexpr size_t kRecordBytes = 22;
  constexpr size_t kZip64LocatorBytes = 20;
  constexpr size_t kEntryBytes = 46;
  const auto word = [&](size_t at) -> size_t {
    return endian::read32le(&bytes[at]);
  };
  const auto half = [&](size_t at) -> size_t {
    return endian::read16le(&bytes[at]);
  };
  const auto refuse = [] {
    return BadInput("the zip of files at its end is damaged or is a Zip64");
  };
  std::string moved(bytes);
  const size_t record = bytes.rfind("PK\5\6");
  if (record == std::string_view::npos ||
      bytes.size() - record < kRecordBytes) {
    return moved;
  }
  if (record >= kZip64LocatorBytes &&
      bytes.substr(record - kZip64LocatorBytes, 4) == "PK\6\7") {
    return refuse();
  }
  // Weights may hold the record's mark by chance.
  const size_t directory_bytes = word(record + 12);
  if (word(record + 16) + directory_bytes != from + record) return moved;
  if (directory_bytes > record ||
      to + record > std::numeric_limits<uint32_t>::max()) {
    return refuse();
  }
  const auto move = [&](size_t at) {
    endian::write32le(&moved[at], word(at) - from + to);
  };
  move(record + 16);
  for (size_t at = record - directory_bytes; at < record;) {
    if (record - at < kEntryBytes || bytes.substr(at, 4) != "PK\1\2" ||
        word(at + 42) < from || word(at + 42) >= word(record + 16)) {
      return refuse();
    }
    move(at + 42);
    // A name, an extra field and a comment follow the entry.
    at += kEntryBytes + half(at + 28) + half(at + 30) + half(at + 32);
  }
  return moved;
}

}  // namespace memplan::tflite
