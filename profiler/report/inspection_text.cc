#include <algorithm>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "profiler/report/columns.h"
#include "profiler/report/host_text.h"
#include "profiler/report/inspection.h"
#include "profiler/report/settings.h"
#include "profiler/report/text.h"
#include "schema/hosts.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

constexpr size_t kAdviceShown = 3;
constexpr size_t kModulesShown = 8;
constexpr size_t kStateGroupsShown = 6;
constexpr size_t kLinesShown = 4;
constexpr size_t kLocalPeaksShown = 4;
// What a row has left after its bytes and its percentage.
constexpr int kShareColumns = kTerminalColumns - 17;
constexpr int kBarColumns = 20;

constexpr const char* kBold = "1";
constexpr const char* kBoldRed = "1;31";
constexpr const char* kCyan = "36";

double ShareOf(int64_t part, int64_t whole) {
  return whole > 0 ? static_cast<double>(part) / static_cast<double>(whole) : 0;
}

std::string Times(int64_t count) {
  return count == 2 ? "twice" : Format("{0:N} times", count);
}

class InspectionPrinter {
 public:
  InspectionPrinter(const Plan& plan, const Summary& summary,
                    const Inspection& inspection, bool colour,
                    llvm::raw_ostream& out)
      : plan_(plan),
        summary_(summary),
        inspection_(inspection),
        rank_(inspection.rank),
        peak_(inspection.peak),
        advice_(inspection.advice.data(),
                std::min(inspection.advice.size(), kAdviceShown)),
        colour_(colour),
        out_(out) {}

  void Print() {
    PrintNeed();
    PrintMisses();
    PrintHeadline();
    out_ << DescribeBuild(plan_);
    PrintAdvice();
    PrintNeedParts();
    if (summary_.ranks.size() > 1) {
      Heading("By rank; choose one with --rank");
      PrintRanks(summary_, out_);
    }
    if (!plan_.ProgramOfRank(rank_.rank).is_buffer_list()) {
      PrintKinds();
      PrintState();
    }
    if (!peak_.buffers.empty()) {
      PrintModules();
      PrintLines();
      Heading("Largest buffers at the peak");
      PrintBufferGroups(peak_, inspection_.alike, out_);
      PrintLocalPeaks();
      Heading("Live bytes over time");
      PrintChart(peak_, out_);
    }
    PrintFigures();
  }

 private:
  std::string Paint(const char* style, const std::string& text) const {
    return colour_ ? Format("\x1b[{0}m{1}\x1b[0m", style, text) : text;
  }

  void Heading(const std::string& text) {
    out_ << '\n' << Paint(kBold, text) << '\n';
  }

  static std::string ShareCells(int64_t bytes, int64_t whole) {
    return Format("{0,10} {1,4}  ", FormatBytes(bytes),
                  FormatPercent(bytes, whole));
  }

  void PrintNeed() {
    if (rank_.needs.empty()) return;
    out_ << Paint(kBold, WrapLines(DescribeNeed(plan_, rank_) + '.')) << '\n';
    for (const std::string& sentence : DescribeObstacles(plan_, rank_)) {
      out_ << Paint(kBoldRed, WrapLines(sentence + '.')) << '\n';
    }
  }

  void PrintNeedParts() {
    if (rank_.needs.empty()) return;
    TargetNeed need = LargestNeed(rank_.needs);
    Heading(Format("The {0}{1}, by part",
                   TraitsOf(plan_.root().options()->host()).memory,
                   need.Where()));
    std::ranges::stable_sort(need.parts, std::greater<>(), &NeedPart::bytes);
    for (const NeedPart& part : need.parts) {
      if (part.bytes == 0) continue;
      out_ << WrapLines(ShareCells(part.bytes, need.bytes) +
                            PartLabel(part.name) + ": " + part.about,
                        kTerminalColumns - kShareColumns)
           << '\n';
    }
  }

  void PrintMisses() {
    for (const Verdict& verdict : summary_.verdicts) {
      if (!verdict.is_too_large()) continue;
      const std::string limits[] = {"the arena's budget", "the capacity",
                                    "pool " + verdict.pool + "'s size"};
      const std::string text = Format(
          "Does not fit: {0}{1} is {2} over {3} of {4}.",
          summary_.ranks.size() > 1 ? Format("on rank {0}, ", verdict.rank)
                                    : "",
          FormatBytes(verdict.needed_bytes),
          FormatBytes(verdict.needed_bytes - verdict.allowed_bytes),
          limits[static_cast<size_t>(verdict.limit)],
          FormatBytes(verdict.allowed_bytes));
      out_ << Paint(kBoldRed, WrapLines(text)) << '\n';
    }
  }

