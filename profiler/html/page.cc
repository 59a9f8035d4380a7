#include "profiler/html/page.h"

#include <string_view>
#include <utility>

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Base64.h"
#include "llvm/Support/SHA256.h"
#include "page_assets.h"
#include "profiler/html/page_data.h"
#include "schema/error.h"

namespace memplan {
namespace {

std::string HashSource(llvm::StringRef text) {
  const auto digest = llvm::SHA256::hash(llvm::arrayRefFromStringRef(text));
  return "'sha256-" + llvm::encodeBase64(digest) + "'";
}

// Allows no request, and no script or style but our own.
std::string SecurityPolicy() {
  return Format(
      "default-src 'none'; script-src {0}; style-src {1}; img-src data:; "
      "base-uri 'none'; form-action 'none'",
      HashSource(kPageScript), HashSource(kPageStyle));
}

// Inside a <script>, only "<" can begin markup, and in JSON it occurs only in
// strings. The line separators would trip tools that take the data for code.
std::string EscapeForScript(std::string_view json) {
  constexpr std::pair<std::string_view, std::string_view> kEscapes[] = {
      {"<", "\\u003c"}, {"\u2028", "\\u2028"}, {"\u2029", "\\u2029"}};
  std::string escaped;
  escaped.reserve(json.size());
  while (!json.empty()) {
    std::pair step(json.substr(0, 1), json.substr(0, 1));
    for (const auto& escape : kEscapes) {
      if (json.starts_with(escape.first)) step = escape;
    }
    escaped += step.second;
    json.remove_prefix(step.first.size());
  }
  return escaped;
}

}  // namespace

llvm::Error WritePage(const Plan& plan, const PageOptions& options,
                      llvm::raw_ostream& out) {
  MEMPLAN_ASSIGN_OR_RETURN(const std::string data, PageData(plan, options));
  // In the markup's order. What is filled in is never searched for a slot.
  const std::pair<const char*, std::string> slots[] = {
      {"{{policy}}", SecurityPolicy()},
      {"{{style}}", kPageStyle},
      {"{{data}}", EscapeForScript(data)},
      {"{{script}}", kPageScript}};
  llvm::StringRef rest = kPageMarkup;
  for (const auto& [slot, text] : slots) {
    const auto [before, after] = rest.split(slot);
    out << before << text;
    rest = after;
  }
  out << rest;
  return llvm::Error::success();
}

}  // namespace memplan
