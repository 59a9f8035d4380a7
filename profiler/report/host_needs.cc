#include "profiler/report/host_needs.h"

#include <algorithm>
#include <map>

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "runtime/session/names.h"
#include "schema/limits.h"
#include "schema/support/error.h"
#include "schema/targets.h"

namespace memplan {
namespace {

constexpr size_t kObstaclesNamed = 4;

// Loading a plan does not check these sizes.
int64_t NeededSize(int64_t bytes) {
  return std::clamp<int64_t>(bytes, 0, kMaxBytes);
}

// Cut short, since any number of entries can share one long string.
std::string NeededText(const flatbuffers::String* text) {
  constexpr size_t kLongest = 1000;
  return Printable(text->string_view().substr(0, kLongest));
}

std::string ListOnce(
    std::span<const TargetNeed> needs,
    llvm::function_ref<std::vector<std::string>(const TargetNeed&)> texts) {
  llvm::MapVector<std::string, std::vector<llvm::StringRef>,
                  std::map<std::string, unsigned>>
      targets_of;
  for (const TargetNeed& need : needs) {
    for (const std::string& text : texts(need)) {
      std::vector<llvm::StringRef>& targets =
          targets_of[llvm::StringRef(text).rtrim('.').str()];
      if (targets.empty() || targets.back() != need.target) {
        targets.emplace_back(need.target);
      }
    }
  }
  std::vector<std::string> items;
  for (const auto& [text, targets] : targets_of) {
    if (items.size() == kObstaclesNamed) {
      items.push_back(Format("and {0:N} more, which --json lists",
                             targets_of.size() - kObstaclesNamed));
      break;
    }
    items.push_back(
        targets.size() == needs.size()
            ? text
            : Format("{0} (on {1})", text, llvm::join(targets, ", ")));
  }
  return llvm::join(items, "; ");
}

}  // namespace

int64_t TargetNeed::BytesOf(const std::string& part) const {
  const auto found = std::ranges::find(parts, part, &NeedPart::name);
  return found == parts.end() ? 0 : found->bytes;
}

std::vector<TargetNeed> ReadNeeds(const Program& program) {
  std::vector<TargetNeed> needs;
  if (program.table->host_needs() == nullptr) return needs;
  for (const fb::HostNeed* table : *program.table->host_needs()) {
    const char* const target = TraitsOf(table->target()).name;
    // Only a damaged plan repeats a target, and reports have a column for each.
    if (std::ranges::count(needs, target, &TargetNeed::target) > 0) continue;
    TargetNeed& need = needs.emplace_back();
    need.target = target;
    need.bytes = NeededSize(table->bytes());
    if (const auto bytes = table->applied_bytes()) {
      need.applied_bytes = NeededSize(*bytes);
    }
    using flatbuffers::VectorLength;
    for (uint32_t i = 0; i < VectorLength(table->parts()); ++i) {
      const fb::HostPart& part = *table->parts()->Get(i);
      need.parts.push_back({NeededText(part.name()), NeededSize(part.bytes()),
                            NeededText(part.about())});
    }
    for (uint32_t i = 0; i < VectorLength(table->refusals()); ++i) {
      need.refusals.push_back(NeededText(table->refusals()->Get(i)));
    }
    for (uint32_t i = 0; i < VectorLength(table->unknowns()); ++i) {
      const fb::HostUnknown& unknown = *table->unknowns()->Get(i);
      need.unknowns.push_back(
          {NeededText(unknown.what()), Format("{0:x-16}", unknown.digest())});
    }
  }
  return needs;
}

const TargetNeed& LargestNeed(std::span<const TargetNeed> needs) {
  return *std::ranges::max_element(needs, {}, &TargetNeed::bytes);
}

std::string ListRefusals(std::span<const TargetNeed> needs) {
  return ListOnce(needs, [](const TargetNeed& need) { return need.refusals; });
}

std::string ListUnknowns(std::span<const TargetNeed> needs) {
  return ListOnce(needs, [](const TargetNeed& need) {
    std::vector<std::string> texts;
    texts.reserve(need.unknowns.size());
    for (const NeedUnknown& unknown : need.unknowns) {
      texts.push_back(unknown.what);
    }
    return texts;
  });
}

}  // namespace memplan
