#include <algorithm>
#include <bit>
#include <utility>

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/ConvertUTF.h"
#include "profiler/gate/baseline.h"
#include "schema/limits.h"
#include "schema/support/error.h"
#include "schema/support/text_limit.h"

namespace memplan {
namespace {

namespace json = llvm::json;

// Format 2 adds settings and runs of ranks. A file without them is written as
// format 1, which older releases read.
constexpr int64_t kBaselineVersion = 2;
constexpr const char* kVersionKey = "memplan_baseline";
// For each rank. It bounds the file for a list of a million buffers.
constexpr size_t kMaxGroupsStored = 2000;
// A baseline has seven levels, and LLVM's parser recurses without a limit.
constexpr int kDeepestBaseline = 64;
constexpr const char* kAfresh =
    "restore it, or delete it and run with --update and its planning flags";

constexpr std::pair<const char*, Space> kSections[] = {
    {"buffers", Space::kArena},
    {"state", Space::kState},
    {"weights", Space::kWeight}};

constexpr std::pair<const char*, std::optional<int64_t> RankBaseline::*>
    kGivenFigures[] = {
        {"as_given_bytes", &RankBaseline::as_given_bytes},
        {"exported_peak_bytes", &RankBaseline::exported_peak_bytes},
        {"stored_weight_bytes", &RankBaseline::stored_weight_bytes}};

// Defaults are left out, and the keys are in the order that one reads them.
std::string GroupLine(const ValueGroup& group) {
  std::vector<std::string> members;
  const auto add = [&](const char* key, bool wanted, const json::Value& value) {
    if (wanted) members.push_back(Format("\"{0}\": {1}", key, value));
  };
  const auto add_text = [&](const char* key, const std::string& text) {
    add(key, !text.empty(), text);
  };
  add_text("name", group.name);
  add_text("module", group.module);
  add_text("op", group.made.op);
  add_text("shape", group.shape);
  add("bytes", true, group.bytes);
  add("count", group.count > 1, group.count);
  add("at_once", group.space == Space::kArena && group.at_once > 1,
      group.at_once);
  add("duration", group.duration > 0, group.duration);
  add_text("code", group.made.code);
  add("uses", group.uses > 0, group.uses);
  add_text("until", group.until.op);
  add_text("until_code", group.until.code);
  add("overwritten", group.overwritten, true);
  return "{" + llvm::join(members, ", ") + "}";
}

// A round number, so that it seldom changes. A power of two would be so coarse
// that it could drop every group.
int64_t SmallestStored(const RankBaseline& rank) {
  if (rank.groups.size() <= kMaxGroupsStored) return 0;
  std::vector<int64_t> sizes;
  for (const ValueGroup& group : rank.groups) sizes.push_back(group.bytes);
  const auto dropped = sizes.begin() + kMaxGroupsStored;
  std::ranges::nth_element(sizes, dropped, std::greater<>());
  const int64_t step = std::max<int64_t>(
      1, static_cast<int64_t>(std::bit_floor<uint64_t>(*dropped) / 8));
  return (*dropped / step + 1) * step;
}

// The items one a line, between brackets of which the last is at `indent`.
std::string JsonBlock(const char* brackets,
                      const std::vector<std::string>& items, size_t indent) {
  if (items.empty()) return brackets;
  const std::string margin = "\n" + std::string(indent, ' ');
  return brackets[0] + margin + "  " + llvm::join(items, "," + margin + "  ") +
         margin + brackets[1];
}

std::string NeedBlock(const TargetNeed& need) {
  std::vector<std::string> members;
  if (!need.target.empty()) {
    members.push_back(Format("\"target\": {0}", json::Value(need.target)));
  }
  members.push_back(Format("\"bytes\": {0}", need.bytes));
  const auto add = [&](const char* key, const auto& items, const auto& line) {
    std::vector<std::string> lines;
    lines.reserve(items.size());
    for (const auto& item : items) lines.push_back("{" + line(item) + "}");
    if (lines.empty()) return;
    members.push_back(Format("\"{0}\": {1}", key, JsonBlock("[]", lines, 10)));
  };
  add("parts", need.parts, [](const NeedPart& part) {
    return Format(R"("name": {0}, "bytes": {1})", json::Value(part.name),
                  part.bytes);
  });
  add("refusals", need.refusals, [](const std::string& refusal) {
    return Format(R"("what": {0})", json::Value(refusal));
  });
  add("unknowns", need.unknowns, [](const NeedUnknown& unknown) {
    return Format(R"("what": {0}, "digest": {1})", json::Value(unknown.what),
                  json::Value(unknown.digest));
  });
  return JsonBlock("{}", members, 8);
}

std::string RankBlock(const RankBaseline& rank) {
  std::vector<std::string> members;
  const auto add = [&](const char* key, const auto& value) {
    members.push_back(Format("\"{0}\": {1}", key, value));
  };
  if (rank.rank_count > 1) add("rank_count", rank.rank_count);
  add("arena_bytes", rank.arena_bytes);
  add("weight_bytes", rank.weight_bytes);
  add("state_bytes", rank.state_bytes);
  add("lower_bound_bytes", rank.lower_bound_bytes);
  for (const auto& [key, figure] : kGivenFigures) {
    if (rank.*figure) add(key, *(rank.*figure));
  }
  if (rank.rewritten_bytes > 0) {
    add("rewritten_bytes", rank.rewritten_bytes);
    add("extra_flops_ratio", Format("{0:F4}", rank.extra_flops_ratio));
  }
  std::vector<std::string> needs;
  needs.reserve(rank.needs.size());
  for (const TargetNeed& need : rank.needs) needs.push_back(NeedBlock(need));
  if (!needs.empty()) add("host_needs", JsonBlock("[]", needs, 6));
  const int64_t smallest = SmallestStored(rank);
  if (smallest > 0) add("listed_from_bytes", smallest);
  for (const auto& [key, space] : kSections) {
    std::vector<std::string> lines;
    for (const ValueGroup& group : rank.groups) {
      if (group.space == space && group.bytes >= smallest) {
        lines.push_back(GroupLine(group));
      }
    }
    // Their order in the plan follows the schedule, and means nothing.
    if (space != Space::kArena) std::ranges::sort(lines);
    add(key, JsonBlock("[]", lines, 6));
  }
  return JsonBlock("{}", members, 4);
}

// Typed access to an object's members. Null is the same as absent. The first
// fault goes to `fault`, and reading goes on with defaults.
class Members {
 public:
  Members(const json::Value* value, std::string path, std::string& fault)
      : object_(value != nullptr ? value->getAsObject() : nullptr),
        path_(std::move(path)),
        fault_(&fault) {
    if (value != nullptr && object_ == nullptr) Refuse("", "an object", value);
  }

