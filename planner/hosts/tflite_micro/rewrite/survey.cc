#include "planner/hosts/tflite_micro/rewrite/survey.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "planner/hosts/tflite_micro/greedy_planner.h"
#include "planner/hosts/tflite_micro/in_place.h"
#include "planner/hosts/tflite_micro/kernels.h"
#include "planner/hosts/tflite_micro/tensor_arena.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan::tflite {
namespace {

void CountForTarget(fb::Target target, Survey& survey) {
  const Model& model = *survey.model;
  const auto raise = [](int64_t& bytes, int64_t least) {
    bytes = std::max(bytes, least);
  };
  const auto of_new = [&](const char* name) {
    return TailBytesOf(model, {.name = name}, target);
  };
  raise(survey.tensor_tail_bytes, TailBytesOfTensor(target));
  raise(survey.slice_tail_bytes, of_new("SLICE"));
  raise(survey.pad_tail_bytes, of_new("PAD"));
  raise(survey.join_tail_bytes, of_new("CONCATENATION"));
  for (uint32_t i = 0; i < survey.facts.size(); ++i) {
    OperatorFacts& facts = survey.facts[i];
    const KernelMemory memory = MemoryOf(model, survey.op(i), target);
    const int64_t tail_bytes = TailBytesOf(model, survey.op(i), target);
    raise(facts.tail_bytes, tail_bytes);
    raise(facts.group_tail_bytes, tail_bytes - memory.channel_bytes);
    int64_t scratch_bytes = 0;
    for (const int64_t bytes : memory.scratch) {
      scratch_bytes += RoundUp(bytes, kHostAlignment);
    }
    raise(facts.scratch_bytes, scratch_bytes);
  }
}

void FindOverwrites(const Timeline& timeline, Survey& survey) {
  for (const Handover& handover : FindHandovers(*survey.model, timeline)) {
    const Tick tick = timeline.ticks[timeline.tensors[handover.result].begin];
    if (handover.lead_bytes || tick.subgraph != 0 || !tick.op) continue;
    const auto& inputs = survey.op(*tick.op).inputs;
    survey.facts[*tick.op].overwrites.push_back(
        std::ranges::find(inputs, handover.input) - inputs.begin());
  }
}

// By the host's own lifetimes, with those of the subgraphs that it enters.
llvm::Error CountLiveBytes(Survey& survey, bool in_place) {
  const Model& model = *survey.model;
  MEMPLAN_ASSIGN_OR_RETURN(const Timeline timeline, WalkModel(model));
  // By tick.
  std::vector<int64_t> born(timeline.ticks.size() + 1);
  std::vector<int64_t> live(born.size());
  for (TensorIndex i = 0; i < model.tensors.size(); ++i) {
    const auto [begin, end] = timeline.tensors[i];
    born[begin] += survey.HeadBytes(i);
    live[begin] += survey.HeadBytes(i);
    live[end] -= survey.HeadBytes(i);
  }
  std::partial_sum(live.begin(), live.end(), live.begin());
  if (in_place) FindOverwrites(timeline, survey);
  for (uint32_t i = 0; i < survey.facts.size(); ++i) {
    OperatorFacts& facts = survey.facts[i];
    const auto [begin, end] = timeline.operators[0][i];
    facts.waiting_bytes = live[begin] - born[begin];
    facts.live_bytes =
        facts.scratch_bytes +
        *std::max_element(live.begin() + begin, live.begin() + end);
    if (!facts.overwrites.empty()) {
      facts.live_bytes -= survey.HeadBytes(survey.op(i).outputs[0]);
    }
  }
  return llvm::Error::success();
}

// A filter that several operators read is not cut, since its parts would not
// replace it.
void FindRules(Survey& survey) {
  const Model& model = *survey.model;
  if (WritesATensorTwice(model)) return;
  std::map<const char*, int> filter_readers;
  for (const SubgraphInfo& subgraph : model.subgraphs) {
    for (const OperatorInfo& op : subgraph.operators) {
      if (const TensorInfo* filter = model.Input(op, 1)) {
        ++filter_readers[filter->data.data()];
      }
    }
  }
  for (uint32_t i = 0; i < survey.facts.size(); ++i) {
    const OperatorInfo& op = survey.op(i);
    OperatorFacts& facts = survey.facts[i];
    facts.rows = {RowRuleOf(model, op, 1), RowRuleOf(model, op, 2)};
    const std::optional<RowRule>& rule = facts.rows[facts.rows[0] ? 0 : 1];
    if (!rule) continue;
    const TensorInfo* filter = model.Input(op, 1);
    if (rule->kind != RowRule::Kind::kWindow || filter == nullptr ||
        filter_readers[filter->data.data()] == 1) {
      facts.channels = ChannelRuleOf(model, op);
    }
  }
}

}  // namespace

int64_t Survey::HeadBytes(TensorIndex i) const {
  return tensor(i).home == Home::kHead
             ? RoundUp(tensor(i).bytes, kHostAlignment)
             : 0;
}

int64_t Survey::WaitingAfter(uint32_t i) const {
  if (i + 1 < facts.size()) return facts[i + 1].waiting_bytes;
  int64_t bytes = 0;
  for (const TensorIndex output : model->subgraphs[0].outputs) {
    bytes += HeadBytes(output);
  }
  return bytes;
}

double CountMultiplyAdds(const Model& model) {
  double count = 0;
  for (const OperatorInfo& op : model.subgraphs[0].operators) {
    if (op.outputs.empty()) continue;
    count +=
        TapsOf(model, op) *
        static_cast<double>(ElementCount(model.tensors[op.outputs[0]].shape));
  }
  return count;
}

llvm::Expected<Survey> SurveyModel(const Model& model,
                                   std::span<const fb::Target> targets,
                                   bool in_place) {
  const SubgraphInfo& main = model.subgraphs[0];
  Survey survey{.model = &model,
                .facts = std::vector<OperatorFacts>(main.operators.size()),
                .read_until = std::vector<uint32_t>(main.end),
                .multiply_adds = CountMultiplyAdds(model)};
  for (uint32_t i = 0; i < survey.facts.size(); ++i) {
    survey.facts[i].taps = TapsOf(model, survey.op(i));
    for (const std::optional<TensorIndex>& input : survey.op(i).inputs) {
      if (input) survey.read_until[*input] = i + 1;
    }
  }
  for (const TensorIndex output : main.outputs) {
    survey.read_until[output] = survey.facts.size() + 1;
  }
  FindRules(survey);
  for (const fb::Target target : targets) CountForTarget(target, survey);
  survey.tail_bytes = main.end * survey.tensor_tail_bytes;
  for (const OperatorFacts& facts : survey.facts) {
    survey.tail_bytes += facts.tail_bytes;
  }
  MEMPLAN_RETURN_IF_ERROR(CountLiveBytes(survey, in_place));
  return survey;
}

}  // namespace memplan::tflite
