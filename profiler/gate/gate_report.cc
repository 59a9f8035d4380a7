#include "profiler/gate/gate_report.h"

#include <algorithm>
#include <cstdlib>
#include <tuple>
#include <utility>

#include "llvm/ADT/StringExtras.h"
#include "profiler/report/columns.h"
#include "profiler/report/host_text.h"
#include "profiler/report/json.h"
#include "profiler/report/text.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

using CauseChange = GrowthCause::Change;
using FigureOutcome = FigureChange::Outcome;

constexpr size_t kCausesShown = 8;
constexpr size_t kPartsShown = 4;
constexpr size_t kOperatorsNamed = 4;
constexpr size_t kCausesInJson = 1000;
constexpr size_t kFiguresShown = 24;
constexpr size_t kRemarksShown = 12;
constexpr size_t kRanksNamed = 8;
constexpr size_t kLongestName = 160;
constexpr size_t kLongestRemark = 600;

// Cut by bytes too, since combining marks take no columns.
std::string Abridged(llvm::StringRef text, size_t columns = kLongestName) {
  return ClipEnd(Printable(text.take_front(4 * columns)),
                 static_cast<int>(columns));
}

// Converters join the names of all that they fuse with semicolons.
std::string FirstName(llvm::StringRef name) {
  return Abridged(name.split(';').first);
}

// The first line starts with `lead`, and the others below its end.
std::string Hanging(const std::string& lead, const std::string& text) {
  return WrapLines(lead + text, static_cast<int>(lead.size())) + '\n';
}

const char* FigureLabel(const FigureChange& figure) {
  constexpr const char* kLabels[] = {"arena",         "weights",
                                     "state",         "unrewritten peak",
                                     "exported peak", "stored weights"};
  return figure.of_host() ? figure.label
                          : kLabels[static_cast<size_t>(figure.figure)];
}

const char* OutcomeLabel(const FigureChange& figure) {
  constexpr const char* kLabels[] = {"same", "improved", "tolerated",
                                     "regressed"};
  return kLabels[static_cast<size_t>(figure.outcome)];
}

// "16.00 KiB (50.00%)".
std::string Difference(const FigureChange& figure) {
  const int64_t bytes = std::abs(figure.now_bytes - figure.before_bytes);
  if (figure.before_bytes == 0) return FormatBytes(bytes);
  const double share =
      static_cast<double>(bytes) / static_cast<double>(figure.before_bytes);
  return Format("{0} ({1})", FormatBytes(bytes),
                share < 1e-4 ? "<0.01%" : Format("{0:P}", share));
}

std::string FigureName(const GateResult& result, const FigureChange& figure) {
  if (!figure.target.empty()) return figure.target + ' ' + FigureLabel(figure);
  if (result.rank_count == 1) return FigureLabel(figure);
  return Format("rank{0} {1} {2}", figure.rank_count > 1 ? "s" : "",
                FormatRankRun(figure.rank, figure.rank_count),
                FigureLabel(figure));
}

std::string FigureSentence(const GateResult& result,
                           const FigureChange& figure) {
  return Format("{0} {1} by {2}, to {3}", FigureName(result, figure),
                figure.now_bytes > figure.before_bytes ? "grew" : "shrank",
                Difference(figure), FormatBytes(figure.now_bytes));
}

// The one with this outcome that changed the most, or null. A host's figures
// come first, then the plan's own, then those of the model's file.
const FigureChange* Foremost(const GateResult& result, FigureOutcome outcome) {
  const auto weight = [](const FigureChange& figure) {
    return std::tuple(figure.figure == FigureChange::Figure::kHostNeed,
                      figure.of_host(),
                      figure.figure < FigureChange::Figure::kExportedPeak,
                      std::abs(figure.now_bytes - figure.before_bytes));
  };
  const FigureChange* found = nullptr;
  for (const FigureChange& figure : result.figures) {
    if (figure.outcome == outcome &&
        (found == nullptr || weight(figure) > weight(*found))) {
      found = &figure;
    }
  }
  return found;
}

