#include "planner/emit/rounds.h"

#include <algorithm>
#include <set>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringRef.h"

namespace memplan {
namespace {

// A storage's version where it is first named before, within and after the
// stretch.
struct FirstVersions {
  std::optional<uint32_t> before;
  std::optional<uint32_t> within;
  std::optional<uint32_t> after;
  bool written_within = false;
};

std::string NameInRound(llvm::StringRef name, int64_t added) {
  auto [stem, rest] = name.rsplit('@');
  int64_t number = 0;
  if (rest.consumeInteger(10, number)) return name.str();
  return stem.str() + "@" + std::to_string(number + added) + rest.str();
}

}  // namespace

Rounds::Rounds(const Graph& graph, const Repeat& repeat)
    : graph_(graph),
      nodes_(graph.entry_points[0].nodes),
      repeat_(repeat),
      version_steps_(graph.storages.size()) {
  FindStorages();
  FindEvents();
  CheckTerms();
}

void Rounds::FindStorages() {
  std::vector<FirstVersions> firsts(graph_.storages.size());
  const auto note = [&](const Operand& operand, auto part) {
    if (!operand.present()) return;
    FirstVersions& first = firsts[Index(operand.tensor.storage)];
    if (!(first.*part)) first.*part = operand.version;
    first.written_within |=
        part == &FirstVersions::within && Writes(operand.access);
  };
  const EntryPoint& entry = graph_.entry_points[0];
  for (const Port& port : entry.inputs) {
    note(port.operand, &FirstVersions::before);
  }
  for (size_t i = 0; i < nodes_.size(); ++i) {
    auto part = &FirstVersions::before;
    if (i >= repeat_.begin) part = &FirstVersions::within;
    if (i >= repeat_.end) part = &FirstVersions::after;
    for (const Operand& operand : nodes_[i].operands) note(operand, part);
  }
  for (const Port& port : entry.outputs) {
    note(port.operand, &FirstVersions::after);
  }

  for (uint32_t id = 0; id < firsts.size(); ++id) {
    const auto& [before, within, after, written] = firsts[id];
    if (!within) continue;
    if (graph_.storages[id].space != Space::kArena) {
      follow_on_ &= !written;
    } else if (before && after) {
      version_steps_[id] = *after - *within;
    } else if (before || after) {
      follow_on_ = false;
    } else {
      storage_places_[id] = own_storages_.size();
      own_storages_.push_back(StorageId{id});
    }
  }
}

// No wait may cross a mark.
void Rounds::FindEvents() {
  for (size_t i = 0; i < nodes_.size(); ++i) {
    const uint32_t event = nodes_[i].attributes.event;
    const bool within = i >= repeat_.begin && i < repeat_.end;
    if (nodes_[i].op == Op::kRecord) {
      event_count_ = std::max(event_count_, event + 1);
      if (within) event_places_.try_emplace(event, event_places_.size());
    } else if (nodes_[i].op == Op::kWait) {
      follow_on_ &= within == (event_places_.count(event) > 0);
    }
  }
}

// A value that is computed again across a mark would be another round's.
void Rounds::CheckTerms() {
  std::set<StorageId> moving;
  std::set<StorageId> resting;
  for (size_t i = 0; i < nodes_.size(); ++i) {
    const bool within = i >= repeat_.begin && i < repeat_.end;
    for (const Operand& operand : nodes_[i].operands) {
      if (!operand.present()) continue;
      const bool moves = std::ranges::count(operand.tensor.terms, repeat_.round,
                                            &Term::variable) > 0;
      follow_on_ &= within || !moves;
      if (within) (moves ? moving : resting).insert(operand.tensor.storage);
    }
  }
  for (const StorageId id : moving) follow_on_ &= !resting.contains(id);
}

void Rounds::ForEachCopy(
    llvm::function_ref<void(StorageId, const std::string&)> visit) const {
  for (int64_t round = 1; round < repeat_.rounds; ++round) {
    for (const StorageId id : own_storages_) {
      visit(id,
            NameInRound(graph_.storage(id).name, round * repeat_.name_step));
    }
  }
}

void Rounds::MoveToRound(Node& node, int64_t round) const {
  if (round > 0 && IsEvent(node.op)) {
    uint32_t& event = node.attributes.event;
    event = event_count_ + (round - 1) * event_places_.size() +
            event_places_.lookup(event);
  }
  for (Operand& operand : node.operands) {
    if (!operand.present()) continue;
    Tensor& x = operand.tensor;
    const auto moves = [&](const Term& term) {
      return term.variable == repeat_.round;
    };
    for (const Term& term : x.terms) {
      if (moves(term)) x.offset += round * term.stride;
    }
    llvm::erase_if(x.terms, moves);
    operand.version += round * version_steps_[Index(x.storage)];
    const auto place = storage_places_.find(Index(x.storage));
    if (round > 0 && place != storage_places_.end()) {
      x.storage = static_cast<StorageId>(graph_.storages.size() +
                                         (round - 1) * own_storages_.size() +
                                         place->second);
    }
  }
}

void Rounds::ForEachRun(
    llvm::function_ref<void(const std::vector<Node>&)> visit) const {
  const auto begin =
      std::next(nodes_.begin(), static_cast<int64_t>(repeat_.begin));
  const auto end = std::next(nodes_.begin(), static_cast<int64_t>(repeat_.end));
  std::vector<Node> run(nodes_.begin(), begin);
  visit(run);
  const auto start_at_mark = [&](auto first, auto last) {
    run.assign(first, last);
    run[0].attributes = {.event = first->attributes.event};
  };
  for (int64_t round = 0; round < repeat_.rounds; ++round) {
    start_at_mark(begin, end);
    for (Node& node : run) MoveToRound(node, round);
    visit(run);
  }
  start_at_mark(end, nodes_.end());
  for (Node& node : run) {
    for (Operand& operand : node.operands) operand = AfterAll(operand);
  }
  visit(run);
}

Operand Rounds::AfterAll(Operand operand) const {
  if (operand.present()) {
    operand.version +=
        (repeat_.rounds - 1) * version_steps_[Index(operand.tensor.storage)];
  }
  return operand;
}

}  // namespace memplan
