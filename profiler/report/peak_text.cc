
#include <algorithm>
#include <vector>

#include "llvm/ADT/StringExtras.h"
#include "profiler/report/columns.h"
#include "profiler/report/text.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

constexpr int kChartColumns = 64;
constexpr int kChartRows = 4;
constexpr int kDetailIndent = 12;
constexpr int kDetailColumns = kTerminalColumns - kDetailIndent;
constexpr int kValueColumns = 24;
// A buffer of a model takes several lines, and one of a list takes one.
constexpr size_t kGroupsShown = 4;
constexpr size_t kListGroupsShown = 10;
// Less than one part in this many of the peak is not worth those lines.
constexpr int64_t kNegligibleParts = 50;

// Drops whole components from its start, where it can.
std::string ClipModule(const std::string& module, int columns) {
  std::string clipped = ClipStart(module, columns);
  const llvm::StringRef rest = llvm::StringRef(clipped).split('.').second;
  if (ColumnsOf(module) <= columns || rest.empty()) return clipped;
  return "…" + rest.str();
}

void PrintDetail(const std::string& text, llvm::raw_ostream& out) {
  out.indent(kDetailIndent) << ClipEnd(text, kDetailColumns) << '\n';
}

void PrintUse(const std::string& label, const StepInfo& info,
              llvm::raw_ostream& out) {
  PrintDetail(label + DescribePlace(info, kDetailColumns - ColumnsOf(label)),
              out);
}

// The first, the last and the one at the peak, with the others if they fit.
std::string DescribeValues(const PeakBuffer& buffer) {
  const size_t count = buffer.values.size();
  const auto list = [&](bool all) {
    std::vector<std::string> names;
    for (size_t i = 0; i < count; ++i) {
      const bool now = i == buffer.value_at_peak;
      if (all || now || i == 0 || i + 1 == count) {
        const std::string name =
            ClipStart(buffer.values[i].name, kValueColumns);
        names.push_back(now ? "[" + name + "]" : name);
      } else if (names.back() != "…") {
        names.emplace_back("…");
      }
    }
    return Format("holds {0:N} values in turn: {1}", count,
                  llvm::join(names, ", "));
  };
  const std::string all = list(true);
  return ColumnsOf(all) <= kDetailColumns ? all : list(false);
}

std::string DescribeViews(const PeakBuffer& buffer) {
  std::string text = "viewed as";
  for (size_t i = 0; i < buffer.views.size(); ++i) {
    const BufferView& view = buffer.views[i];
    llvm::StringRef shape = view.shape;
    // The type goes without saying where it is the buffer's.
    if (shape.split('[').first ==
        llvm::StringRef(buffer.shape).split('[').first) {
      shape = shape.substr(shape.find('['));
    }
    const std::string item =
        Format("{0} {1} {2}", i == 0 ? "" : ",", shape, view.how);
    const std::string more = Format(" and {0:N} more", buffer.views.size() - i);
    const bool last = i + 1 == buffer.views.size();
    if (i > 0 && ColumnsOf(text + item + (last ? "" : more)) > kDetailColumns) {
      return text + more;
    }
    text += item;
  }
  return text;
}

void PrintOrigin(const PeakBuffer& buffer, llvm::raw_ostream& out) {
  if (buffer.producer) PrintUse("made by ", *buffer.producer, out);
  constexpr const char* kInputs[] = {
      nullptr,
      "an input",
      nullptr,
      "an input, kept unchanged for the caller",
      "an input that the model changes, kept for the caller",
      "an input at first; an output then reuses its bytes"};
  if (const char* input = kInputs[static_cast<size_t>(buffer.role)]) {
    PrintDetail(input, out);
  }
}

void PrintIdleness(const PeakBuffer& buffer, llvm::raw_ostream& out) {
  // Its steps do not tell how long a loop or a possible view leaves it idle.
  if (buffer.idle_steps == 0 || buffer.kept_by) return;
  const std::string idle = "idle for " + FormatCount(buffer.idle_steps, "step");
  if (buffer.next_use &&
      (buffer.is_output || buffer.next_use->step != buffer.last_use->step)) {
    PrintUse(idle + ", until ", *buffer.next_use, out);
  } else {
    PrintDetail(idle + " over the peak", out);
  }
}

void PrintFate(const PeakBuffer& buffer, llvm::raw_ostream& out) {
  if (buffer.role == CallerRole::kOutput) {
    PrintDetail("an output, kept for the caller", out);
  } else if (buffer.kept_by && !buffer.kept_by_loop) {
    PrintUse("maybe viewed by ", *buffer.kept_by, out);
  } else if (buffer.last_use && !buffer.is_output) {
    PrintUse(buffer.kept_by_loop ? "last used in a loop by " : "last used by ",
             *buffer.last_use, out);
  }
}