// Holds no text from the model.
std::string Headline(const GateResult& result) {
  const std::string verdict = !result.passed() ? "Failed: "
                              : result.updated ? "Baseline written: "
                                               : "Passed: ";
  if (const auto* figure = Foremost(result, FigureOutcome::kRegressed)) {
    return verdict + FigureSentence(result, *figure);
  }
  for (const GateCondition& condition : result.conditions) {
    if (!condition.met) return verdict + condition.headline;
  }
  if (const auto* figure = Foremost(result, FigureOutcome::kTolerated)) {
    return verdict + FigureSentence(result, *figure) + ", which is tolerated";
  }
  if (const auto* figure = Foremost(result, FigureOutcome::kImproved)) {
    return verdict + "improved; " + FigureSentence(result, *figure);
  }
  if (!result.figures.empty()) return verdict + "no figure changed";
  return verdict + (result.updated ? "it is the first" : "the model fits");
}

// "model.py:12: y = f(x)", or else the operator and its node.
std::string Whereabouts(const StepInfo& step) {
  if (step.source.empty()) {
    return Abridged(step.op) +
           (step.name.empty() ? "" : " '" + FirstName(step.name) + "'");
  }
  return Abridged(step.source) + ": " +
         Abridged(step.code.empty() ? step.op : step.code);
}

std::string SizeInWords(const ValueGroup& group) {
  return (group.shape.empty() ? "" : Abridged(group.shape) + ", ") +
         FormatBytes(group.bytes);
}

// Which of the weights that are alike is the new one is not known.
bool InSomeLayer(const GrowthCause& cause) {
  return cause.now.space != Space::kArena && cause.count < cause.now.count;
}

// Ends in a space, unless it is empty.
const char* SubjectNoun(const GrowthCause& cause) {
  constexpr const char* kNouns[kMemoryKinds] = {
      "weight ", "parameter ", "gradient ", "optimizer state ",
      "cache ",  "state ",     "",          "communication buffer "};
  if (cause.now.made.op == kUnreadWeight) return "unread weight ";
  if (cause.now.role) return kNouns[static_cast<size_t>(*cause.now.role)];
  if (cause.now.space == Space::kWeight) return "weight ";
  return cause.now.space == Space::kState ? "state " : "";
}

// "on ranks 0, 1, 8-15".
std::string NameRanks(const std::vector<uint32_t>& ranks) {
  std::vector<std::string> runs;
  size_t first = 0;
  while (first < ranks.size() && runs.size() < kRanksNamed) {
    size_t count = 1;
    while (ranks.size() > kRanksNamed && first + count < ranks.size() &&
           ranks[first + count] == ranks[first] + count) {
      ++count;
    }
    runs.push_back(FormatRankRun(ranks[first], count));
    first += count;
  }
  return Format("on rank{0} {1}{2}", ranks.size() > 1 ? "s" : "",
                llvm::join(runs, ", "), first < ranks.size() ? ", ..." : "");
}

std::string Subject(const GrowthCause& cause) {
  std::string text = SubjectNoun(cause);
  const bool any_layer = InSomeLayer(cause);
  text += Format("{0}'{1}' ({2})", any_layer ? "like " : "",
                 FirstName(any_layer ? cause.now.name : cause.name),
                 SizeInWords(cause.now));
  if (cause.count > 1) text += Format(" and {0:N} more", cause.count - 1);
  return text;
}

