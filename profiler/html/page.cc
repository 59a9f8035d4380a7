#include "profiler/html/page.h"

#include <algorithm>
#include <map>
#include <string_view>
#include <utility>

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/Base64.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/SHA256.h"
#include "page_assets.h"
#include "profiler/report/buffer_facts.h"
#include "profiler/report/host_text.h"
#include "profiler/report/settings.h"
#include "profiler/report/summary.h"
#include "profiler/report/text.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

using Column = std::vector<int64_t>;

// A program that is on the page, under the first rank that has it.
struct ShownProgram {
  uint32_t rank = 0;
  std::vector<Timeline> timelines;
};

// Every step, and every time at which a life begins or ends. A list's times
// can be far apart, and the page spaces them evenly.
Column TimesOf(const Timeline& timeline) {
  Column times;
  if (timeline.entry != nullptr) {
    const fb::Range& steps = *timeline.entry->steps();
    for (int64_t i = 0; i <= steps.count(); ++i)
      times.push_back(steps.begin() + i);
  }
  for (const Life& life : timeline.lives) {
    times.push_back(life.begin);
    times.push_back(life.end);
  }
  std::ranges::sort(times);
  times.erase(std::unique(times.begin(), times.end()), times.end());
  return times;
}

std::string RoleOf(const BufferFacts& facts) {
  if (facts.is_input) return facts.is_output ? "input, kept" : "input";
  if (facts.is_output) return "output";
  return facts.kind == MemoryKind::kActivations ? ""
                                                : MemoryKindName(facts.kind);
}

// The JSON that the page's script reads, which is no public interface. Lives
// and steps are tables with one array a column, and a column that says nothing
// is left out. Their texts index `strings`, whose entry 0 is empty, and their
// times index the timeline's `times`. An integer that a double cannot hold is a
// string of digits.
class DataWriter {
 public:
  DataWriter(const Plan& plan, llvm::raw_ostream& out)
      : plan_(plan), summary_(Summarize(plan)), json_(out) {
    Intern("");
  }

  // `programs` is by the plan's index of each.
  void Write(const PageOptions& options,
             const std::map<uint32_t, ShownProgram>& programs, bool reduced) {
    json_.object([&] {
      json_.attribute("title", Printable(options.title));
      json_.attribute("producer",
                      Printable(plan_.root().producer()->string_view()));
      json_.attribute("not_counted",
                      llvm::join(summary_.scope.not_counted, "; "));
      json_.attribute("build", DescribeBuild(plan_));
      json_.attribute("first_rank", options.rank);
      json_.attributeArray("messages",
                           [&] { WriteMessages(options, reduced); });
      json_.attributeArray("needs", [&] { WriteNeeds(); });
      if (const auto& measured = options.measured) {
        json_.attributeObject("measured", [&] {
          Integer("rank", options.rank);
          Integer("entry", measured->entry_point);
          Integer("bytes", measured->bytes);
          Integer("live_bytes", measured->live_bytes);
        });
      }
      json_.attributeArray("ranks", [&] {
        for (uint32_t rank = 0; rank < plan_.rank_count(); ++rank) {
          if (!programs.contains(plan_.ProgramIndex(rank))) continue;
          json_.value(
              llvm::json::Object{{"rank", rank},
                                 {"program", plan_.ProgramIndex(rank)},
                                 {"place", DescribeCoordinates(plan_, rank)}});
        }
      });
      json_.attributeObject("programs", [&] {
        for (const auto& entry : programs) {
          json_.attributeObject(std::to_string(entry.first),
                                [&] { WriteProgram(entry.second); });
        }
      });
      json_.attribute("strings", llvm::json::Array(strings_));
    });
  }

 private:
  using Table = std::map<std::string_view, Column>;

  int64_t Intern(const std::string& text) {
    const auto [entry, added] = indices_.try_emplace(text, strings_.size());
    if (added) strings_.push_back(entry->getKey());
    return entry->second;
  }

  static llvm::json::Value Exact(int64_t value) {
    constexpr int64_t kSafe = int64_t{1} << 53;
    if (value > -kSafe && value < kSafe) return value;
    return std::to_string(value);
  }

  void Integer(const char* key, int64_t value) {
    json_.attribute(key, Exact(value));
  }

