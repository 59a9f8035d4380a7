#include "profiler/verify/rendezvous.h"

#include <algorithm>
#include <bit>
#include <map>
#include <optional>
#include <set>
#include <string_view>

#include "llvm/ADT/StringExtras.h"
#include "runtime/session/names.h"
#include "schema/limits.h"

namespace memplan {
namespace {

// What partners must agree on. Of a collective, the size is that of its input.
struct Cargo {
  int64_t elements = 0;
  DType dtype = DType::kF32;
  Op op = Op::kExchange;
  Reduction reduction = Reduction::kSum;

  bool operator==(const Cargo&) const = default;
};

struct Leg {
  Cargo cargo;
  // How many places further on the partner is; 0 in a collective.
  uint32_t peer = 0;
  bool sends = false;
};

// A step that communicates. A collective has one leg, an exchange one for each
// message.
struct Meeting {
  uint32_t step = 0;
  uint32_t communicator = 0;
  uint32_t first_leg = 0;
  uint8_t legs = 0;
  bool collective = false;
};

// One entry point of one program.
struct Itinerary {
  std::vector<Meeting> meetings;
  std::vector<Leg> legs;
};

Itinerary ListMeetings(const Program& program, const fb::EntryPoint& entry) {
  Itinerary list;
  const uint32_t begin = entry.steps()->begin();
  for (uint32_t i = begin; i < begin + entry.steps()->count(); ++i) {
    const fb::Step& step = program.steps[i];
    if (!Communicates(step.op())) continue;
    const fb::Attributes& attributes = program.AttributesOf(step);
    const bool collective = step.op() != Op::kExchange;
    auto operands = program.OperandsOf(step);
    if (collective) operands = operands.first(1);
    if (operands.empty()) continue;
    list.meetings.push_back(
        {i, attributes.communicator(), static_cast<uint32_t>(list.legs.size()),
         static_cast<uint8_t>(operands.size()), collective});
    for (uint32_t k = 0; k < operands.size(); ++k) {
      const OperandLayout layout = program.LayoutOf(operands[k]);
      Leg leg{{ElementCount(layout.shape), layout.dtype, step.op()}};
      if (!collective) {
        leg.peer = static_cast<uint32_t>(attributes.peers()->Get(k));
        leg.sends = layout.access == Access::kRead;
      } else if (step.op() != Op::kAllGather) {
        leg.cargo.reduction = attributes.reduction();
      }
      list.legs.push_back(leg);
    }
  }
  return list;
}

std::string DescribeCargo(const Cargo& cargo) {
  const std::string amount =
      Format("{0} {1} elements", cargo.elements, DTypeName(cargo.dtype));
  if (cargo.op == Op::kExchange) return amount;
  if (cargo.op == Op::kAllGather) return "an all-gather of " + amount;
  return Format(
      "{0} ({1}) of {2}",
      cargo.op == Op::kAllReduce ? "an all-reduce" : "a reduce-scatter",
      llvm::StringRef(fb::EnumNameReduction(cargo.reduction) + 1).lower(),
      amount);
}

class Rehearsal {
 public:
  Rehearsal(const Plan& plan, const Seating& seating,
            std::span<const Itinerary> itineraries, Findings& findings)
      : plan_(plan),
        findings_(findings),
        players_(plan.rank_count()),
        gatherings_(plan.root().groups()->size()) {
    for (size_t program = 0; program < seating.size(); ++program) {
      const Itinerary& list = itineraries[program];
      for (const SeatedRank& rank : seating[program]) {
        players_[rank.rank] = {list.meetings.data(),
                               list.meetings.data() + list.meetings.size(),
                               list.legs.data(), rank.seats.data(), &list};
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
      const Player& player = players_[rank];
      if (player.at == player.end) continue;
      // What follows a disagreement would only repeat it.
      if (!(player.at->collective ? Join(rank) : Post(rank))) return;
    }
    const auto stuck = std::ranges::find_if(
        players_, [](const Player& player) { return player.at != player.end; });
    if (stuck != players_.end()) {
      ExplainHang(static_cast<uint32_t>(stuck - players_.begin()));
    }
  }

 private:
  static_assert(kMaxOperands <= 32, "Player::open has a bit for each leg");

  struct Player {
    const Meeting* at = nullptr;
    const Meeting* end = nullptr;
    const Leg* legs = nullptr;
    const GroupSeat* seats = nullptr;
    const Itinerary* itinerary = nullptr;
    // The legs that it waits in; 0 until it has reached `at`.
    uint32_t open = 0;

    const GroupSeat& seat() const { return seats[at->communicator]; }
    const Leg& leg(int index) const { return legs[at->first_leg + index]; }
  };

  // The collective that a group's members are arriving at.
  struct Gathering {
    uint32_t arrived = 0;
    uint32_t first = 0;
  };

  static uint32_t PartnerOf(const GroupSeat& seat, const Leg& leg) {
    const size_t place = seat.member + leg.peer;
    const size_t size = seat.members.size();
    return seat.members[place < size ? place : place - size];
  }

  void Release(uint32_t rank) {
    players_[rank].open = 0;
    ++players_[rank].at;
    ready_.push_back(rank);
  }

  bool Join(uint32_t rank) {
    Player& player = players_[rank];
    const GroupSeat& seat = player.seat();
    Gathering& gathering = gatherings_[seat.group];
    if (gathering.arrived++ == 0) gathering.first = rank;
    const Cargo& agreed = players_[gathering.first].leg(0).cargo;
    if (player.leg(0).cargo != agreed) {
      findings_.Add("{0} is {1}, but {2}, which it meets in {3}, is {4}",
                    Where(gathering.first), DescribeCargo(agreed), Where(rank),
                    GroupName(rank), DescribeCargo(player.leg(0).cargo));
      return false;
    }
    player.open = 1;
    if (gathering.arrived < seat.members.size()) return true;
    gathering.arrived = 0;
    for (const uint32_t member : seat.members) Release(member);
    return true;
  }

  // The first leg in which `partner` waits for this one.
  static std::optional<int> Counterpart(const Player& partner,
                                        const GroupSeat& seat, const Leg& leg) {
    if (partner.open == 0 || partner.seat().group != seat.group) {
      return std::nullopt;
    }
    for (uint32_t rest = partner.open; rest != 0; rest &= rest - 1) {
      const int index = std::countr_zero(rest);
      const Leg& other = partner.leg(index);
      if (other.sends != leg.sends &&
          other.peer + leg.peer == seat.members.size()) {
        return index;
      }
    }
    return std::nullopt;
  }

  bool Post(uint32_t rank) {
    Player& player = players_[rank];
    const GroupSeat& seat = player.seat();
    uint32_t open = 0;
    for (int i = 0; i < player.at->legs; ++i) {
      const Leg& leg = player.leg(i);
      const uint32_t other = PartnerOf(seat, leg);
      Player& partner = players_[other];
      const std::optional<int> match = Counterpart(partner, seat, leg);
      if (!match) {
        open |= uint32_t{1} << i;
        continue;
      }
      if (const Leg& theirs = partner.leg(*match); theirs.cargo != leg.cargo) {
        findings_.Add("{0} sends {1}, but {2} receives {3}",
                      Where(leg.sends ? rank : other),
                      DescribeCargo((leg.sends ? leg : theirs).cargo),
                      Where(leg.sends ? other : rank),
                      DescribeCargo((leg.sends ? theirs : leg).cargo));
        return false;
      }
      partner.open &= ~(uint32_t{1} << *match);
      if (partner.open == 0) Release(other);
    }
    player.open = open;
    if (open == 0) Release(rank);
    return true;
  }

  const Leg& FirstOpenLeg(uint32_t rank) const {
    return players_[rank].leg(std::countr_zero(players_[rank].open));
  }

  // A rank without which this one cannot go on.
  uint32_t Awaited(uint32_t rank) const {
    const Player& player = players_[rank];
    const GroupSeat& seat = player.seat();
    if (!player.at->collective) return PartnerOf(seat, FirstOpenLeg(rank));
    return *std::ranges::find_if(seat.members, [&](uint32_t member) {
      const Player& other = players_[member];
      return other.open == 0 || !other.at->collective ||
             other.seat().group != seat.group;
    });
  }

  // Over the whole entry point. Collectives have peer 0 and do not send.
  int64_t CountLegs(uint32_t rank, uint32_t group, size_t peer,
                    bool sends) const {
    const Player& player = players_[rank];
    int64_t count = 0;
    for (const Meeting& meeting : player.itinerary->meetings) {
      if (player.seats[meeting.communicator].group != group) continue;
      count += std::ranges::count_if(
          std::span(player.legs + meeting.first_leg, meeting.legs),
          [&](const Leg& x) { return x.peer == peer && x.sends == sends; });
    }
    return count;
  }

  // Adds a finding if the two would not pair up in any order.
  bool ExplainShortage(uint32_t rank, uint32_t other) {
    const GroupSeat& seat = players_[rank].seat();
    const Leg& leg = FirstOpenLeg(rank);
    const bool collective = players_[rank].at->collective;
    const int64_t mine = CountLegs(rank, seat.group, leg.peer, leg.sends);
    const int64_t theirs =
        collective ? CountLegs(other, seat.group, 0, false)
                   : CountLegs(other, seat.group,
                               seat.members.size() - leg.peer, !leg.sends);
    if (mine == theirs) return false;
    const char* const verb = leg.sends ? "send" : "receive";
    const char* const answer = leg.sends ? "receive" : "send";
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
    std::vector<bool> visited(players_.size());
    while (!visited[rank]) {
      visited[rank] = true;
      chain.push_back(rank);
      const uint32_t other = Awaited(rank);
      if (ExplainShortage(rank, other)) return;
      rank = other;
    }
    chain.erase(chain.begin(), std::ranges::find(chain, rank));
    constexpr size_t kMostShown = 16;
    std::string cycle;
    for (size_t i = 0; i < std::min(chain.size(), kMostShown); ++i) {
      cycle +=
          Where(chain[i]) + (i == 0 ? " waits for " : ", which waits for ");
    }
    if (chain.size() > kMostShown) {
      cycle += Format("{0} more in turn, the last of them for ",
                      chain.size() - kMostShown);
    }
    findings_.Add("the waits are circular: {0}rank {1}", cycle, rank);
  }

  Names NamesOf(uint32_t rank) const {
    return {plan_, plan_.ProgramOfRank(rank)};
  }

  std::string Where(uint32_t rank) const {
    const Player& player = players_[rank];
    if (player.at != player.end) {
      return Format("rank {0} at {1}", rank,
                    NamesOf(rank).Step(player.at->step));
    }
    if (player.itinerary->meetings.empty()) {
      return Format("rank {0}, which never communicates", rank);
    }
    return Format("rank {0}, whose last transfer is {1}", rank,
                  NamesOf(rank).Step(player.itinerary->meetings.back().step));
  }

  std::string GroupName(uint32_t rank) const {
    const Player& player = players_[rank];
    const fb::Communicator& communicator =
        plan_.ProgramOfRank(rank).communicators[player.at->communicator];
    return Format("group {0} ('{1}')", player.seat().group,
                  NamesOf(rank).Text(communicator.name()));
  }

  const Plan& plan_;
  Findings& findings_;
  std::vector<Player> players_;
  std::vector<Gathering> gatherings_;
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

void CheckTransfers(const Plan& plan, const Seating& seating,
                    Findings& findings) {
  findings.set_prefix("");
  if (plan.root().groups() == nullptr ||
      !MembersListTheirGroups(plan, findings)) {
    return;
  }
  // A program that lacks an entry point takes no steps in it.
  std::map<std::string_view, std::vector<Itinerary>> by_name;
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
          ListMeetings(program, *entry);
    }
  }
  for (const auto& [name, itineraries] : by_name) {
    findings.set_prefix(Format("entry point '{0}': ", Printable(name)));
    Rehearsal(plan, seating, itineraries, findings).Run();
  }
}

}  // namespace memplan