  const json::Object* object() const { return object_; }

  void Require(const char* key) const {
    if (Find(key) == nullptr) Refuse(key, "", nullptr);
  }

  int64_t Count(llvm::StringRef key, int64_t absent = 0) const {
    const json::Value* value = Find(key);
    if (value == nullptr) return absent;
    const auto number = value->getAsInteger();
    if (number && *number >= 0 && *number <= 2 * kMaxBytes) return *number;
    Refuse(key, "a whole number from 0 to 2^61", value);
    return absent;
  }

  double Real(const char* key) const { return Read<double>(key, "a number"); }
  bool Flag(const char* key) const { return Read<bool>(key, "true or false"); }
  std::string Text(const char* key) const {
    return Printable(Read<std::string>(key, "a string"));
  }

  uint32_t RankCount(const char* key) const {
    const int64_t count = Count(key, 1);
    if (count >= 1 && std::cmp_less_equal(count, kMaxWorldSize))
      return static_cast<uint32_t>(count);
    Refuse(key, Format("from 1 to {0}", kMaxWorldSize), Find(key));
    return 1;
  }

  Members Child(const char* key) const {
    return {Find(key), PathOf(key), *fault_};
  }

  std::vector<Members> Items(const char* key) const {
    std::vector<Members> items;
    const json::Value* value = Find(key);
    if (value == nullptr) return items;
    if (value->getAsArray() == nullptr) {
      Refuse(key, "a list", value);
      return items;
    }
    for (const json::Value& item : *value->getAsArray()) {
      items.emplace_back(&item, Format("{0}[{1}]", PathOf(key), items.size()),
                         *fault_);
    }
    return items;
  }