// The line to look at comes first.
std::vector<std::string> CauseLines(const GrowthCause& cause) {
  std::vector<std::string> lines;
  const std::string subject = Subject(cause);
  const std::string module =
      cause.producer && !cause.producer->module.empty()
          ? " in " + Abridged(cause.count > 1 || InSomeLayer(cause)
                                  ? FoldLayerNumbers(cause.producer->module)
                                  : cause.producer->module)
          : "";
  if (cause.change == CauseChange::kLivesLonger) {
    if (cause.last_use) {
      lines = {Whereabouts(*cause.last_use),
               "makes " + subject + " live longer"};
    } else {
      lines = {subject + (cause.count > 1 ? " live longer" : " lives longer") +
               (cause.now.until.op == kCallerOutput ? ", as an output" : "")};
    }
    if (cause.producer) {
      lines.push_back("made" + module + " by " + Whereabouts(*cause.producer));
    }
    if (cause.before && !cause.before->until.op.empty()) {
      const auto& [op, code] = cause.before->until;
      lines.push_back((cause.before->overwritten
                           ? "was overwritten in place by "
                           : "was last used by ") +
                      Abridged(code.empty() ? op : code));
    }
    return lines;
  }
  if (cause.producer) lines.push_back(Whereabouts(*cause.producer));
  if (cause.change == CauseChange::kGrew) {
    lines.push_back(subject + module + " grew from " +
                    SizeInWords(*cause.before));
  } else if (cause.change == CauseChange::kAppeared) {
    lines.push_back(subject + module + " appeared");
  } else {
    lines.push_back(subject + module + ", live at the peak");
  }
  if (cause.last_use && (!cause.producer || cause.last_use->source.empty() ||
                         cause.last_use->source != cause.producer->source)) {
    lines.push_back("kept until " + Whereabouts(*cause.last_use));
  }
  return lines;
}

std::string PartsText(const GateResult& result) {
  std::string text;
  for (const PartCause& part :
       llvm::ArrayRef<PartCause>(result.parts).take_front(kPartsShown)) {
    std::string line = Abridged(PartLabel(part.now.name));
    if (!part.target.empty()) line += " on " + part.target;
    if (part.before_bytes) line += ", now " + FormatBytes(part.now.bytes);
    text += Hanging(Format("{0,11}  ", (part.before_bytes ? "+" : "") +
                                           FormatBytes(part.added_bytes())),
                    line + ": " + Abridged(part.now.about));
  }
  std::vector<std::string> named;
  for (const std::string& added : result.added_operators) {
    if (named.size() == kOperatorsNamed) {
      named.push_back(Format("and {0:N} more",
                             result.added_operators.size() - kOperatorsNamed));
      break;
    }
    named.push_back(Abridged(added));
  }
  if (named.empty()) return text;
  return text + Hanging(Format("{0,11}  ", ""),
                        "new or resized: " + llvm::join(named, "; "));
}

std::string CausesText(const GateResult& result,
                       std::optional<uint32_t> only_rank = std::nullopt) {
  std::string text = PartsText(result);
  size_t count = 0;
  for (const GrowthCause& cause : result.causes) {
    if (only_rank && !llvm::is_contained(cause.ranks, *only_rank)) continue;
    if (++count > kCausesShown) continue;
    std::vector<std::string> lines = CauseLines(cause);
    if (result.rank_count > 1) lines.push_back(NameRanks(cause.ranks));
    std::string size = (cause.change == CauseChange::kHeld ? "" : "+") +
                       FormatBytes(cause.added_bytes);
    for (const std::string& line : lines) {
      text += Hanging(Format("{0,11}  ", std::exchange(size, "")), line);
    }
  }
  if (count > kCausesShown) {
    text += Format("and {0:N} smaller; see --json\n", count - kCausesShown);
  }
  return text;
}

// The header first. Of many rows, those that regressed are kept.
std::vector<std::vector<std::string>> FigureRows(const GateResult& result) {
  std::vector<FigureChange> figures = result.figures;
  if (figures.empty()) return {};
  if (figures.size() > kFiguresShown) {
    std::ranges::stable_sort(figures, std::greater<>(), &FigureChange::outcome);
    figures.resize(kFiguresShown);
  }
  std::vector<std::vector<std::string>> rows = {
      {"", "baseline", "now", "change in bytes", ""}};
  for (const FigureChange& figure : figures) {
    const int64_t growth = figure.now_bytes - figure.before_bytes;
    rows.push_back({FigureName(result, figure),
                    FormatBytes(figure.before_bytes),
                    FormatBytes(figure.now_bytes),
                    Format("{0}{1:N}", growth > 0 ? "+" : "", growth),
                    OutcomeLabel(figure)});
  }
  if (figures.size() < result.figures.size()) {
    rows.push_back({Format("{0:N} more", result.figures.size() - kFiguresShown),
                    "", "", "", ""});
  }
  return rows;
}

