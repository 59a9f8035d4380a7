#include "planner/emit/c_header.h"

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/Path.h"
#include "profiler/verify/lives.h"
#include "runtime/session/names.h"
#include "schema/hosts.h"
#include "schema/limits.h"
#include "schema/support/digest.h"
#include "schema/support/error.h"
#include "schema/targets.h"

namespace memplan {
namespace {

// C99 promises no longer string, and -pedantic holds us to that.
constexpr size_t kMaxStringBytes = 4095;
constexpr size_t kMaxWordsBytes = 200;

// A string literal that is also safe inside a comment.
std::string Quote(std::string_view text) {
  text = text.substr(0, kMaxStringBytes);
  std::string quoted = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\' || c == '?') {
      quoted += {'\\', c};
    } else if (llvm::isPrint(c) && c != '*') {
      quoted += c;
    } else {
      // Unlike a hexadecimal escape, this cannot swallow the next character.
      quoted += '\\';
      for (const int shift : {6, 3, 0}) {
        quoted += "01234567"[static_cast<uint8_t>(c) >> shift & 7];
      }
    }
  }
  return quoted + '"';
}

// Letters and digits in capitals, with one underscore between their runs: C++
// reserves names with two.
std::string Words(std::string_view text) {
  std::string words;
  for (const char c : text.substr(0, kMaxWordsBytes)) {
    if (llvm::isAlnum(c)) {
      words += llvm::toUpper(c);
    } else if (!words.empty() && words.back() != '_') {
      words += '_';
    }
  }
  if (words.ends_with('_')) words.pop_back();
  return words.empty() ? "UNNAMED" : words;
}

std::string Wide(int64_t number) { return Format("INT64_C({0})", number); }

// C has no empty initialiser.
std::string Braced(std::span<const int64_t> numbers) {
  if (numbers.empty()) return "{1}";
  const std::string list = FormatShape(numbers);
  return "{" + list.substr(1, list.size() - 2) + "}";
}

// By Space.
constexpr const char* kSpaceNames[] = {"ARENA", "WEIGHTS", "STATE", "CALLER"};
constexpr const char* kBufferKinds[] = {"BUFFER", "WEIGHT", "STATE",
                                        "EXTERNAL"};

// A macro is a stem and one word, so distinct stems give distinct macros.
class HeaderWriter {
 public:
  HeaderWriter(const Plan& plan, std::string prefix, llvm::raw_ostream& out)
      : plan_(plan), prefix_(std::move(prefix)), out_(out) {}

  llvm::Error Write() {
    const fb::Plan& root = plan_.root();
    WriteTensorArena();
    Define(prefix_, "ALIGNMENT", plan_.base_alignment());
    Define(prefix_, "RANK_COUNT", plan_.rank_count());
    out_ << "\n/* The weights' data within the file of --weights-out. */\n";
    Define(prefix_, "WEIGHTS_OFFSET", Wide(root.weights()->data_offset()));
    Define(prefix_, "WEIGHTS_BYTES", Wide(root.weights()->data_bytes()));
    out_ << "\n/* What an offset counts from. */\n";
    for (size_t i = 0; i < std::size(kSpaceNames); ++i) {
      Define(prefix_ + "_IN", kSpaceNames[i], i);
    }
    WriteTypes();
    for (uint32_t rank = 0; rank < plan_.rank_count(); ++rank) {
      const std::string scope = plan_.rank_count() == 1
                                    ? prefix_
                                    : Format("{0}_RANK{1}", prefix_, rank);
      MEMPLAN_RETURN_IF_ERROR(WriteRank(rank, scope));
    }
    return llvm::Error::success();
  }

 private:
  static std::string Lower(llvm::StringRef text) { return text.lower(); }

  template <typename T>
  void Define(const std::string& stem, const char* word, const T& value) {
    out_ << "#define " << stem << '_' << word << ' ' << value << '\n';
  }

  void Comment(std::string_view name) {
    out_ << "\n/* " << Quote(name) << " */\n";
  }