 private:
  const json::Value* Find(llvm::StringRef key) const {
    const json::Value* value = object_ != nullptr ? object_->get(key) : nullptr;
    return value != nullptr && value->getAsNull() ? nullptr : value;
  }

  template <typename Type>
  Type Read(const char* key, const char* wanted) const {
    Type result{};
    json::Path::Root root;
    const json::Value* value = Find(key);
    if (value != nullptr && !json::fromJSON(*value, result, root)) {
      Refuse(key, wanted, value);
    }
    return result;
  }

  std::string PathOf(llvm::StringRef key) const {
    return path_ + (path_.empty() || key.empty() ? "" : ".") + key.str();
  }

  void Refuse(llvm::StringRef key, const std::string& wanted,
              const json::Value* found) const {
    constexpr size_t kMaxQuoted = 40;
    if (!fault_->empty()) return;
    *fault_ = found == nullptr
                  ? PathOf(key) + " is missing"
                  : Format("{0} must be {1}, not {2}", PathOf(key), wanted,
                           Format("{0}", *found).substr(0, kMaxQuoted));
  }

  const json::Object* object_;
  std::string path_;
  std::string* fault_;
};

TargetNeed ReadStoredNeed(const Members& stored) {
  stored.Require("bytes");
  TargetNeed need{.target = stored.Text("target"),
                  .bytes = stored.Count("bytes")};
  for (const Members& part : stored.Items("parts")) {
    part.Require("bytes");
    need.parts.push_back({part.Text("name"), part.Count("bytes")});
  }
  for (const Members& refusal : stored.Items("refusals")) {
    need.refusals.push_back(refusal.Text("what"));
  }
  for (const Members& unknown : stored.Items("unknowns")) {
    unknown.Require("digest");
    need.unknowns.push_back({unknown.Text("what"), unknown.Text("digest")});
  }
  return need;
}

RankBaseline ReadStoredRank(const Members& stored) {
  for (const char* key : {"arena_bytes", "weight_bytes", "state_bytes"}) {
    stored.Require(key);
  }
  const int64_t arena_bytes = stored.Count("arena_bytes");
  RankBaseline rank{
      .rank_count = stored.RankCount("rank_count"),
      .arena_bytes = arena_bytes,
      .weight_bytes = stored.Count("weight_bytes"),
      .state_bytes = stored.Count("state_bytes"),
      .lower_bound_bytes = stored.Count("lower_bound_bytes", arena_bytes),
      .rewritten_bytes = stored.Count("rewritten_bytes"),
      .extra_flops_ratio = stored.Real("extra_flops_ratio"),
      .listed_from_bytes = stored.Count("listed_from_bytes")};
  for (const auto& [key, figure] : kGivenFigures) {
    if (const int64_t bytes = stored.Count(key, -1); bytes >= 0)
      rank.*figure = bytes;
  }
  for (const Members& need : stored.Items("host_needs")) {
    rank.needs.push_back(ReadStoredNeed(need));
  }
  for (const auto& [key, space] : kSections) {
    for (const Members& line : stored.Items(key)) {
      line.Require("bytes");
      const int64_t count = line.Count("count", 1);
      rank.groups.push_back(
          {.space = space,
           .name = line.Text("name"),
           .module = line.Text("module"),
           .made = {line.Text("op"), line.Text("code")},
           .shape = line.Text("shape"),
           .bytes = line.Count("bytes"),
           .until = {line.Text("until"), line.Text("until_code")},
           .uses = line.Count("uses"),
           .overwritten = line.Flag("overwritten"),
           .duration = line.Count("duration"),
           .count = count,
           .at_once =
               space == Space::kArena ? line.Count("at_once", 1) : count});
    }
  }
  return rank;
}

bool NestsTooDeeply(llvm::StringRef text) {
  int64_t depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      quoted = !quoted;
    } else if (quoted) {
      if (c == '\\') ++i;
    } else if (c == '[' || c == '{') {
      if (++depth > kDeepestBaseline) return true;
    } else if (c == ']' || c == '}') {
      --depth;
    }
  }
  return false;
}