  void PrintHeadline() {
    std::string text = summary_.ranks.size() > 1
                           ? Format("Rank {0} needs", rank_.rank)
                           : "Needs";
    const bool in_rom = plan_.root().options()->weights_in_rom();
    text += ' ' + FormatBytes(rank_.total_bytes + rank_.workspace_bytes +
                              rank_.runtime_bytes -
                              (in_rom ? rank_.weight_bytes : 0));
    if (in_rom && rank_.weight_bytes > 0) text += " of RAM";
    text = rank_.needs.empty() ? text + ". " : "";
    text += peak_.buffers.empty()
                ? "Nothing is ever live in the arena."
                : Format("The live peak is {0}, at step {1}{2}",
                         FormatBytes(peak_.peak.bytes), peak_.peak.time,
                         peak_.step ? ":" : ".");
    out_ << Paint(kBold, WrapLines(text)) << '\n';
    if (peak_.step) {
      out_ << "  " << DescribePlace(*peak_.step, kTerminalColumns - 2) << '\n';
      if (!peak_.step->code.empty()) {
        out_ << "    "
             << Paint(kCyan, ClipEnd(peak_.step->code, kTerminalColumns - 4))
             << '\n';
      }
    }
    const std::vector<LocalPeak>& local_peaks = inspection_.local_peaks;
    if (local_peaks.empty()) return;
    text = local_peaks[0].count > 1
               ? "It occurs " + Times(local_peaks[0].count) + ". "
               : "";
    if (local_peaks.size() > 1) {
      const int64_t gain = peak_.peak.bytes - local_peaks[1].level.bytes;
      text += gain == 0 ? "Another peak is as high, so both must fall."
                        : Format(
                              "Lowering {0} gains at most {1}, down to the "
                              "next peak.",
                              text.empty() ? "it" : "all", FormatBytes(gain));
    }
    if (!text.empty()) {
      out_ << WrapLines(llvm::StringRef(text).rtrim(), 0) << '\n';
    }
  }

  void PrintAdvice() {
    if (!advice_.empty()) Heading("What to try");
    for (const Advice& advice : advice_) {
      out_ << WrapLines("- " + advice.text) << '\n';
    }
  }

  void PrintKind(const char* label, int64_t bytes, const std::string& note) {
    if (bytes <= 0) return;
    const int length = std::clamp(
        static_cast<int>(std::min(ShareOf(bytes, rank_.total_bytes), 1.0) *
                         kBarColumns),
        1, kBarColumns);
    std::string bar;
    for (int i = 0; i < length; ++i) bar += "█";
    out_ << ShareCells(bytes, rank_.total_bytes) << Format("{0,-14}", label)
         << Paint(kCyan, bar)
         << (note.empty() ? ""
                          : ClipEnd(' ' + note, kShareColumns - 14 - length))
         << '\n';
  }

  void PrintKinds() {
    if (rank_.total_bytes == 0) return;
    const KindShares& kinds = inspection_.kinds;
    std::string ports;
    if (kinds.input_bytes > 0)
      ports = "inputs " + FormatBytes(kinds.input_bytes);
    if (kinds.output_bytes > 0) {
      ports += (ports.empty() ? "outputs " : ", outputs ") +
               FormatBytes(kinds.output_bytes);
    }
    Heading("By kind");
    const bool in_rom = plan_.root().options()->weights_in_rom();
    for (size_t i = 0; i < kMemoryKinds; ++i) {
      const auto kind = static_cast<MemoryKind>(i);
      std::string note = kind == MemoryKind::kActivations ? ports : "";
      if (kind == MemoryKind::kWeights && in_rom) note = "in ROM";
      PrintKind(MemoryKindName(kind), kinds[kind], note);
    }
    if (kinds[MemoryKind::kCommunication] == 0 &&
        std::ranges::any_of(rank_.opaque_operators, [](const auto& entry) {
          return IsCollective(entry.first);
        })) {
      out_ << ShareCells(0, 0) << "communication, at the peak\n";
    }
    PrintKind("unused", inspection_.unused_bytes(), "gaps in the arena");
  }

  void PrintState() {
    const std::vector<StateGroup>& groups = inspection_.state;
    if (groups.empty()) return;
    Heading("State, which stays between calls");
    int64_t rest = 0;
    for (size_t i = 0; i < groups.size(); ++i) {
      const StateGroup& group = groups[i];
      if (i >= kStateGroupsShown) {
        rest += group.bytes;
        continue;
      }
      const std::string shape = ClipEnd(
          (group.count > 1 ? Format(", {0:N} of ", group.count) : ", ") +
              group.shape,
          2 * kShareColumns / 3);
      out_ << ShareCells(group.bytes, rank_.state_bytes)
           << ClipStart(group.name, kShareColumns - ColumnsOf(shape))
           << llvm::StringRef(shape).rtrim(", ") << '\n';
    }
    if (rest > 0) {
      out_ << ShareCells(rest, rank_.state_bytes)
           << "the rest; --json lists it\n";
    }
  }

  // Never more than a parent's, so that the rows shown form a tree. Live bytes
  // count for more: they are what the peak is made of.
  double Importance(const ModuleShare& module) const {
    return std::max(
        ShareOf(module.live_bytes, peak_.peak.bytes),
        ShareOf(module.weight_bytes + module.state_bytes, rank_.total_bytes) /
            4);
  }