  void Integers(llvm::StringRef key, const Column& column) {
    json_.attributeArray(key, [&] {
      for (const int64_t value : column) json_.value(Exact(value));
    });
  }

  void WriteTexts(const Table& table) {
    for (const auto& [key, column] : table) {
      if (std::ranges::max(column) > 0) Integers(key, column);
    }
  }

  void Message(const std::string& text, bool bad) {
    json_.value(llvm::json::Object{{"text", Printable(text)}, {"bad", bad}});
  }

  void WriteNeeds() {
    if (summary_.peak().needs.empty()) return;
    for (const NeedRow& row : NeedRows(plan_, summary_.peak())) {
      json_.value(llvm::json::Object{{"label", row.label},
                                     {"about", row.about},
                                     {"cells", llvm::json::Array(row.cells)}});
    }
  }

  void WriteMessages(const PageOptions& options, bool reduced) {
    if (const RankSummary& rank = summary_.peak(); !rank.needs.empty()) {
      Message(DescribeNeed(plan_, rank), false);
      for (const std::string& sentence : DescribeObstacles(plan_, rank)) {
        Message(sentence, true);
      }
    }
    for (const Verdict& verdict : summary_.verdicts) {
      Message(DescribeVerdict(plan_, summary_, verdict), !verdict.fits());
    }
    for (const std::string& finding : options.findings) {
      Message("Invalid: " + finding, true);
    }
    if (!reduced) return;
    Message(Format("Rank {0} of {1}: together they have more than {2:N} "
                   "buffers. `memplan inspect --rank` writes another's page.",
                   options.rank, plan_.rank_count(), kMaxPageBuffers),
            false);
  }

  void WriteProgram(const ShownProgram& shown) {
    const Program program = plan_.ProgramOfRank(shown.rank);
    const RankSummary& figures = summary_.ranks[shown.rank];
    json_.attribute("optimal", figures.optimal);
    Integer("arena_bytes", figures.arena_bytes);
    Integer("lower_bound_bytes", figures.lower_bound_bytes);
    Integer("as_given_bytes", figures.as_given_bytes);
    Integer("weight_bytes", figures.weight_bytes);
    Integer("state_bytes", figures.state_bytes);
    Integer("cache_bytes", figures.cache_bytes);
    Integer("sent_bytes", figures.sent_bytes.value_or(0));
    const PeakSplit split = figures.peak_split.value_or(PeakSplit());
    Integer("parameter_bytes", split.parameters);
    Integer("gradient_bytes", split.gradients);
    Integer("optimizer_bytes", split.optimizer);
    Integer("external_bytes", figures.external_bytes);
    Integer("total_bytes", figures.total_bytes);
    json_.attributeArray("pools", [&] {
      for (const fb::Pool* pool : *program.table->pools()) {
        json_.value(
            llvm::json::Object{{"name", Printable(pool->name()->string_view())},
                               {"bytes", Exact(pool->size())}});
      }
    });
    Column peaks;
    json_.attributeArray("timelines", [&] {
      for (const Timeline& timeline : shown.timelines) {
        peaks.push_back(PeakOf(LiveLevels(timeline.lives)).bytes);
        json_.object([&] { WriteTimeline(program, timeline); });
      }
    });
    Integer("highest", std::ranges::max_element(peaks) - peaks.begin());
  }

  void WriteTimeline(const Program& program, const Timeline& timeline) {
    const Column times = TimesOf(timeline);
    Integers("times", times);
    json_.attributeObject("lives",
                          [&] { WriteLives(program, timeline, times); });
    if (timeline.entry == nullptr) return;
    json_.attribute("name", Printable(timeline.entry->name()->string_view()));
    const Names names(plan_, program);
    const fb::Range& steps = *timeline.entry->steps();
    Table texts;
    for (uint32_t i = 0; i < steps.count(); ++i) {
      AddStep(DescribeStep(names, steps.begin() + i), texts);
    }
    json_.attributeObject("steps", [&] { WriteTexts(texts); });
  }

  void AddStep(const StepInfo& step, Table& texts) {
    texts["op"].push_back(Intern(step.op));
    texts["module"].push_back(Intern(step.module));
    texts["source"].push_back(Intern(step.source));
    texts["code"].push_back(Intern(step.code));
  }

