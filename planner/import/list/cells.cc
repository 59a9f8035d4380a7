#include "planner/import/list/cells.h"

#include <csv.h>

#include <algorithm>
#include <charconv>
#include <optional>

#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/JSON.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

using llvm::StringRef;

constexpr llvm::StringLiteral kNoBreakSpace = "\u00a0";
constexpr llvm::StringLiteral kGroupMarks[] = {
    ",", ".", " ", "'", "_", kNoBreakSpace, "\u202f", "\u2019"};

bool AllDigits(StringRef text) {
  return !text.empty() && llvm::all_of(text, llvm::isDigit);
}

llvm::Error NotWhole() {
  return BadInput(
      "is not a whole number; write plain digits, with no fraction or unit");
}

// The digits of "1024" or "1 024". Groups may also be Indian: "10,48,576".
std::optional<std::string> Ungroup(StringRef text) {
  if (AllDigits(text)) return text.str();
  for (const StringRef mark : kGroupMarks) {
    llvm::SmallVector<StringRef> groups;
    text.split(groups, mark);
    const auto fits = [](StringRef group) {
      return group.size() == 2 || group.size() == 3;
    };
    if (llvm::all_of(groups, AllDigits) && groups.front().size() <= 3 &&
        groups.front()[0] != '0' && groups.back().size() == 3 &&
        llvm::all_of(llvm::drop_begin(groups), fits)) {
      return llvm::join(groups, "");
    }
  }
  return std::nullopt;
}

// The digits of "6.40E+01". In "1.05E+06" the last four are unknown.
llvm::Expected<std::string> ExpandExponent(StringRef mantissa, size_t power) {
  const StringRef whole = mantissa.take_while(llvm::isDigit);
  StringRef fraction = mantissa.drop_front(whole.size());
  if (!fraction.consume_front(".")) fraction.consume_front(",");
  if (fraction.size() < power) {
    return BadInput(
        "may have lost digits to scientific notation; format the column as "
        "whole numbers and save again");
  }
  std::string digits = whole.str() + fraction.take_front(power).str();
  if (!AllDigits(digits) || !fraction.drop_front(power).ltrim('0').empty()) {
    return NotWhole();
  }
  return digits;
}

// The digits of an unsigned number that a spreadsheet has formatted.
llvm::Expected<std::string> PlainDigits(StringRef text) {
  const size_t letter = text.find_first_of("eE");
  size_t power = 0;
  if (letter != StringRef::npos && llvm::isDigit(text[0]) &&
      !text.substr(letter + 1).ltrim('+').getAsInteger(10, power)) {
    return ExpandExponent(text.take_front(letter), power);
  }
  const size_t mark = text.find_last_of(".,");
  const StringRef whole = text.substr(0, mark);
  if (const std::optional<std::string> digits = Ungroup(text)) {
    if (mark == StringRef::npos || !AllDigits(whole)) return *digits;
    return BadInput(
        "is ambiguous, as '{0}' marks thousands in some countries and decimals "
        "in others; write plain digits, such as {1}",
        text[mark], *digits);
  }
  if (mark != StringRef::npos && !whole.contains(text[mark]) &&
      text.substr(mark + 1).ltrim('0').empty()) {
    if (const std::optional<std::string> digits = Ungroup(whole)) {
      return *digits;
    }
  }
  return NotWhole();
}

llvm::Expected<int64_t> ParseFormattedInteger(StringRef text) {
  const bool negative = text.consume_front("-") || text.consume_front("\u2212");
  if (!negative) text.consume_front("+");
  std::string digits;
  unsigned radix = 10;
  if (text.size() > 2 && text.take_front(2).equals_insensitive("0x") &&
      llvm::all_of(text.drop_front(2), llvm::isHexDigit)) {
    digits = text.drop_front(2);
    radix = 16;
  } else {
    MEMPLAN_ASSIGN_OR_RETURN(digits, PlainDigits(text));
  }
  int64_t value = 0;
  if (StringRef(digits).getAsInteger(radix, value) || value > kMaxBytes) {
    return BadInput("is too large; the limit is 2^60");
  }
  return negative ? -value : value;
}

// An apostrophe keeps such an id from being run as a formula. Ids that merely
// look guarded get one too, so that reading can always remove one.
bool NeedsApostrophe(StringRef id) {
  id = id.ltrim('\'');
  return !id.empty() && StringRef("=+-@\t\r").contains(id.front());
}

bool ConsumeRange(StringRef& text, StringRef mark, int64_t& from, int64_t& to) {
  return !text.consumeInteger(10, from) && text.consume_front(mark) &&
         !text.consumeInteger(10, to);
}

