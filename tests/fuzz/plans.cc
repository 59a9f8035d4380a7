// Loads a plan, reports on it and runs it, whether or not it verifies.

#include <algorithm>
#include <cstring>
#include <deque>
#include <new>
#include <vector>

#include "llvm/Support/Compiler.h"
#include "planner/driver/option_table.h"
#include "planner/emit/c_header.h"
#include "profiler/gate/baseline.h"
#include "profiler/html/page.h"
#include "profiler/report/inspection.h"
#include "profiler/report/json.h"
#include "profiler/verify/verify.h"
#include "runtime/core/executor.h"
#include "runtime/cpu/cpu_backend.h"
#include "runtime/session/interface.h"
#include "schema/support/digest.h"
#include "tests/fuzz/mutators/mutators.h"
#include "tests/fuzz/targets.h"

namespace memplan::fuzz {
namespace {

// A valid plan may ask for any amount of memory and time. These keep runs
// short.
constexpr int64_t kMaxRunBytes = 4 << 20;
constexpr double kMaxOperandElements = 1 << 14;
constexpr double kMaxRunElements = 1 << 19;
constexpr double kMaxIterations = 1 << 12;
constexpr Status kTooMuchWork = {Code::kBadArgument, "too much work"};

// Regions of exactly the size asked for. While a step runs, ASan lets it touch
// only its operands' extents and the workspace, since a plan could put any
// operand at the edge of a region.
class FencedMemory final : public Observer {
 public:
  explicit FencedMemory(Random& random) : random_(&random) {}
  FencedMemory(const FencedMemory&) = delete;
  FencedMemory& operator=(const FencedMemory&) = delete;
  ~FencedMemory() override {
    for (const Region& region : regions_) {
      operator delete(region.bytes.data(), kAlignment);
    }
  }

  // Empty once the regions are too large, which Bind then refuses.
  std::span<std::byte> Add(int64_t size, bool fenced = true) {
    if (size > bytes_left_) return {};
    bytes_left_ -= size;
    const std::span bytes(
        static_cast<std::byte*>(operator new(size, kAlignment)), size);
    std::memset(bytes.data(), 0, size);
    __asan_poison_memory_region(bytes.data(), fenced ? size : 0);
    regions_.push_back({bytes, fenced});
    return bytes;
  }

  Status Before(const Call& call) noexcept override {
    for (const TensorRef& operand : call.operands) {
      double elements = 1;
      for (const int64_t extent : operand.shape) {
        elements *= static_cast<double>(std::max<int64_t>(extent, 1));
      }
      elements_left_ -= elements;
      // An empty operand's other extents are a kernel's to ignore.
      if (elements > kMaxOperandElements && operand.data != nullptr) {
        return kTooMuchWork;
      }
    }
    if (elements_left_ < 0) return kTooMuchWork;
    for (const TensorRef& operand : call.operands) Open(operand);
    return {};
  }

  Status After(const Call& /*call*/) noexcept override {
    for (const Region& region : regions_) {
      if (!region.fenced) continue;
      __asan_poison_memory_region(region.bytes.data(), region.bytes.size());
    }
    return {};
  }

 private:
  static constexpr std::align_val_t kAlignment{kWorkspaceAlignment};

  struct Region {
    std::span<std::byte> bytes;
    bool fenced = false;
  };

  // Whatever a step reads may be anything, so each gets new values: mostly
  // small ones, which pass for indices.
  void Open(const TensorRef& operand) {
    if (operand.data == nullptr) return;
    const ByteRange extent = ExtentFromData(operand);
    std::byte* const begin = operand.data + extent.begin;
    const bool inside = std::ranges::any_of(regions_, [&](const Region& each) {
      return begin >= each.bytes.data() &&
             begin + extent.size() <= each.bytes.data() + each.bytes.size();
    });
    if (!inside) std::abort();
    __asan_unpoison_memory_region(begin, extent.size());
    const int64_t width = std::min<int64_t>(ElementBytes(operand.dtype), 8);
    const int64_t count = extent.size() / width;
    Random& random = *random_;
    for (unsigned left = random() % 4; left > 0; --left) {
      const int64_t value =
          random() % 4 == 0 ? ChangeNumber(1, random) : random() % 2;
      std::memcpy(begin + random() % count * width, &value, width);
    }
  }

