#include <algorithm>
#include <bit>
#include <map>
#include <optional>
#include <set>
#include <string_view>

#include "profiler/verify/checks.h"
#include "runtime/session/names.h"
#include "schema/limits.h"

namespace memplan {
namespace {

// What partners must agree on. Of a collective, the size is that of its input.
struct Payload {
  int64_t elements = 0;
  DType dtype = DType::kF32;
  Op op = Op::kExchange;
  Reduction reduction = Reduction::kSum;

  bool operator==(const Payload&) const = default;
};

struct Message {
  Payload payload;
  // How many places further on the partner is; 0 in a collective.
  uint32_t peer = 0;
  bool sends = false;
};

// A step that communicates. A collective has one message, an exchange one for
// each message.
struct Transfer {
  uint32_t step = 0;
  uint32_t communicator = 0;
  uint32_t first_message = 0;
  uint8_t messages = 0;
  bool collective = false;
};

// One entry point of one program.
struct TransferList {
  std::vector<Transfer> transfers;
  std::vector<Message> messages;
};

TransferList ListTransfers(const Program& program,
                           const fb::EntryPoint& entry) {
  TransferList list;
  const uint32_t begin = entry.steps()->begin();
  for (uint32_t i = begin; i < begin + entry.steps()->count(); ++i) {
    const fb::Step& step = program.steps[i];
    if (!Communicates(step.op())) continue;
    const fb::Attributes& attributes = program.AttributesOf(step);
    const bool collective = step.op() != Op::kExchange;
    auto operands = program.OperandsOf(step);
    if (collective) operands = operands.first(1);
    if (operands.empty()) continue;
    list.transfers.push_back({i, attributes.communicator(),
                              static_cast<uint32_t>(list.messages.size()),
                              static_cast<uint8_t>(operands.size()),
                              collective});
    for (uint32_t k = 0; k < operands.size(); ++k) {
      const OperandLayout layout = program.LayoutOf(operands[k]);
      Message message{{ElementCount(layout.shape), layout.dtype, step.op()}};
      if (!collective) {
        message.peer = static_cast<uint32_t>(attributes.peers()->Get(k));
        message.sends = layout.access == Access::kRead;
      } else if (step.op() != Op::kAllGather && step.op() != Op::kAllToAll) {
        message.payload.reduction = attributes.reduction();
      }
      list.messages.push_back(message);
    }
  }
  return list;
}

std::string DescribePayload(const Payload& payload) {
  const std::string amount =
      Format("{0} {1} elements", payload.elements, DTypeName(payload.dtype));
  if (payload.op == Op::kExchange) return amount;
  if (payload.op == Op::kAllGather) return "an all-gather of " + amount;
  if (payload.op == Op::kAllToAll) return "an all-to-all of " + amount;
  return Format(
      "{0} ({1}) of {2}",
      payload.op == Op::kAllReduce ? "an all-reduce" : "a reduce-scatter",
      llvm::StringRef(fb::EnumNameReduction(payload.reduction) + 1).lower(),
      amount);
}

// Runs the ranks' transfers against one another until all end or none can move.
class DeadlockCheck {
 public:
  DeadlockCheck(const Plan& plan, const RanksByProgram& ranks_by_program,
                std::span<const TransferList> lists, Findings& findings)
      : plan_(plan),
        findings_(findings),
        ranks_(plan.rank_count()),
        rendezvous_(plan.root().groups()->size()) {
    for (size_t program = 0; program < ranks_by_program.size(); ++program) {
      const TransferList& list = lists[program];
      for (const RankContext& rank : ranks_by_program[program]) {
        ranks_[rank.rank] = {list.transfers.data(),
                             list.transfers.data() + list.transfers.size(),
                             list.messages.data(), rank.memberships.data(),
                             &list};
      }
    }
  }

  void Run() {
    for (uint32_t rank = plan_.rank_count(); rank-- > 0;) {
      ready_.push_back(rank);
    }
    while (!ready_.empty()) {
      const uint32_t rank = ready_.back();
      ready_.pop_back();
      const RankState& state = ranks_[rank];
      if (state.at == state.end) continue;
      // What follows a disagreement would only repeat it.
      if (!(state.at->collective ? Join(rank) : Post(rank))) return;
    }
    const auto stuck = std::ranges::find_if(
        ranks_, [](const RankState& state) { return state.at != state.end; });
    if (stuck != ranks_.end()) {
      ExplainHang(static_cast<uint32_t>(stuck - ranks_.begin()));
    }
  }

 private:
  static_assert(kMaxOperands <= 32,
                "RankState::open has a bit for each message");

  struct RankState {
    const Transfer* at = nullptr;
    const Transfer* end = nullptr;
    const Message* messages = nullptr;
    const Membership* memberships = nullptr;
    const TransferList* list = nullptr;
    // The messages that it waits in; 0 until it has reached `at`.
    uint32_t open = 0;

