#include "profiler/trace/chrome_trace.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "llvm/Support/Format.h"
#include "llvm/Support/JSON.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// Readers turn microseconds into nanoseconds through a double, and drop a slice
// that then overlaps the one before.
constexpr int64_t kGapNanoseconds = 2;

class TraceEventWriter {
 public:
  TraceEventWriter(const Plan& plan, uint32_t rank, llvm::json::OStream& json)
      : program_(plan.ProgramOfRank(rank)),
        names_(plan, program_),
        rank_(rank),
        json_(json),
        times_run_(program_.steps.size()) {}

  void Write(std::span<const ExecutedStep> executed) {
    Mark("M", "process_name", 0, "name", Format("rank {0}", rank_));
    for (uint32_t i = 0; i < program_.table->streams(); ++i) {
      Mark("M", "thread_name", i, "name", Format("stream {0}", i));
    }
    CountArena();
    const ExecutedStep* previous = nullptr;
    for (const ExecutedStep& step : executed) {
      if (previous == nullptr ||
          step.measured_live_bytes != previous->measured_live_bytes ||
          step.planned_live_bytes != previous->planned_live_bytes) {
        CountLive(step);
      }
      Slice(step);
      previous = &step;
    }
    // A counter is drawn only as far as its last sample.
    if (previous != nullptr) {
      CountLive(*previous);
      CountArena();
    }
  }

 private:
  // Readers take process and thread 0 for the system's idle task, and want a
  // thread's number to be unique among all processes.
  int64_t ProcessId() const { return int64_t{rank_} + 1; }
  int64_t ThreadId(uint32_t stream) const {
    constexpr int64_t kStreams = std::numeric_limits<uint8_t>::max() + 1;
    return ProcessId() * kStreams + stream;
  }

  void Microseconds(const char* key, int64_t nanoseconds) {
    json_.attributeBegin(key);
    json_.rawValue([&](llvm::raw_ostream& out) {
      out << llvm::format("%.3f", static_cast<double>(nanoseconds) / 1000);
    });
    json_.attributeEnd();
  }

  // Leaves the event's object open.
  void BeginEvent(const char* phase, const std::string& name, uint32_t stream) {
    json_.objectBegin();
    json_.attribute("ph", phase);
    json_.attribute("name", name);
    json_.attribute("pid", ProcessId());
    json_.attribute("tid", ThreadId(stream));
    Microseconds("ts", now_nanoseconds_);
  }

  // An event without a duration, and with one argument.
  void Mark(const char* phase, const char* name, uint32_t stream,
            const char* key, const llvm::json::Value& value) {
    BeginEvent(phase, name, stream);
    json_.attributeObject("args", [&] { json_.attribute(key, value); });
    json_.objectEnd();
  }

  void CountArena() {
    int64_t bytes = 0;
    for (const fb::Pool* pool : *program_.table->pools()) bytes += pool->size();
    Mark("C", "arena", 0, "bytes", bytes);
  }

  void CountLive(const ExecutedStep& step) {
    Mark("C", "measured live", 0, "bytes", step.measured_live_bytes);
    Mark("C", "planned live", 0, "bytes", step.planned_live_bytes);
  }

  void Slice(const ExecutedStep& executed) {
    const fb::Step& step = program_.steps[executed.step];
    const int64_t nanoseconds =
        std::max<int64_t>(std::llround(executed.seconds * 1e9), 1);
    BeginEvent("X", names_.Operator(executed.step), step.stream());
    json_.attribute("cat", std::string(OpName(step.op())));
    Microseconds("dur", nanoseconds);
    json_.attributeObject("args", [&] { DescribeStep(executed.step); });
    json_.objectEnd();
    now_nanoseconds_ += nanoseconds + kGapNanoseconds;
  }

  void DescribeStep(uint32_t step) {
    const fb::Origin& origin = names_.OriginOf(step);
    json_.attribute("step", step);
    json_.attribute("iteration", times_run_[step]++);
    TextIfKnown("node", names_.Text(origin.name()));
    TextIfKnown("module", names_.Text(origin.module_path()));
    TextIfKnown("source", names_.SourceLine(step));
    TextIfKnown("code", names_.Text(origin.code()));
    json_.attributeArray("reads", [&] { ListBuffers(step, Reads); });
    json_.attributeArray("writes", [&] { ListBuffers(step, Writes); });
  }

  void TextIfKnown(const char* key, const std::string& text) {
    if (!text.empty()) json_.attribute(key, text);
  }

  void ListBuffers(uint32_t step, bool (*listed)(Access)) {
    for (const fb::Operand& operand :
         program_.OperandsOf(program_.steps[step])) {
      if (!listed(operand.access())) continue;
      const uint32_t buffer = program_.BufferOf(operand);
      json_.object([&] {
        json_.attribute("buffer", names_.Buffer(buffer));
        json_.attribute("bytes", program_.buffers[buffer].size());
      });
    }
  }

  Program program_;
  Names names_;
  uint32_t rank_;
  llvm::json::OStream& json_;
  // By step.
  std::vector<int64_t> times_run_;
  int64_t now_nanoseconds_ = 0;
};

}  // namespace

void WriteChromeTrace(const Plan& plan, uint32_t rank, const Profile& profile,
                      llvm::raw_ostream& out) {
  llvm::json::OStream json(out);
  json.object([&] {
    json.attribute("displayTimeUnit", "ns");
    json.attributeArray("traceEvents", [&] {
      TraceEventWriter(plan, rank, json).Write(profile.executed);
    });
  });
  out << '\n';
}

}  // namespace memplan