void PrintBufferGroup(const PeakBuffer& buffer, const BufferGroup& group,
                      llvm::raw_ostream& out) {
  std::string tail =
      buffer.begin == buffer.end - 1
          ? Format(", step {0}", buffer.begin)
          : Format(", steps {0} to {1}", buffer.begin, buffer.end - 1);
  if (!buffer.shape.empty()) {
    tail = ", " + ClipEnd(buffer.shape, kDetailColumns / 2) + tail;
  }
  const int room =
      std::max(kDetailColumns - ColumnsOf(tail), kValueColumns / 2);
  out << Format("{0,10}  {1}\n", FormatBytes(group.bytes),
                ClipEnd(ClipEnd(buffer.name, room) + tail, kDetailColumns));
  if (group.count > 1) {
    PrintDetail(Format("and {0:N} more like it, {1} each", group.count - 1,
                       FormatBytes(buffer.bytes)),
                out);
  }
  PrintOrigin(buffer, out);
  if (buffer.values.size() > 1) PrintDetail(DescribeValues(buffer), out);
  if (!buffer.views.empty()) PrintDetail(DescribeViews(buffer), out);
  PrintIdleness(buffer, out);
  PrintFate(buffer, out);
}

}  // namespace

std::string ShortOperator(llvm::StringRef op) {
  // An overload follows a namespace and a name.
  if (op.consume_front("aten.") || op.consume_front("_c10d_functional.")) {
    op = op.split('.').first;
  }
  op.consume_back(".default");
  return op.str();
}

std::string DescribePlace(const StepInfo& info, int columns) {
  constexpr int kLeastColumns = 12;
  const std::string source =
      info.source.empty()
          ? ""
          : " at " + ClipStart(info.source, columns - kLeastColumns);
  std::string text =
      ClipEnd(ShortOperator(info.op), columns - ColumnsOf(source)) + source;
  // Without a module or a line, only its name tells which node it is.
  const bool by_name = info.module.empty() && source.empty();
  const std::string& within = by_name ? info.name : info.module;
  const int room = columns - ColumnsOf(text) - 4;
  if (within.empty() || within == text ||
      room < std::min(kLeastColumns, ColumnsOf(within))) {
    return text;
  }
  return by_name ? text + " '" + ClipStart(within, room) + "'"
                 : text + " in " + ClipModule(within, room);
}

void PrintBufferGroups(const Peak& peak, std::span<const BufferGroup> alike,
                       llvm::raw_ostream& out) {
  const size_t most = peak.step ? kGroupsShown : kListGroupsShown;
  int64_t rest_bytes = peak.peak.bytes;
  int64_t rest_count = std::ssize(peak.buffers);
  for (const BufferGroup& group : alike.first(std::min(alike.size(), most))) {
    if (peak.step && &group != alike.data() &&
        group.bytes < peak.peak.bytes / kNegligibleParts) {
      break;
    }
    PrintBufferGroup(peak.buffers[group.first], group, out);
    rest_bytes -= group.bytes;
    rest_count -= group.count;
  }
  if (rest_count > 0) {
    out << Format("{0,10}  in {1:N} more; --json lists them all\n",
                  FormatBytes(rest_bytes), rest_count);
  }
}

// Each column shows the highest level within its stretch of time.
void PrintChart(const Peak& peak, llvm::raw_ostream& out) {
  const int64_t first = peak.levels.front().time;
  const int64_t last = peak.levels.back().time;
  const __int128 duration = __int128{last} - first;
  const auto columns =
      static_cast<int>(std::min<__int128>(duration, kChartColumns));
  const auto column_of = [&](int64_t time) {
    return static_cast<size_t>((__int128{time} - first) * columns / duration);
  };
  std::vector<int64_t> heights(columns);
  for (size_t i = 0; i + 1 < peak.levels.size(); ++i) {
    for (size_t column = column_of(peak.levels[i].time);
         column <= column_of(peak.levels[i + 1].time - 1); ++column) {
      heights[column] = std::max(heights[column], peak.levels[i].bytes);
    }
  }
  // In eighths of a row, rounded up so that nothing live looks empty.
  constexpr const char* kBlocks[] = {" ", "▁", "▂", "▃", "▄",
                                     "▅", "▆", "▇", "█"};
  for (int row = kChartRows; row-- > 0;) {
    std::string line = Format(
        "{0,10} |", row == kChartRows - 1 ? FormatBytes(peak.peak.bytes) : "");
    for (const int64_t bytes : heights) {
      const auto eighths = static_cast<int>(
          (__int128{bytes} * 8 * kChartRows + peak.peak.bytes - 1) /
          peak.peak.bytes);
      line += kBlocks[std::clamp(eighths - 8 * row, 0, 8)];
    }
    out << llvm::StringRef(line).rtrim(' ') << '\n';
  }
  std::string axis(columns, '-');
  axis[column_of(peak.peak.time)] = '^';
  out << Format("{0,10} +{1}\n{2,12}steps {3} to {4}\n", 0, axis, "", first,
                last - 1);
}

}  // namespace memplan