    const Membership& membership() const {
      return memberships[at->communicator];
    }
    const Message& message(int index) const {
      return messages[at->first_message + index];
    }
  };

  // The collective that a group's members are arriving at.
  struct Rendezvous {
    uint32_t arrived = 0;
    uint32_t first = 0;
  };

  static uint32_t PartnerOf(const Membership& membership,
                            const Message& message) {
    const size_t place = membership.member + message.peer;
    const size_t size = membership.members.size();
    return membership.members[place < size ? place : place - size];
  }

  void Release(uint32_t rank) {
    ranks_[rank].open = 0;
    ++ranks_[rank].at;
    ready_.push_back(rank);
  }

  bool Join(uint32_t rank) {
    RankState& state = ranks_[rank];
    const Membership& membership = state.membership();
    Rendezvous& rendezvous = rendezvous_[membership.group];
    if (rendezvous.arrived++ == 0) rendezvous.first = rank;
    const Payload& agreed = ranks_[rendezvous.first].message(0).payload;
    if (state.message(0).payload != agreed) {
      findings_.Add("{0} is {1}, but {2}, which it meets in {3}, is {4}",
                    Where(rendezvous.first), DescribePayload(agreed),
                    Where(rank), GroupName(rank),
                    DescribePayload(state.message(0).payload));
      return false;
    }
    state.open = 1;
    if (rendezvous.arrived < membership.members.size()) return true;
    rendezvous.arrived = 0;
    for (const uint32_t member : membership.members) Release(member);
    return true;
  }

  // The first message in which `partner` waits for this one.
  static std::optional<int> Counterpart(const RankState& partner,
                                        const Membership& membership,
                                        const Message& message) {
    if (partner.open == 0 || partner.membership().group != membership.group) {
      return std::nullopt;
    }
    for (uint32_t rest = partner.open; rest != 0; rest &= rest - 1) {
      const int index = std::countr_zero(rest);
      const Message& other = partner.message(index);
      if (other.sends != message.sends &&
          other.peer + message.peer == membership.members.size()) {
        return index;
      }
    }
    return std::nullopt;
  }

  bool Post(uint32_t rank) {
    RankState& state = ranks_[rank];
    const Membership& membership = state.membership();
    uint32_t open = 0;
    for (int i = 0; i < state.at->messages; ++i) {
      const Message& message = state.message(i);
      const uint32_t other = PartnerOf(membership, message);
      RankState& partner = ranks_[other];
      const std::optional<int> match =
          Counterpart(partner, membership, message);
      if (!match) {
        open |= uint32_t{1} << i;
        continue;
      }
      if (const Message& theirs = partner.message(*match);
          theirs.payload != message.payload) {
        findings_.Add(
            "{0} sends {1}, but {2} receives {3}",
            Where(message.sends ? rank : other),
            DescribePayload((message.sends ? message : theirs).payload),
            Where(message.sends ? other : rank),
            DescribePayload((message.sends ? theirs : message).payload));
        return false;
      }
      partner.open &= ~(uint32_t{1} << *match);
      if (partner.open == 0) Release(other);
    }
    state.open = open;
    if (open == 0) Release(rank);
    return true;
  }

  const Message& FirstOpenMessage(uint32_t rank) const {
    return ranks_[rank].message(std::countr_zero(ranks_[rank].open));
  }

  // A rank without which this one cannot go on.
  uint32_t Awaited(uint32_t rank) const {
    const RankState& state = ranks_[rank];
    const Membership& membership = state.membership();
    if (!state.at->collective)
      return PartnerOf(membership, FirstOpenMessage(rank));
    return *std::ranges::find_if(membership.members, [&](uint32_t member) {
      const RankState& other = ranks_[member];
      return other.open == 0 || !other.at->collective ||
             other.membership().group != membership.group;
    });
  }

  // Over the whole entry point. Collectives have peer 0 and do not send.
  int64_t CountMessages(uint32_t rank, uint32_t group, size_t peer,
                        bool sends) const {
    const RankState& state = ranks_[rank];
    int64_t count = 0;
    for (const Transfer& transfer : state.list->transfers) {
      if (state.memberships[transfer.communicator].group != group) continue;
      count += std::ranges::count_if(
          std::span(state.messages + transfer.first_message, transfer.messages),
          [&](const Message& x) { return x.peer == peer && x.sends == sends; });
    }
    return count;
  }