llvm::Expected<Piece> ParseGap(StringRef word, const Buffer& buffer,
                               bool inclusive_end) {
  Piece gap;
  StringRef rest = word;
  if (!ConsumeRange(rest, "-", gap.live.begin, gap.live.end) ||
      (rest.consume_front("@") &&
       !ConsumeRange(rest, ":", gap.low, gap.high)) ||
      !rest.empty()) {
    return BadInput(
        "{0} is not a gap; write 2-5 or 2-5@0:64, with spaces between gaps, "
        "and format the column as text so that it does not turn into dates",
        QuoteCell(word));
  }
  if (inclusive_end && gap.live.end <= kMaxBytes) ++gap.live.end;
  if (gap.live.begin > gap.live.end || gap.low > gap.high) {
    return BadInput("{0} runs backwards; put the smaller number first",
                    QuoteCell(word));
  }
  if (gap.live.begin < buffer.live.begin || gap.live.end > buffer.live.end) {
    return BadInput("{0} leaves the buffer's steps [{1}, {2}); shorten it",
                    QuoteCell(word), buffer.live.begin, buffer.live.end);
  }
  if (gap.low < 0 || gap.high > buffer.size_bytes) {
    return BadInput("{0} leaves the buffer's {1} bytes; narrow it",
                    QuoteCell(word), buffer.size_bytes);
  }
  return gap;
}

}  // namespace

StringRef TrimCell(StringRef cell) {
  do {
    cell = cell.trim();
  } while (cell.consume_front(kNoBreakSpace) ||
           cell.consume_back(kNoBreakSpace));
  return cell;
}

std::string QuoteCell(StringRef cell) {
  constexpr size_t kMaxShown = 100;
  const StringRef shown = cell.take_front(kMaxShown);
  const bool is_utf8 = llvm::json::isUTF8(shown);
  std::string quoted = "'";
  for (const char byte : shown) {
    if (llvm::isPrint(byte) || (is_utf8 && !llvm::isASCII(byte))) {
      quoted += byte;
    } else {
      quoted += "\\x" + llvm::toHex(StringRef(&byte, 1));
    }
  }
  return quoted + (cell.size() > kMaxShown ? "...'" : "'");
}

llvm::Expected<int64_t> ParseInteger(StringRef cell) {
  int64_t value = 0;
  const auto [end, failure] = std::from_chars(cell.begin(), cell.end(), value);
  if (failure == std::errc() && end == cell.end() && value >= 0 &&
      value <= kMaxBytes) {
    return value;
  }
  llvm::Expected<int64_t> formatted = ParseFormattedInteger(TrimCell(cell));
  if (formatted) return formatted;
  return BadInput("{0} {1}", QuoteCell(cell),
                  llvm::toString(formatted.takeError()));
}

llvm::Expected<std::string> ParseId(StringRef cell) {
  if (!llvm::json::isUTF8(cell)) {
    return BadInput("{0} is not UTF-8; save the file as CSV UTF-8",
                    QuoteCell(cell));
  }
  if (NeedsApostrophe(cell)) cell.consume_front("'");
  return cell.str();
}

void WriteId(StringRef id, llvm::raw_ostream& out) {
  const std::string text = (NeedsApostrophe(id) ? "'" : "") + id.str();
  if (text.find_first_of("\",; \t\r\n") == std::string::npos) {
    out << text;
    return;
  }
  std::string quoted(2 * text.size() + 2, '\0');
  out.write(quoted.data(),
            csv_write(quoted.data(), quoted.size(), text.data(), text.size()));
}

llvm::Expected<std::vector<Piece>> ParseGaps(StringRef cell,
                                             const Buffer& buffer,
                                             bool inclusive_end) {
  llvm::SmallVector<StringRef> words;
  llvm::SplitString(TrimCell(cell), words);
  std::vector<Piece> gaps;
  for (const StringRef word : words) {
    MEMPLAN_ASSIGN_OR_RETURN(const Piece gap,
                             ParseGap(word, buffer, inclusive_end));
    if (!gap.live.empty()) gaps.push_back(gap);
  }
  std::sort(gaps.begin(), gaps.end(), [](const Piece& a, const Piece& b) {
    return a.live.begin < b.live.begin;
  });
  for (size_t i = 1; i < gaps.size(); ++i) {
    if (gaps[i - 1].live.Overlaps(gaps[i].live)) {
      return BadInput("{0} has two gaps at step {1}; keep them apart",
                      QuoteCell(cell), gaps[i].live.begin);
    }
  }
  return gaps;
}

void WriteGaps(const std::vector<Piece>& gaps, llvm::raw_ostream& out) {
  llvm::ListSeparator space(" ");
  for (const Piece& gap : gaps) {
    out << space << gap.live.begin << '-' << gap.live.end;
    if (gap.low != 0 || gap.high != 0) out << '@' << gap.low << ':' << gap.high;
  }
}

}  // namespace memplan
