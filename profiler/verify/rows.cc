// Follows the rows of streamed images. A buffer's version cannot show that a
// step finds the right rows in it, so this plays the loops over rows and keeps,
// for each byte, which turn of which operator made it.
//
// A streamed operator is an origin that the plan's kStreaming rewrite lists.
// Its turns make its result's rows in order, so it is a fault if a step reads
//
// - bytes that are not written yet, or that have been moved away;
// - rows that were not made one after another;
// - rows that come from its own result, and took its input's place too soon.
#include <map>
#include <set>

#include "llvm/ADT/STLExtras.h"
#include "profiler/verify/address_map.h"
#include "profiler/verify/byte_runs.h"
#include "profiler/verify/checks.h"
#include "schema/rewrites.h"

namespace memplan {
namespace {

// These bound the work. A buffer with a more scattered view is not followed.
constexpr int64_t kMostRunsOfView = 4096;
constexpr int64_t kMostRunsPlayed = int64_t{1} << 22;

struct RowSource {
  enum Kind : uint8_t { kNothing, kUnknown, kMade, kRehomed };
  Kind kind = kNothing;
  uint32_t origin = 0;
  int64_t turn = 0;
  // If the turn wrote one run, forwards: a byte's place among all that its
  // operator has made, less its address.
  std::optional<int64_t> lead;
};

// What a streamed operator has done so far.
struct RowMaker {
  int64_t turns = 0;
  int64_t bytes = 0;
  // The operators whose rows have reached it.
  std::set<uint32_t> upstream;
};

class RowPlayer {
 public:
  RowPlayer(const Program& program, std::set<uint32_t> streamed,
            const Names& names, Findings& findings)
      : program_(program),
        streamed_(std::move(streamed)),
        names_(names),
        findings_(findings),
        values_(program.variables.size()),
        used_(program.buffers.size()) {}

  // Other regions than loops over rows are played once.
  void Play(uint32_t begin, uint32_t end) {
    for (uint32_t i = begin; i < end && !is_done(); ++i) {
      const fb::Step& step = program_.steps[i];
      ++work_;
      if (IsRowLoop(step)) {
        const uint32_t index = program_.AttributesOf(step).variable();
        int64_t& value = values_[index];
        for (; value < program_.variables[index].count() && !is_done();
             ++value, ++work_)
          Play(i + 1, step.partner());
        value = 0;
        i = step.partner();
      } else if (MovesRows(step)) {
        Move(step);
      } else if (!IsControl(step.op()) && streamed_.contains(step.origin())) {
        TakeTurn(i);
      } else {
        contents_.clear();
        for (const fb::Operand& x : program_.OperandsOf(step)) {
          if (x.access() != Access::kAbsent) used_[program_.BufferOf(x)] = true;
        }
      }
    }
  }

 private:
  using Runs = llvm::SmallVector<ByteRange, 4>;

  bool is_done() const { return faulty_ || work_ > kMostRunsPlayed; }

  bool IsRowLoop(const fb::Step& step) const {
    return step.op() == Op::kLoop &&
           names_.Text(
               program_.variables[program_.AttributesOf(step).variable()]
                   .name()) == kRowLoopName;
  }

  bool MovesRows(const fb::Step& step) const {
    return step.op() == Op::kCopy &&
           names_.Text(program_.table->origins()->Get(step.origin())->op()) ==
               kRowMoveName;
  }

  AddressMap<RowSource>& ContentsOf(const fb::Operand& operand) {
    const uint32_t buffer = program_.BufferOf(operand);
    const auto [place, is_new] = contents_.try_emplace(buffer);
    if (is_new) {
      const bool is_empty = operand.version() == 0 && !used_[buffer];
      place->second.Claim(
          {0, program_.buffers[buffer].size()},
          {is_empty ? RowSource::kNothing : RowSource::kUnknown});
      used_[buffer] = true;
    }
    return place->second;
  }

  // None if it is not followed, and then nothing is known of a buffer written.
  Runs RunsOf(const fb::Operand& operand) {
    if (operand.access() == Access::kAbsent) return {};
    const fb::Buffer& buffer = program_.buffers[program_.BufferOf(operand)];
    if (buffer.space() != Space::kArena) return {};
    Layout layout = program_.LayoutOf(operand);
    for (const fb::Term& term : program_.TermsOf(operand))
      layout.offset += term.stride() * values_[term.variable()];
    const ByteRange extent = Extent(layout);
    Runs runs;
    if (const ByteRuns all(layout); all.count() <= kMostRunsOfView) {
      all.ForEach([&](ByteRange run) {
        runs.push_back({extent.begin + run.begin, extent.begin + run.end});
      });
    } else if (Writes(operand.access())) {
      ContentsOf(operand).Claim(extent, {RowSource::kUnknown});
    }
    work_ += std::ssize(runs);
    return runs;
  }