  // Numbers go to the later of equal names, and never take what another name
  // has by right.
  std::vector<std::string> Distinct(std::vector<std::string> stems) {
    std::vector<std::string*> repeated;
    for (std::string& stem : stems) {
      if (!taken_.insert(stem).second) repeated.push_back(&stem);
    }
    llvm::StringMap<int64_t> tried;
    for (std::string* stem : repeated) {
      const std::string plain = *stem;
      do {
        *stem = plain + "_" + std::to_string(++tried[plain] + 1);
      } while (!taken_.insert(*stem).second);
    }
    return stems;
  }

  // A size that would be no promise is left out, so that its use fails to
  // compile.
  void WriteTensorArena() {
    const fb::Options& options = *plan_.root().options();
    const HostTraits& host = TraitsOf(options.host());
    const auto* const needs = plan_.program(0).table->host_needs();
    if (!host.has_tensor_arena() || needs == nullptr) return;
    out_ << "/* The " << host.memory << " that " << host.title
         << " needs for the file as it is.\n   The macros further down are for "
            "kernels of your own. */\n";
    const std::string stem = prefix_ + "_TENSOR_ARENA";
    Define(stem, "ALIGNMENT", host.tensor_arena_alignment);
    int64_t largest_bytes = 0;
    for (const fb::HostNeed* need : *needs) {
      largest_bytes = std::max(largest_bytes, need->bytes());
    }
    // The reserve is what a measurement exceeds the largest need by, whichever
    // target it was taken on.
    const int64_t reserved_bytes =
        largest_bytes + RoundUp(options.reserve(), host.tensor_arena_alignment);
    bool known = true;
    for (const fb::HostNeed* stored : *needs) {
      fb::HostNeedT need;
      stored->UnPackTo(&need);
      const char* const target = TraitsOf(need.target).name;
      const bool lacks_reserve =
          !need.unknowns.empty() && options.reserve() == 0;
      if (!need.refusals.empty() || lacks_reserve) {
        out_ << "/* No size for " << target << ": "
             << (need.refusals.empty()
                     ? "give --reserve for " + Quote(need.unknowns[0]->what)
                     : Quote(need.refusals[0]))
             << " */\n";
        known = false;
        continue;
      }
      if (!need.unknowns.empty()) largest_bytes = need.bytes = reserved_bytes;
      Define(stem + '_' + Words(target), "BYTES", Wide(need.bytes));
    }
    if (known) Define(stem, "BYTES", Wide(largest_bytes));
    out_ << '\n';
  }

  void WriteTypes() {
    const std::string lower = Lower(prefix_);
    out_ << "\n#ifdef __GNUC__\n";
    Define(prefix_, "TABLE", "__attribute__((unused)) static const");
    out_ << "#else\n";
    Define(prefix_, "TABLE", "static const");
    out_ << "#endif\n\nstruct " << lower << R"(_pool {
  const char* name;
  int64_t bytes;
};

struct )" << lower
         << R"(_buffer {
  const char* name;
  int space;
  int pool;
  int64_t offset;
  int64_t bytes;
  /* In an arena, it is live over the steps from begin up to, not with, end. */
  int64_t begin;
  int64_t end;
};