  void WriteLives(const Program& program, const Timeline& timeline,
                  const Column& times) {
    const auto column_of = [&](int64_t time) {
      return std::ranges::lower_bound(times, time) - times.begin();
    };
    const std::vector<BufferFacts> all =
        DescribeLives(plan_, program, timeline.lives);
    Column size, offset, pool, begin, end, producer, last_use;
    Table texts;
    for (size_t i = 0; i < all.size(); ++i) {
      const BufferFacts& facts = all[i];
      const Life& life = timeline.lives[i];
      size.push_back(life.bytes.size());
      offset.push_back(facts.offset + life.bytes.begin);
      pool.push_back(facts.pool);
      begin.push_back(column_of(life.begin));
      end.push_back(column_of(life.end));
      texts["name"].push_back(Intern(facts.name));
      if (timeline.entry == nullptr) continue;
      // -1 if there is none.
      producer.push_back(life.producer ? column_of(*life.producer) : -1);
      last_use.push_back(life.last_user ? column_of(*life.last_user) : -1);
      texts["tensor"].push_back(Intern(facts.shape));
      texts["role"].push_back(Intern(RoleOf(facts)));
      AddStep(facts.producer ? *facts.producer : StepInfo{}, texts);
    }
    Integers("size", size);
    Integers("offset", offset);
    Integers("pool", pool);
    Integers("begin", begin);
    Integers("end", end);
    Integers("producer", producer);
    Integers("last_use", last_use);
    WriteTexts(texts);
  }

  const Plan& plan_;
  Summary summary_;
  llvm::json::OStream json_;
  llvm::StringMap<int64_t> indices_;
  // The keys of `indices_`, in their order.
  std::vector<llvm::StringRef> strings_;
};

llvm::Expected<std::string> PageData(const Plan& plan,
                                     const PageOptions& options) {
  std::map<uint32_t, ShownProgram> programs;
  int64_t lives = 0;
  const auto show = [&](uint32_t rank) {
    const auto [entry, added] = programs.try_emplace(plan.ProgramIndex(rank));
    if (!added) return;
    entry->second = {rank, DeriveTimelines(plan, plan.ProgramOfRank(rank))};
    for (const Timeline& timeline : entry->second.timelines) {
      lives += std::ssize(timeline.lives);
    }
  };
  show(options.rank);
  if (lives > kMaxPageBuffers) {
    return BadInput(
        "a page holds at most {0:N} buffers and this one would have {1:N}; "
        "leave out --html, or list them with `plan --buffers`",
        kMaxPageBuffers, lives);
  }
  for (uint32_t rank = 0; rank < plan.rank_count() && lives <= kMaxPageBuffers;
       ++rank) {
    show(rank);
  }
  const bool reduced = lives > kMaxPageBuffers;
  std::erase_if(programs, [&](const auto& entry) {
    return reduced && entry.second.rank != options.rank;
  });
  std::string data;
  llvm::raw_string_ostream out(data);
  DataWriter(plan, out).Write(options, programs, reduced);
  return data;
}

std::string HashSource(llvm::StringRef text) {
  const auto digest = llvm::SHA256::hash(llvm::arrayRefFromStringRef(text));
  return "'sha256-" + llvm::encodeBase64(digest) + "'";
}

// Inside a <script>, only "<" can begin markup, and in JSON it occurs only in
// strings. The line separators would trip tools that take the data for code.
std::string EscapeForScript(const std::string& json) {
  const std::string text = ReplaceAll(json, "<", "\\u003c");
  return ReplaceAll(ReplaceAll(text, "\u2028", "\\u2028"), "\u2029", "\\u2029");
}

}  // namespace

llvm::Error WritePage(const Plan& plan, const PageOptions& options,
                      llvm::raw_ostream& out) {
  MEMPLAN_ASSIGN_OR_RETURN(const std::string data, PageData(plan, options));
  // Allows no request, and no script or style but our own.
  const std::string policy = Format(
      "default-src 'none'; script-src {0}; style-src {1}; img-src data:; "
      "base-uri 'none'; form-action 'none'",
      HashSource(kPageScript), HashSource(kPageStyle));
  // In the markup's order. What is filled in is never searched for a slot.
  const std::pair<const char*, std::string> slots[] = {
      {"{{policy}}", policy},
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