std::string RemarksText(const GateResult& result) {
  std::vector<std::string> remarks;
  for (const GateCondition& condition : result.conditions) {
    remarks.push_back(condition.sentence + '.');
  }
  llvm::append_range(remarks, result.notes);
  remarks.resize(std::min(remarks.size(), kRemarksShown));
  if (!result.updated &&
      Foremost(result, FigureOutcome::kRegressed) != nullptr) {
    remarks.emplace_back("If the growth is intended, run again with --update.");
  } else if (!result.updated && result.passed() &&
             Foremost(result, FigureOutcome::kImproved) != nullptr) {
    remarks.emplace_back("To keep the gain, run again with --update.");
  }
  remarks.push_back(result.scope);
  std::string text;
  for (const std::string& remark : remarks) {
    text += Hanging("", Abridged(remark, kLongestRemark));
  }
  return text;
}

// Inside it, nothing is markup: the fence outruns any backticks in the text.
std::string Fenced(const std::string& text) {
  std::string fence = "```";
  while (text.find(fence) != std::string::npos) fence += '`';
  return text.empty() ? "" : fence + "text\n" + text + fence + "\n\n";
}

std::string XmlEscaped(std::string text) {
  // Valid UTF-8, but not XML.
  for (const char* banned : {"\xEF\xBF\xBE", "\xEF\xBF\xBF"}) {
    text = ReplaceAll(text, banned, "\xEF\xBF\xBD");
  }
  std::string escaped;
  llvm::raw_string_ostream out(escaped);
  llvm::printHTMLEscaped(text, out);
  return escaped;
}

llvm::json::Value CauseStepJson(const std::optional<StepInfo>& step) {
  if (!step) return nullptr;
  return llvm::json::Object{{"operator", step->op},
                            {"module", TextOrNull(step->module)},
                            {"source", TextOrNull(step->source)},
                            {"code", TextOrNull(step->code)}};
}

llvm::json::Value CauseJson(const GrowthCause& cause) {
  constexpr const char* kChanges[] = {"lives_longer", "grew", "appeared",
                                      "at_peak"};
  constexpr const char* kSpaces[] = {"arena", "weights", "state"};
  return llvm::json::Object{
      {"change", kChanges[static_cast<size_t>(cause.change)]},
      {"kind", kSpaces[static_cast<size_t>(cause.now.space)]},
      {"role",
       TextOrNull(cause.now.role ? MemoryKindName(*cause.now.role) : "")},
      {"ranks", llvm::json::Array(cause.ranks)},
      {"name", cause.name},
      {"count", cause.count},
      {"added_bytes", cause.added_bytes},
      {"bytes", cause.now.bytes},
      {"shape", TextOrNull(cause.now.shape)},
      {"baseline_bytes", cause.before ? llvm::json::Value(cause.before->bytes)
                                      : llvm::json::Value(nullptr)},
      {"producer", CauseStepJson(cause.producer)},
      {"last_use", CauseStepJson(cause.last_use)}};
}

}  // namespace

std::vector<std::string> GateObjections(const GateResult& result) {
  std::vector<std::string> objections;
  for (const FigureChange& figure : result.figures) {
    if (figure.regressed() && !result.updated &&
        objections.size() < kFiguresShown) {
      objections.push_back(FigureSentence(result, figure));
    }
  }
  for (const GateCondition& condition : result.conditions) {
    if (!condition.met) objections.push_back(condition.sentence);
  }
  return objections;
}

void PrintGateText(const GateResult& result, llvm::raw_ostream& out) {
  out << Hanging("", Headline(result) + '.') << CausesText(result);
  if (!result.figures.empty()) out << '\n';
  for (const std::vector<std::string>& row : FigureRows(result)) {
    out << llvm::StringRef(Format("{0,-24}{1,12}{2,12}{3,19}  {4}", row[0],
                                  row[1], row[2], row[3], row[4]))
               .rtrim()
        << '\n';
  }
  const std::string remarks = RemarksText(result);
  if (!remarks.empty()) out << '\n' << remarks;
}