  // Adds a finding if the two would not pair up in any order.
  bool ExplainShortage(uint32_t rank, uint32_t other) {
    const Membership& membership = ranks_[rank].membership();
    const Message& message = FirstOpenMessage(rank);
    const bool collective = ranks_[rank].at->collective;
    const int64_t mine =
        CountMessages(rank, membership.group, message.peer, message.sends);
    const int64_t theirs =
        collective ? CountMessages(other, membership.group, 0, false)
                   : CountMessages(other, membership.group,
                                   membership.members.size() - message.peer,
                                   !message.sends);
    if (mine == theirs) return false;
    const char* const verb = message.sends ? "send" : "receive";
    const char* const answer = message.sends ? "receive" : "send";
    findings_.Add(
        "{0} waits for {1}: in {2}, rank {3} has {4} {5}{6} and rank {7} has "
        "{8} {9}{10} to match",
        Where(rank), Where(other), GroupName(rank), rank, mine,
        collective ? "collective" : verb, mine == 1 ? "" : "s", other, theirs,
        collective ? "collective" : answer, theirs == 1 ? "" : "s");
    return true;
  }

  // Follows the waits until they reach a rank that is done, or come round.
  void ExplainHang(uint32_t rank) {
    std::vector<uint32_t> chain;
    std::vector<bool> visited(ranks_.size());
    while (!visited[rank]) {
      visited[rank] = true;
      chain.push_back(rank);
      const uint32_t other = Awaited(rank);
      if (ExplainShortage(rank, other)) return;
      rank = other;
    }
    chain.erase(chain.begin(), std::ranges::find(chain, rank));
    constexpr size_t kMaxShown = 16;
    std::string cycle;
    for (size_t i = 0; i < std::min(chain.size(), kMaxShown); ++i) {
      cycle +=
          Where(chain[i]) + (i == 0 ? " waits for " : ", which waits for ");
    }
    if (chain.size() > kMaxShown) {
      cycle += Format("{0} more in turn, the last of them for ",
                      chain.size() - kMaxShown);
    }
    findings_.Add("the waits are circular: {0}rank {1}", cycle, rank);
  }

  Names NamesOf(uint32_t rank) const {
    return {plan_, plan_.ProgramOfRank(rank)};
  }

  std::string Where(uint32_t rank) const {
    const RankState& state = ranks_[rank];
    if (state.at != state.end) {
      return Format("rank {0} at {1}", rank,
                    NamesOf(rank).Step(state.at->step));
    }
    if (state.list->transfers.empty()) {
      return Format("rank {0}, which never communicates", rank);
    }
    return Format("rank {0}, whose last transfer is {1}", rank,
                  NamesOf(rank).Step(state.list->transfers.back().step));
  }

  std::string GroupName(uint32_t rank) const {
    const RankState& state = ranks_[rank];
    const fb::Communicator& communicator =
        plan_.ProgramOfRank(rank).communicators[state.at->communicator];
    return Format("group {0} ('{1}')", state.membership().group,
                  NamesOf(rank).Text(communicator.name()));
  }

  const Plan& plan_;
  Findings& findings_;
  std::vector<RankState> ranks_;
  std::vector<Rendezvous> rendezvous_;
  // Ranks that have yet to reach their `at`.
  std::vector<uint32_t> ready_;
};

// A member that does not list its group would never join its communicator.
bool MembersListTheirGroups(const Plan& plan, Findings& findings) {
  const auto groups_of = [&](uint32_t rank) {
    return AsSpan(plan.root().ranks()->Get(rank)->groups());
  };
  bool all = true;
  std::vector<bool> seen(plan.root().groups()->size());
  for (uint32_t rank = 0; rank < plan.rank_count(); ++rank) {
    const auto groups = groups_of(rank);
    for (uint32_t i = 0; i < groups.size(); ++i) {
      if (seen[groups[i]]) continue;
      seen[groups[i]] = true;
      for (const uint32_t member : plan.Members(rank, i)) {
        if (std::ranges::count(groups_of(member), groups[i]) > 0) continue;
        findings.Add(
            "rank {0} lists group {1}, but its member rank {2} does not", rank,
            groups[i], member);
        all = false;
      }
    }
  }
  return all;
}

}  // namespace

void CheckTransfers(const Plan& plan, const RanksByProgram& ranks_by_program,
                    Findings& findings) {
  findings.set_prefix("");
  if (plan.root().groups() == nullptr ||
      !MembersListTheirGroups(plan, findings)) {
    return;
  }
  // A program that lacks an entry point takes no steps in it.
  std::map<std::string_view, std::vector<TransferList>> by_name;
  for (uint32_t i = 0; i < plan.program_count(); ++i) {
    const Program program = plan.program(i);
    std::set<std::string_view> names;
    for (const fb::EntryPoint* entry : *program.table->entry_points()) {
      const std::string_view name = entry->name()->string_view();
      if (!names.insert(name).second) {
        findings.Add("program {0} has two entry points called '{1}'", i,
                     Printable(name));
        return;
      }
      by_name.try_emplace(name, plan.program_count()).first->second[i] =
          ListTransfers(program, *entry);
    }
  }
  for (const auto& [name, lists] : by_name) {
    findings.set_prefix(Format("entry point '{0}': ", Printable(name)));
    DeadlockCheck(plan, ranks_by_program, lists, findings).Run();
  }
}

}  // namespace memplan
