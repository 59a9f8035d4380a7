#include "planner/hosts/tflite_micro/rewrite/order.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/hosts/tflite_micro/greedy_planner.h"
#include "planner/transform/schedule/task_order.h"
#include "schema/limits.h"

namespace memplan::tflite {
namespace {

// Operators by their numbers in the file.
using OperatorOrder = std::vector<uint32_t>;

bool MayHaveEffects(const Model& model, const OperatorInfo& op) {
  // The last stands for the builtins that are newer than our list.
  constexpr std::string_view kPrefixes[] = {
      "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "HASHTABLE",
      "RANDOM_",    "MULTINOMIAL",   "DELEGATE",        "BUILTIN_"};
  return op.custom || !op.callees.empty() ||
         llvm::any_of(
             kPrefixes,
             [&](auto prefix) { return op.name.starts_with(prefix); }) ||
         llvm::any_of(op.inputs, [&](const auto& input) {
           return input && model.tensors[*input].home == Home::kVariable;
         });
}

// One for each operator, with a value for each tensor.
std::vector<Task> TasksOf(const Model& model) {
  const SubgraphInfo& main = model.subgraphs[0];
  struct Value {
    std::optional<uint32_t> writer;
    // Since that write.
    std::vector<uint32_t> readers;
    std::optional<uint32_t> last_user;
    bool is_output = false;
  };
  std::vector<Value> values(main.end);
  for (const TensorIndex port : main.outputs) values[port].is_output = true;
  std::vector<Task> tasks(main.operators.size());
  std::optional<uint32_t> last_effect;
  for (uint32_t id = 0; id < tasks.size(); ++id) {
    const OperatorInfo& op = main.operators[id];
    Task& task = tasks[id];
    auto& before = task.predecessors;
    const auto use = [&](TensorIndex index, bool writes) {
      Value& value = values[index];
      const TensorInfo& tensor = model.tensors[index];
      if (tensor.home == Home::kHead && value.last_user != id) {
        const int64_t bytes = RoundUp(tensor.bytes, kHostAlignment);
        if (writes && !value.last_user) task.allocated_bytes += bytes;
        if (!value.is_output) task.holds.push_back({index, bytes});
      }
      value.last_user = id;
      if (value.writer) before.push_back(*value.writer);
      if (writes) {
        llvm::append_range(before, std::exchange(value.readers, {}));
        value.writer = id;
      } else {
        value.readers.push_back(id);
      }
    };
    for (const auto& input : op.inputs) {
      if (input) use(*input, /*writes=*/false);
    }
    for (const TensorIndex output : op.outputs) use(output, /*writes=*/true);
    if (MayHaveEffects(model, op)) {
      before.push_back(last_effect.value_or(id));
      last_effect = id;
    }
    std::ranges::sort(before);
    before.erase(std::unique(before.begin(), before.end()), before.end());
    if (!before.empty() && before.back() == id) before.pop_back();
    for (const uint32_t other : before) tasks[other].successors.push_back(id);
  }
  return tasks;
}

// The file's order, but the first reader of a tensor brings with it the others
// that can run by then.
OperatorOrder ReadersTogether(const Model& model,
                              const std::vector<Task>& tasks) {
  const SubgraphInfo& main = model.subgraphs[0];
  std::vector<OperatorOrder> readers(main.end);
  std::vector<size_t> awaited;
  for (uint32_t id = 0; id < tasks.size(); ++id) {
    awaited.push_back(tasks[id].predecessors.size());
    for (const auto& input : main.operators[id].inputs) {
      if (input && model.tensors[*input].home == Home::kHead) {
        readers[*input].push_back(id);
      }
    }
  }
  OperatorOrder order;
  std::vector<bool> placed(tasks.size());
  const auto place = [&](uint32_t id) {
    if (placed[id] || awaited[id] > 0) return;
    placed[id] = true;
    order.push_back(id);
    for (const uint32_t next : tasks[id].successors) --awaited[next];
  };
  for (uint32_t id = 0; id < tasks.size(); ++id) {
    place(id);
    for (const auto& input : main.operators[id].inputs) {
      if (input) llvm::for_each(std::exchange(readers[*input], {}), place);
    }
  }
  return order;
}

}  // namespace

std::vector<Draft> OtherOrders(const Model& model) {
  const std::vector<Task> tasks = TasksOf(model);
  if (tasks.empty()) return {};
  TaskOrder lowest(tasks, model.subgraphs[0].end);
  LowerPeaks(lowest);
  std::vector<OperatorOrder> orders = {lowest.ids(),
                                       ReadersTogether(model, tasks)};
  if (orders[0] == orders[1]) orders.pop_back();

  const Draft given = DraftOf(model);
  std::vector<Draft> drafts;
  for (const OperatorOrder& order : orders) {
    if (std::ranges::is_sorted(order)) continue;
    Draft& draft = drafts.emplace_back();
    for (const uint32_t id : order) {
      draft.operators.push_back(given.operators[id]);
    }
  }
  return drafts;
}

}  // namespace memplan::tflite