  void PrintModules() {
    constexpr double kLeastImportance = 0.02;
    std::vector<const ModuleShare*> shown;
    // A module with nothing live is not broken down.
    int deepest = 0;
    for (const ModuleShare& module : inspection_.modules) {
      if (module.depth > deepest) continue;
      deepest = module.depth + (module.live_bytes > 0 ? 1 : 0);
      if (Importance(module) >= kLeastImportance) shown.push_back(&module);
    }
    if (shown.empty()) return;
    std::ranges::stable_sort(
        shown, std::greater<>(),
        [&](const ModuleShare* module) { return Importance(*module); });
    shown.resize(std::min(shown.size(), kModulesShown));
    std::ranges::sort(shown);
    Heading(Format("{0,-60}{1,20}", "The peak by module",
                   rank_.state_bytes > 0 ? "weights and state" : "weights"));
    constexpr int kLabelColumns = kShareColumns - 12;
    for (const ModuleShare* module : shown) {
      std::string label = module->path.empty() ? "(no module)" : module->label;
      if (module->instances > 1 && label.find('*') != std::string::npos) {
        label += Format(" ({0:N})", module->instances);
      }
      const int indent = 2 * module->depth;
      label =
          std::string(indent, ' ') + ClipStart(label, kLabelColumns - indent);
      out_ << ShareCells(module->live_bytes, peak_.peak.bytes) << label;
      out_.indent(kLabelColumns - ColumnsOf(label)) << Format(
          "{0,12}\n", FormatBytes(module->weight_bytes + module->state_bytes));
    }
  }

  // The first few that hold at least 1% of the peak.
  std::span<const BufferGroup> Largest(
      std::span<const BufferGroup> groups) const {
    size_t count = 0;
    while (count < std::min(groups.size(), kLinesShown) &&
           groups[count].bytes >= peak_.peak.bytes / 100) {
      ++count;
    }
    return groups.first(count);
  }

  void PrintLines() {
    const auto lines = Largest(inspection_.lines);
    if (!lines.empty()) Heading("The peak by source line");
    for (const BufferGroup& group : lines) {
      const StepInfo& made = *peak_.buffers[group.first].producer;
      const std::string source = ClipStart(made.source, kShareColumns / 2);
      out_ << ShareCells(group.bytes, peak_.peak.bytes) << source;
      if (!made.code.empty()) {
        out_ << "  "
             << Paint(kCyan, ClipEnd(made.code,
                                     kShareColumns - 2 - ColumnsOf(source)));
      }
      out_ << '\n';
    }
    // Operators stand in where modules and lines tell nothing apart.
    const auto operators = Largest(inspection_.operators);
    if (!inspection_.modules.empty() || inspection_.lines.size() > 1 ||
        operators.empty()) {
      return;
    }
    Heading("The peak by operator");
    for (const BufferGroup& group : operators) {
      const StepInfo& made = *peak_.buffers[group.first].producer;
      out_ << ShareCells(group.bytes, peak_.peak.bytes)
           << ClipEnd(ShortOperator(made.op) + ", " +
                          FormatCount(group.count, "buffer"),
                      kShareColumns)
           << '\n';
    }
  }

  void PrintLocalPeaks() {
    const std::vector<LocalPeak>& local_peaks = inspection_.local_peaks;
    if (local_peaks.size() < 2) return;
    Heading("Highest peaks");
    for (size_t i = 0; i < std::min(local_peaks.size(), kLocalPeaksShown);
         ++i) {
      const LocalPeak& local_peak = local_peaks[i];
      // The next peak is always of interest, and low ones after it are not.
      if (i > 1 && local_peak.level.bytes < peak_.peak.bytes / 10) break;
      std::string text = local_peak.count > 1
                             ? Times(local_peak.count)
                             : Format("step {0}", local_peak.level.time);
      if (local_peak.step) {
        StepInfo info = *local_peak.step;
        if (local_peak.count > 1) info.module = FoldLayers(info.module);
        text += ", ";
        text += DescribePlace(info, kShareColumns - ColumnsOf(text));
      } else if (local_peak.count > 1) {
        text += Format(", as at step {0}", local_peak.level.time);
      }
      out_ << ShareCells(local_peak.level.bytes, peak_.peak.bytes) << text
           << '\n';
    }
  }

  void PrintFigures() {
    RankSummary rank = rank_;
    // The advice has said it.
    if (std::ranges::count(advice_, std::string_view("arena_budget"),
                           &Advice::key) > 0) {
      rank.smallest_bytes.reset();
    }
    std::string text;
    llvm::raw_string_ostream figures(text);
    PrintRankFigures(plan_, summary_, rank, figures);
    out_ << '\n' << WrapLines(text);
  }

  const Plan& plan_;
  const Summary& summary_;
  const Inspection& inspection_;
  const RankSummary& rank_;
  const Peak& peak_;
  std::span<const Advice> advice_;
  bool colour_;
  llvm::raw_ostream& out_;
};

}  // namespace

void PrintInspection(const Plan& plan, const Summary& summary,
                     const Inspection& inspection, bool colour,
                     llvm::raw_ostream& out) {
  InspectionPrinter(plan, summary, inspection, colour, out).Print();
}

}  // namespace memplan
