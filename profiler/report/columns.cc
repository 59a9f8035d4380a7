#include "profiler/report/columns.h"

#include <algorithm>
#include <span>
#include <vector>

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/ConvertUTF.h"
#include "llvm/Support/Unicode.h"

namespace memplan {
namespace {

struct Glyph {
  std::string_view text;
  int columns = 1;
};

// Takes the first character off `text`.
Glyph TakeGlyph(std::string_view& text) {
  const auto* begin = reinterpret_cast<const llvm::UTF8*>(text.data());
  const llvm::UTF8* next = begin;
  llvm::UTF32 code = 0;
  const bool valid =
      llvm::convertUTF8Sequence(&next, begin + text.size(), &code,
                                llvm::strictConversion) == llvm::conversionOK;
  const std::string_view bytes = text.substr(0, valid ? next - begin : 1);
  text.remove_prefix(bytes.size());
  const auto within = [&](llvm::UTF32 first, llvm::UTF32 last) {
    return code >= first && code <= last;
  };
  // Line separators and changes of direction.
  if (!valid || within(0x2028, 0x202e) || within(0x2066, 0x2069)) return {"?"};
  // Emoji, which LLVM 14's tables predate, and the mark that makes one.
  if (within(0x1f000, 0x1faff) || within(0x231a, 0x23ff) ||
      within(0x25fd, 0x27bf) || within(0x2b00, 0x2bff) || code == 0xfe0f) {
    return {bytes, 2};
  }
  const int columns = llvm::sys::unicode::columnWidthUTF8(bytes);
  return columns < 0 ? Glyph{"?"} : Glyph{bytes, columns};
}

std::vector<Glyph> GlyphsOf(std::string_view text) {
  std::vector<Glyph> glyphs;
  while (!text.empty()) glyphs.push_back(TakeGlyph(text));
  return glyphs;
}

std::string JoinGlyphs(std::span<const Glyph> glyphs) {
  std::string text;
  for (const Glyph& glyph : glyphs) text += glyph.text;
  return text;
}

// How many of the first glyphs fit.
size_t GlyphsWithin(std::span<const Glyph> glyphs, int columns) {
  size_t count = 0;
  while (count < glyphs.size() && glyphs[count].columns <= columns) {
    columns -= glyphs[count++].columns;
  }
  return count;
}

// Cuts off the last glyphs.
void ClipGlyphs(std::vector<Glyph>& glyphs, int columns) {
  if (GlyphsWithin(glyphs, columns) == glyphs.size()) return;
  glyphs.resize(GlyphsWithin(glyphs, columns - 1));
  if (columns > 0) glyphs.push_back({"…"});
}

std::string WrapLine(std::string_view line, int indent) {
  const std::vector<Glyph> glyphs = GlyphsOf(line);
  std::span<const Glyph> rest = glyphs;
  std::string text;
  for (int room = kTerminalColumns;; room = kTerminalColumns - indent) {
    const size_t fitting = GlyphsWithin(rest, room);
    if (fitting == rest.size()) return text + JoinGlyphs(rest);
    size_t space = fitting;
    while (space > fitting / 2 && rest[space].text != " ") --space;
    const bool at_space = rest[space].text == " ";
    text += JoinGlyphs(rest.first(at_space ? space : fitting)) + '\n' +
            std::string(indent, ' ');
    rest = rest.subspan(at_space ? space + 1 : fitting);
  }
}

}  // namespace

int ColumnsOf(std::string_view text) {
  int columns = 0;
  while (!text.empty()) columns += TakeGlyph(text).columns;
  return columns;
}

std::string ClipEnd(std::string_view text, int columns) {
  std::vector<Glyph> glyphs = GlyphsOf(text);
  ClipGlyphs(glyphs, columns);
  return JoinGlyphs(glyphs);
}

std::string ClipStart(std::string_view text, int columns) {
  std::vector<Glyph> glyphs = GlyphsOf(text);
  std::ranges::reverse(glyphs);
  ClipGlyphs(glyphs, columns);
  std::ranges::reverse(glyphs);
  return JoinGlyphs(glyphs);
}

std::string WrapLines(std::string_view text, int indent) {
  std::vector<std::string> lines;
  for (const llvm::StringRef line : llvm::split(text, '\n')) {
    lines.push_back(WrapLine(line, indent));
  }
  return llvm::join(lines, "\n");
}

}  // namespace memplan
