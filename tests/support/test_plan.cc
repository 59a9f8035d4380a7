#include "tests/support/test_plan.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace memplan {
namespace {

void MustSucceed(llvm::Error error) {
  llvm::ExitOnError("unexpected error: ")(std::move(error));
}

}  // namespace

Array ToArray(const Floats& values, const Dims& shape) {
  const auto bytes = std::as_bytes(std::span(values));
  return {
      DType::kF32, {shape.begin(), shape.end()}, {bytes.begin(), bytes.end()}};
}

Floats ToFloats(const Array& array) {
  Floats values(array.bytes.size() / sizeof(float));
  std::ranges::copy(array.bytes, reinterpret_cast<std::byte*>(values.data()));
  return values;
}

TestPlan::TestPlan(Graph graph, const PlanOptions& options)
    : TestPlan(Job{{Normalize(std::move(graph))}, std::vector<Rank>(1)},
               options) {}

TestPlan::TestPlan(const Job& job, PlanOptions options) {
  options.with_weights = true;
  const Planned planned = Must(PlanJob(job, options));
  bytes_ = *planned.bytes;
  MustSucceed(ToError(Plan::Load(bytes_, plan_)));
  llvm::raw_string_ostream out(weights_file_);
  MustSucceed(planned.weights.Write(out));
}

Status TestPlan::Edit(const std::function<void(fb::ProgramT&)>& edit) {
  fb::PlanT copy;
  plan_.root().UnPackTo(&copy);
  edit(*copy.programs[0]);
  bytes_ = Serialize(copy);
  return Plan::Load(bytes_, plan_);
}

void TestPlan::MoveOnto(const std::string& buffer, const std::string& target) {
  const uint32_t moved = BufferNamed(buffer);
  const int64_t offset = plan_.program(0).buffers[BufferNamed(target)].offset();
  MustSucceed(ToError(Edit([&](fb::ProgramT& program) {
    const fb::Buffer old = program.buffers[moved];
    program.buffers[moved] = {offset, old.size(), old.name(), old.pool(),
                              old.space()};
    program.pools[0]->size =
        std::max(program.pools[0]->size, offset + old.size());
  })));
}

uint32_t TestPlan::BufferNamed(const std::string& name) const {
  const auto buffers = plan_.program(0).buffers;
  const auto found = std::ranges::find(buffers, name, [&](const fb::Buffer& b) {
    return plan_.string(b.name());
  });
  if (found == buffers.end())
    llvm::report_fatal_error("no buffer has that name");
  return static_cast<uint32_t>(found - buffers.begin());
}

SessionOptions TestPlan::Complete(SessionOptions options) const {
  MustSucceed(ToError(plan_.FindWeights(std::as_bytes(std::span(weights_file_)),
                                        options.weights)));
  return options;
}

std::unique_ptr<Session> TestPlan::Load(const SessionOptions& options) const {
  return Must(Session::Load(plan_, Complete(options)));
}

Profile TestPlan::Measure(const std::vector<Array>& inputs) const {
  return Must(MeasurePlan(plan_, Complete({}), inputs));
}

std::vector<Floats> Invoke(Session& session, const std::vector<Array>& inputs) {
  MustSucceed(session.SetInputs(inputs));
  MustSucceed(ToError(session.Run(), &session.names()));
  std::vector<Floats> outputs;
  for (const auto& output : Must(session.ReadOutputs()))
    outputs.push_back(ToFloats(*output));
  return outputs;
}

}  // namespace memplan