  Random* random_;
  std::vector<Region> regions_;
  int64_t bytes_left_ = kMaxRunBytes;
  double elements_left_ = kMaxRunElements;
};

// Lets one rank run alone.
class SilentTransport final : public Transport {
 public:
  Status Start(const Call& /*call*/) noexcept override { return {}; }
  Status Finish(Status status) noexcept override { return status; }
};

// Goes on after a step that refuses its data, such as an index out of range.
class PatientBackend final : public Backend {
 public:
  Status Reserve(const ProgramCounts& counts) override {
    return cpu_->Reserve(counts);
  }
  Status Prepare(const Call& call) override { return cpu_->Prepare(call); }
  int64_t workspace_bytes() const override { return cpu_->workspace_bytes(); }
  Status BindWorkspace(std::span<std::byte> workspace) override {
    return cpu_->BindWorkspace(workspace);
  }
  Status Launch(const Call& call) noexcept override {
    (void)cpu_->Launch(call);
    return {};
  }

 private:
  std::unique_ptr<Backend> cpu_ = MakeCpuBackend(1);
};

bool LoopsAreShort(const Program& program) {
  double iterations = 1;
  for (const fb::Variable& variable : program.variables) {
    if (variable.kind() != fb::VariableKind::kLoopIndex) continue;
    iterations *= static_cast<double>(variable.count());
  }
  return iterations <= kMaxIterations;
}

void RunRank(const Plan& plan, uint32_t rank, Random& random) {
  PatientBackend backend;
  SilentTransport transport;
  StandaloneExecutor executor(plan, rank, backend, &transport);
  const Program& program = executor.program();
  if (!executor.Prepare().ok() || !LoopsAreShort(program)) return;

  FencedMemory fenced(random);
  std::vector<std::span<std::byte>> pools;
  for (const fb::Pool* pool : *program.table->pools()) {
    pools.push_back(fenced.Add(pool->size()));
  }
  std::vector<std::span<std::byte>> external;
  for (const fb::Buffer& buffer : program.buffers) {
    if (buffer.space() != Space::kCaller) continue;
    external.resize(std::max<size_t>(external.size(), buffer.pool() + 1));
    external[buffer.pool()] = fenced.Add(buffer.size());
  }
  const Memory memory = {
      .pools = pools,
      .weights = fenced.Add(plan.WeightsRange(rank).size()),
      .state = fenced.Add(program.table->state_bytes()),
      .workspace = fenced.Add(backend.workspace_bytes(), /*fenced=*/false),
      .external = external};
  if (!executor.Bind(memory).ok()) return;
  for (uint32_t i = 0; i < program.variables.size(); ++i) {
    (void)executor.SetScalar(i, program.variables[i].count() - 1);
  }
  for (uint32_t i = 0; i < program.table->entry_points()->size(); ++i) {
    (void)executor.Run(i, &fenced);
  }
}

}  // namespace

void ReportOn(const Plan& plan) {
  const Summary summary = Summarize(plan);
  llvm::json::Object report = OptionsJson(plan);
  const JsonRows ranks = AddSummaryJson(plan, summary, report);
  report["ranks"] = ranks.All();
  const Inspection inspection =
      InspectRank(plan, summary.ranks[summary.peak_rank]);
  AddInspectionJson(inspection, report);
  PrintInspection(plan, summary, inspection, /*colour=*/false, llvm::nulls());
}

extern "C" int FuzzPlan(const uint8_t* data, size_t size) {
  Plan plan;
  if (!Plan::Load(BytesOf(data, size), plan).ok()) return 0;
  Random random(XXH3_64bits(data, size));
  RunRank(plan, random() % plan.rank_count(), random);
  // The tools take several times as long as the runtime.
  if (random() % 4 != 0) return 0;
  Verify(plan);
  ReportOn(plan);
  WriteBaselineJson(CaptureBaseline(plan, OptionsJson(plan)), llvm::nulls());
  llvm::consumeError(WritePage(plan, {}, llvm::nulls()));
  llvm::consumeError(WriteCHeader(plan, "plan.h", llvm::nulls()));
  for (const std::string& name : EntryPointNames(plan)) {
    llvm::Expected<Interface> interface = DescribeEntryPoint(plan, name);
    Accepted(interface);
  }
  std::span<const std::byte> weights;
  (void)plan.FindWeights(BytesOf(data, size), weights);
  return 0;
}

extern "C" size_t MutatePlan(uint8_t* data, size_t size, size_t max_size,
                             unsigned seed) {
  flatbuffers::Verifier verifier(data, size);
  return MutateFlatBuffer({data, size, max_size, seed}, "schema/plan.fbs",
                          fb::VerifyPlanBuffer(verifier));
}

}  // namespace memplan::fuzz