  void Move(const fb::Step& step) {
    const fb::Operand& from = program_.OperandsOf(step)[CopyOp::kX];
    const fb::Operand& to = program_.OperandsOf(step)[CopyOp::kY];
    const Runs sources = RunsOf(from);
    const Runs places = RunsOf(to);
    if (!std::ranges::equal(sources, places, {}, &ByteRange::size,
                            &ByteRange::size)) {
      for (const ByteRange place : places)
        ContentsOf(to).Claim(place, {RowSource::kUnknown});
      return;
    }
    std::vector<std::pair<ByteRange, RowSource>> moved;
    for (const auto [source, place] : llvm::zip(sources, places)) {
      const int64_t shift = place.begin - source.begin;
      ContentsOf(from).ForEach(source, [&](RowSource rows, ByteRange bytes) {
        if (rows.kind == RowSource::kMade &&
            program_.BufferOf(from) != program_.BufferOf(to)) {
          rows.kind = RowSource::kRehomed;
        }
        if (rows.lead) *rows.lead -= shift;
        moved.push_back({{bytes.begin + shift, bytes.end + shift}, rows});
      });
      ContentsOf(from).Claim(source, {});
    }
    for (const auto& [bytes, rows] : moved) ContentsOf(to).Claim(bytes, rows);
  }

  void TakeTurn(uint32_t index) {
    const fb::Step& step = program_.steps[index];
    const auto operands = program_.OperandsOf(step);
    for (const fb::Operand& operand : operands) {
      if (operand.access() != Access::kRead) continue;
      if (const char* const fault = Read(operand, step.origin())) {
        findings_.Add("{0} reads rows of '{1}' that {2}", names_.Step(index),
                      names_.Buffer(program_.BufferOf(operand)), fault);
        faulty_ = true;
      }
    }
    RowMaker& maker = makers_[step.origin()];
    RowSource made{RowSource::kMade, step.origin(), maker.turns++};
    const auto results = llvm::make_filter_range(
        operands, [](const fb::Operand& x) { return Writes(x.access()); });
    for (const fb::Operand& result : results) {
      const Runs runs = RunsOf(result);
      const bool is_flipped = llvm::any_of(program_.LayoutOf(result).strides,
                                           [](int64_t x) { return x < 0; });
      if (runs.size() == 1 && llvm::hasSingleElement(results) && !is_flipped) {
        made.lead = maker.bytes - runs[0].begin;
      }
      for (const ByteRange run : runs) {
        ContentsOf(result).Claim(run, made);
        maker.bytes += run.size();
      }
    }
  }

  // What is wrong with the rows, if anything.
  const char* Read(const fb::Operand& operand, uint32_t reader) {
    const char* fault = nullptr;
    std::map<uint32_t, std::set<int64_t>> turns;
    std::set<int64_t> leads;
    bool is_plain = IsDense(program_.LayoutOf(operand));
    for (const ByteRange run : RunsOf(operand)) {
      ContentsOf(operand).ForEach(run, [&](const RowSource& rows, ByteRange) {
        ++work_;
        if (rows.kind == RowSource::kNothing) fault = "are not there";
        if (rows.kind == RowSource::kUnknown) is_plain = false;
        if (rows.kind < RowSource::kMade) return;
        turns[rows.origin].insert(rows.turn);
        if (rows.lead) leads.insert(*rows.lead);
        if (rows.kind == RowSource::kRehomed &&
            (rows.origin == reader ||
             makers_[rows.origin].upstream.contains(reader))) {
          fault = "its own results have replaced";
        }
      });
    }
    for (const auto& [origin, seen] : turns) {
      std::set<uint32_t>& upstream = makers_[reader].upstream;
      if (upstream.insert(origin).second && origin != reader) {
        const std::set<uint32_t>& further = makers_[origin].upstream;
        upstream.insert(further.begin(), further.end());
        work_ += std::ssize(further);
      }
      if (is_plain && turns.size() == 1 &&
          (leads.size() > 1 ||
           *seen.rbegin() - *seen.begin() >= std::ssize(seen))) {
        fault = "do not follow one another";
      }
    }
    return fault;
  }

  const Program& program_;
  std::set<uint32_t> streamed_;
  const Names& names_;
  Findings& findings_;
  std::vector<int64_t> values_;
  // By buffer: whether a step has named it, and what streamed steps left in it
  // since the latest other step.
  std::vector<bool> used_;
  std::map<uint32_t, AddressMap<RowSource>> contents_;
  // By origin.
  std::map<uint32_t, RowMaker> makers_;
  int64_t work_ = 0;
  bool faulty_ = false;
};

}  // namespace

void CheckRows(const Program& program, const fb::EntryPoint& entry,
               const Names& names, Findings& findings) {
  if (program.table->rewrites() == nullptr) return;
  for (const fb::Rewrite* rewrite : *program.table->rewrites()) {
    if (rewrite->kind() != fb::RewriteKind::kStreaming) continue;
    const uint32_t begin = entry.steps()->begin();
    RowPlayer(program, {rewrite->sites()->begin(), rewrite->sites()->end()},
              names, findings)
        .Play(begin, begin + entry.steps()->count());
  }
}

}  // namespace memplan