// Says what happened to a file that is not JSON.
llvm::Error ExplainUnparsed(llvm::StringRef text, const std::string& why) {
  const std::string lines = "\n" + text.str();
  if (const size_t marker = lines.find("\n<<<<<<<");
      marker != std::string::npos) {
    return BadInput(
        "line {0} starts a merge conflict; take either side, then run with "
        "--update",
        text.take_front(marker).count('\n') + 1);
  }
  if (lines.starts_with("\nversion https://git-lfs")) {
    return BadInput(
        "this is a Git LFS pointer, not the baseline; run `git lfs pull`");
  }
  if (text.trim().empty()) {
    return BadInput("the baseline is empty; write it with --update");
  }
  if (text.ltrim().front() != '{' && !text.contains(kVersionKey)) {
    return BadInput(
        "this is neither a plan nor a JSON baseline; --baseline takes what "
        "`check --update` or `plan -o` wrote");
  }
  return BadInput("the baseline is not valid JSON: {0}; {1}", why, kAfresh);
}

}  // namespace

llvm::Error DamagedBaseline(const std::string& fault) {
  return BadInput("{0}; correct it, {1}", fault, kAfresh);
}

void WriteBaselineJson(const Baseline& baseline, llvm::raw_ostream& out) {
  std::vector<std::string> options;
  for (const auto& option : baseline.options) {
    options.push_back(
        Format("\"{0}\": {1}", option.first.str(), option.second));
  }
  std::ranges::sort(options);
  std::vector<std::string> ranks;
  for (const RankBaseline& rank : baseline.runs) {
    ranks.push_back(RankBlock(rank));
  }
  const bool plain = baseline.CountRanks() == baseline.runs.size() &&
                     baseline.options.get("given") == nullptr;
  out << JsonBlock(
             "{}",
             {Format("\"{0}\": {1}", kVersionKey, plain ? 1 : kBaselineVersion),
              Format("\"producer\": {0}", json::Value(baseline.producer)),
              "\"options\": " + JsonBlock("{}", options, 2),
              "\"ranks\": " + JsonBlock("[]", ranks, 2)},
             0)
      << '\n';
}

llvm::Expected<Baseline> ReadBaselineJson(llvm::StringRef text) {
  MEMPLAN_RETURN_IF_ERROR(RefuseOverMib(text.size(), 256, "a JSON baseline"));
  std::string converted;
  const llvm::ArrayRef<char> bytes(text.data(), text.size());
  if (llvm::hasUTF16ByteOrderMark(bytes) &&
      llvm::convertUTF16ToUTF8String(bytes, converted)) {
    text = converted;
  }
  text.consume_front("\xEF\xBB\xBF");
  if (NestsTooDeeply(text)) {
    return ExplainUnparsed(
        text, Format("it nests deeper than {0} levels", kDeepestBaseline));
  }
  llvm::Expected<json::Value> parsed = json::parse(text);
  if (!parsed) return ExplainUnparsed(text, llvm::toString(parsed.takeError()));

  std::string fault;
  const Members root(&*parsed, "", fault);
  if (root.object() == nullptr || root.object()->get(kVersionKey) == nullptr) {
    return BadInput(
        "this JSON is not a baseline, as it has no \"{0}\"; `check --update` "
        "writes one, to a path that is free",
        kVersionKey);
  }
  if (const int64_t version = root.Count(kVersionKey);
      version > kBaselineVersion) {
    return BadInput(
        "the baseline has format {0}, and this memplan reads up to {1}; "
        "upgrade memplan",
        version, kBaselineVersion);
  }
  root.Require("options");
  root.Require("ranks");
  Baseline baseline{root.Text("producer")};
  if (const json::Object* options = root.Child("options").object()) {
    baseline.options = *options;
  }
  for (const Members& rank : root.Items("ranks")) {
    baseline.runs.push_back(ReadStoredRank(rank));
  }
  if (fault.empty() && baseline.runs.empty()) fault = "ranks is empty";
  if (!fault.empty()) return DamagedBaseline(fault);
  return baseline;
}

}  // namespace memplan