struct )" << lower
         << R"(_step {
  const char* name;
  const char* op;
};
)";
  }

  // The last row has a null name, which also keeps the array from being empty.
  void WriteTable(const std::string& scope, const char* kind,
                  const std::string& rows, const char* zeros) {
    out_ << '\n'
         << prefix_ << "_TABLE struct " << Lower(prefix_) << '_' << kind << ' '
         << Lower(scope) << '_' << kind << "s[] = {\n"
         << rows << "  {" << zeros << "}\n};\n";
  }

  static std::string Row(std::initializer_list<std::string> cells) {
    return "  {" + llvm::join(cells, ", ") + "},\n";
  }

  int64_t OffsetOf(const fb::Buffer& buffer) const {
    return buffer.offset() +
           (buffer.space() == Space::kWeight ? own_weights_ : 0);
  }

  llvm::Error WriteRank(uint32_t rank, const std::string& scope) {
    const Program program = plan_.ProgramOfRank(rank);
    own_weights_ = plan_.WeightsRange(rank).begin;
    const fb::Program& table = *program.table;
    int64_t arena_bytes = 0;
    for (const fb::Pool* pool : *table.pools()) arena_bytes += pool->size();
    out_ << '\n';
    Define(scope, "ARENA_BYTES", Wide(arena_bytes));
    Define(scope, "STATE_BYTES", Wide(table.state_bytes()));
    Define(scope, "POOL_COUNT", table.pools()->size());
    Define(scope, "BUFFER_COUNT", program.buffers.size());
    Define(scope, "STEP_COUNT", program.steps.size());
    WritePools(program, scope);

    std::vector<std::string> scopes;
    for (const fb::EntryPoint* entry : *table.entry_points()) {
      scopes.push_back(table.entry_points()->size() == 1
                           ? scope
                           : scope + "_ENTRY_" +
                                 Words(entry->name()->string_view()));
    }
    scopes = Distinct(std::move(scopes));
    for (uint32_t i = 0; i < scopes.size(); ++i) {
      const fb::EntryPoint& entry = *table.entry_points()->Get(i);
      MEMPLAN_RETURN_IF_ERROR(
          WritePorts(program, AsSpan(entry.inputs()), scopes[i] + "_INPUT"));
      MEMPLAN_RETURN_IF_ERROR(
          WritePorts(program, AsSpan(entry.outputs()), scopes[i] + "_OUTPUT"));
    }
    WriteBuffers(program, scope);
    WriteSteps(program, scope);
    return llvm::Error::success();
  }

  void WritePools(const Program& program, const std::string& scope) {
    const auto& pools = *program.table->pools();
    std::vector<std::string> stems;
    for (const fb::Pool* pool : pools) {
      stems.push_back(scope + "_POOL_" + Words(pool->name()->string_view()));
    }
    stems = Distinct(std::move(stems));
    std::string rows;
    for (uint32_t i = 0; i < pools.size(); ++i) {
      const std::string_view name = pools[i]->name()->string_view();
      Comment(name);
      Define(stems[i], "INDEX", i);
      Define(stems[i], "BYTES", Wide(pools[i]->size()));
      rows += Row({Quote(name), stems[i] + "_BYTES"});
    }
    WriteTable(scope, "pool", rows, "0, 0");
  }

  std::string SpaceOf(const fb::Buffer& buffer) const {
    return prefix_ + "_IN_" + kSpaceNames[static_cast<size_t>(buffer.space())];
  }

  // By position, since outputs repeat and exporters invent their names.
  llvm::Error WritePorts(const Program& program,
                         std::span<const fb::Port> ports,
                         const std::string& kind) {
    out_ << '\n';
    Define(kind, "COUNT", ports.size());
    for (size_t i = 0; i < ports.size(); ++i) {
      const fb::Operand& operand = ports[i].operand();
      const std::string stem = kind + "_" + std::to_string(i);
      const std::string name = Quote(plan_.string(ports[i].name()));
      out_ << '\n';
      Define(stem, "NAME", name);
      if (operand.access() == Access::kAbsent) continue;
      if (!program.TermsOf(operand).empty()) {
        return BadInput("{0} has no fixed offset to put in a header", name);
      }
      const fb::Buffer& buffer = program.buffers[program.BufferOf(operand)];
      const Layout layout = program.LayoutOf(operand);
      const int64_t width = ElementBytes(layout.dtype);
      const int64_t count = ElementCount(layout.shape);
      Define(stem, "SPACE", SpaceOf(buffer));
      Define(stem, "POOL", buffer.pool());
      Define(stem, "OFFSET",
             Wide(OffsetOf(buffer) + (count == 0 ? 0 : layout.offset * width)));
      Define(stem, "BYTES", Wide(Extent(layout).size()));
      Define(stem, "DTYPE", Quote(DTypeName(layout.dtype)));
      Define(stem, "ITEMSIZE", width);
      Define(stem, "NDIM", layout.rank());
      Define(stem, "SHAPE", Braced(layout.shape));
      Define(stem, "STRIDES", Braced(layout.strides));
    }
    return llvm::Error::success();
  }

  // A listed buffer with gaps has several lives; this spans them.
  std::map<uint32_t, std::pair<int64_t, int64_t>> LiveSteps(
      const Program& program) const {
    std::map<uint32_t, std::pair<int64_t, int64_t>> steps;
    for (const Timeline& timeline : DeriveTimelines(plan_, program)) {
      for (const Life& life : timeline.lives) {
        auto& [begin, end] =
            steps.try_emplace(life.buffer, life.begin, life.end).first->second;
        begin = std::min(begin, life.begin);
        end = std::max(end, life.end);
      }
    }
    return steps;
  }

  void WriteBuffers(const Program& program, const std::string& scope) {
    std::vector<std::string> stems;
    for (const fb::Buffer& buffer : program.buffers) {
      stems.push_back(Format("{0}_{1}_{2}", scope,
                             kBufferKinds[static_cast<size_t>(buffer.space())],
                             Words(plan_.string(buffer.name()))));
    }
    stems = Distinct(std::move(stems));
    std::map<uint32_t, int64_t> initial;
    for (const fb::InitialState& state :
         AsSpan(program.table->initial_state())) {
      initial[state.buffer()] = own_weights_ + state.offset();
    }
    auto live = LiveSteps(program);
    std::string rows;
    for (uint32_t i = 0; i < stems.size(); ++i) {
      const fb::Buffer& buffer = program.buffers[i];
      const std::string_view name = plan_.string(buffer.name());
      Comment(name);
      if (buffer.space() == Space::kArena) {
        Define(stems[i], "POOL", buffer.pool());
      }
      Define(stems[i], "OFFSET", Wide(OffsetOf(buffer)));
      Define(stems[i], "BYTES", Wide(buffer.size()));
      if (initial.contains(i)) Define(stems[i], "INITIAL", Wide(initial[i]));
      rows +=
          Row({Quote(name), SpaceOf(buffer), std::to_string(buffer.pool()),
               stems[i] + "_OFFSET", stems[i] + "_BYTES",
               std::to_string(live[i].first), std::to_string(live[i].second)});
    }
    WriteTable(scope, "buffer", rows, "0, 0, 0, 0, 0, 0, 0");
  }

  void WriteSteps(const Program& program, const std::string& scope) {
    const Names names(plan_, program);
    std::string rows;
    for (uint32_t i = 0; i < program.steps.size(); ++i) {
      const Op op = program.steps[i].op();
      rows +=
          Row({Quote(plan_.string(names.OriginOf(i).name())),
               IsControl(op) ? Quote(OpName(op)) : Quote(names.Operator(i))});
    }
    WriteTable(scope, "step", rows, "0, 0");
  }

  const Plan& plan_;
  // Where the part of the rank that is being written begins.
  int64_t own_weights_ = 0;
  std::string prefix_;
  llvm::raw_ostream& out_;
  llvm::StringSet<> taken_;
};

}  // namespace

std::string MacroPrefix(llvm::StringRef path) {
  const std::string words = Words(llvm::sys::path::stem(path));
  return llvm::isDigit(words.front()) ? "PLAN_" + words : words;
}

llvm::Error WriteCHeader(const Plan& plan, llvm::StringRef path,
                         llvm::raw_ostream& out) {
  const std::string prefix = MacroPrefix(path);
  std::string body;
  llvm::raw_string_ostream stream(body);
  MEMPLAN_RETURN_IF_ERROR(HeaderWriter(plan, prefix, stream).Write());
  // Were the guard only the file's name, the second of two plans with one name
  // would be skipped in silence, and its user given the first one's offsets.
  Digest digest;
  digest.AddText(stream.str());
  const std::string guard = prefix + "_H_" + llvm::utohexstr(digest.value());
  out << "/* Written by " << plan.root().producer()->str()
      << ". Offsets and sizes are in bytes. They hold only\n"
         "   while the steps run in the planned order. */\n"
      << "#ifndef " << guard << "\n#define " << guard
      << "\n\n#include <stdint.h>\n\n"
      << body << "\n#endif\n";
  return llvm::Error::success();
}

}  // namespace memplan
