// A plan that a test can edit, verify, run and measure.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "planner/driver/planner.h"
#include "profiler/measure/profile.h"

namespace memplan {

using Floats = std::vector<float>;

Array ToArray(const Floats& values, const Dims& shape);
Floats ToFloats(const Array& array);

// Aborts with the message on an error.
template <typename T>
T Must(llvm::Expected<T> result) {
  return llvm::ExitOnError("unexpected error: ")(std::move(result));
}

class TestPlan {
 public:
  // Normalises the graph first.
  explicit TestPlan(Graph graph, const PlanOptions& options = {});
  // Takes the job as it is.
  TestPlan(const Job& job, PlanOptions options);

  // Changes the first program, and loads the plan again.
  Status Edit(const std::function<void(fb::ProgramT&)>& edit);
  // Gives `buffer` the offset of `target`, and the arena room for that.
  void MoveOnto(const std::string& buffer, const std::string& target);

  const Plan& plan() const { return plan_; }
  const std::vector<std::byte>& bytes() const { return bytes_; }
  const std::string& weights_file() const { return weights_file_; }
  const fb::Program& table() const { return *plan_.program(0).table; }
  int64_t arena_bytes() const { return table().pools()->Get(0)->size(); }
  uint32_t BufferNamed(const std::string& name) const;

  // With the weights filled in.
  SessionOptions Complete(SessionOptions options) const;
  std::unique_ptr<Session> Load(const SessionOptions& options = {}) const;
  Profile Measure(const std::vector<Array>& inputs) const;

 private:
  std::vector<std::byte> bytes_;
  Plan plan_;
  std::string weights_file_;
};

// One call. Every output must be f32.
std::vector<Floats> Invoke(Session& session, const std::vector<Array>& inputs);

}  // namespace memplan