void PrintGateMarkdown(const GateResult& result, llvm::raw_ostream& out) {
  out << "### Memory check\n\n**" << Headline(result) << ".**\n\n"
      << Fenced(CausesText(result));
  for (const std::vector<std::string>& row : FigureRows(result)) {
    out << "| " << llvm::join(row, " | ") << " |\n";
    if (row[0].empty()) out << "|---|--:|--:|--:|---|\n";
  }
  if (!result.figures.empty()) out << '\n';
  std::string files = "Model: " + Abridged(result.model) + '\n';
  if (!result.baseline.empty()) {
    files += "Baseline: " + Abridged(result.baseline) + '\n';
  }
  out << Fenced(files + RemarksText(result));
}

void PrintGateJunit(const GateResult& result, llvm::raw_ostream& out) {
  const std::string suite = XmlEscaped("memplan " + Abridged(result.model));
  std::vector<std::string> cases;
  size_t failures = 0;
  const auto add = [&](const std::string& name, const std::string& failure,
                       const std::string& details) {
    std::string text = Format("    <testcase classname=\"{0}\" name=\"{1}\"",
                              suite, XmlEscaped(name));
    failures += failure.empty() ? 0 : 1;
    text += failure.empty()
                ? "/>\n"
                : Format(
                      ">\n      <failure message=\"{0}\">{1}</failure>\n"
                      "    </testcase>\n",
                      XmlEscaped(failure), XmlEscaped(details));
    cases.push_back(std::move(text));
  };
  for (const FigureChange& figure : result.figures) {
    const bool failed = figure.regressed() && !result.updated;
    add(FigureName(result, figure),
        failed ? FigureSentence(result, figure) : "",
        failed ? CausesText(result, figure.rank) : "");
  }
  for (const GateCondition& condition : result.conditions) {
    add(condition.name, condition.met ? "" : condition.sentence,
        CausesText(result));
  }
  // Some readers take a report without tests for an error.
  if (cases.empty()) add("baseline", "", "");
  std::string text;
  llvm::raw_string_ostream whole(text);
  PrintGateText(result, whole);
  out << "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n"
      << Format(
             "  <testsuite name=\"{0}\" tests=\"{1}\" failures=\"{2}\" "
             "errors=\"0\">\n",
             suite, cases.size(), failures)
      << llvm::join(cases, "") << "    <system-out>" << XmlEscaped(text)
      << "</system-out>\n  </testsuite>\n</testsuites>\n";
}

void AddGateJson(const GateResult& result, llvm::json::Object& report) {
  llvm::json::Array figures;
  for (const FigureChange& figure : result.figures) {
    std::string kind = FigureLabel(figure);
    std::ranges::replace(kind, ' ', '_');
    for (uint32_t i = 0; i < figure.rank_count; ++i) {
      figures.push_back(
          llvm::json::Object{{"rank", figure.rank + i},
                             {"kind", kind},
                             {"target", TextOrNull(figure.target)},
                             {"baseline_bytes", figure.before_bytes},
                             {"bytes", figure.now_bytes},
                             {"outcome", OutcomeLabel(figure)}});
    }
  }
  llvm::json::Array causes;
  for (const GrowthCause& cause : result.causes) {
    if (causes.size() < kCausesInJson) causes.push_back(CauseJson(cause));
  }
  report["passed"] = result.passed();
  report["updated"] = result.updated;
  report["comparisons"] = std::move(figures);
  report["causes"] = std::move(causes);
  report["parts"] = JsonList(result.parts, [](const PartCause& part) {
    return llvm::json::Object{{"name", part.now.name},
                              {"about", part.now.about},
                              {"target", TextOrNull(part.target)},
                              {"bytes", part.now.bytes},
                              {"baseline_bytes", OrNull(part.before_bytes)}};
  });
  report["added_operators"] = llvm::json::Array(result.added_operators);
  report["notes"] = JsonList(result.notes, Printable);
}

}  // namespace memplan
