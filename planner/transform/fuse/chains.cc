#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/transform/fuse/fuse.h"
#include "planner/transform/fuse/sequence.h"
#include "planner/transform/fuse/sites.h"

namespace memplan::fuse {
namespace {

// Whether the node gives the same result from arguments held in `compute`.
bool ComputesIn(const Node& node, DType compute) {
  const DType from = node.operands.front().tensor.dtype;
  const DType to = node.operands.back().tensor.dtype;
  if (node.op == Op::kCopy) {
    // A narrower integer wraps, which one that comes from a float need not.
    return IsComputeType(to) && Holds(compute, from) &&
           (IsFloat(from) == IsFloat(compute) || IsFloat(to) ||
            Holds(to, from));
  }
  if (node.attributes.compute == compute) return true;
  return IsLogical(node.attributes.function) &&
         node.attributes.literals.empty() &&
         llvm::all_of(node.operands, [](const Operand& x) {
           return x.tensor.dtype == DType::kBool;
         });
}

// Steps that end in one result, each in the order of that result's elements.
// The last step comes first.
using Members = llvm::ArrayRef<Formula>;

const Formula* MemberAt(Members members, std::optional<uint32_t> node) {
  const Formula* found = llvm::find_if(
      members, [&](const Formula& member) { return member.node == node; });
  return found == members.end() ? nullptr : found;
}

std::optional<DType> CommonCompute(const Flow& flow, Members members) {
  for (const DType compute : {DType::kF32, DType::kI64, DType::kF64}) {
    const auto fits = [&](const Formula& member) {
      return ComputesIn(flow.node(member.node), compute) &&
             (&member == members.begin() ||
              Holds(compute, flow.result(member.node).dtype));
    };
    if (llvm::all_of(members, fits)) return compute;
  }
  return std::nullopt;
}

// Writes the kChain of some members.
class ChainWriter {
 public:
  ChainWriter(const Flow& flow, Members members, DType compute)
      : flow_(flow), members_(members), compute_(compute) {}

  std::optional<Site> Write() {
    site_.last = members_.front().node;
    std::vector<std::array<Place, 3>> places;
    for (const Formula& member : llvm::reverse(members_)) {
      if (member.node != site_.last) site_.replaced.push_back(member.node);
      places.emplace_back();
      for (size_t slot = 0; slot < member.arguments.size(); ++slot) {
        places.back()[slot] = PlaceOf(member, slot);
      }
    }
    if (inputs_.empty() || inputs_.size() > kMaxChainInputs ||
        literals_.size() > kMaxChainLiterals || !IsWorthwhile()) {
      return std::nullopt;
    }
    Node chain{.op = Op::kChain};
    if (!AddOperands(chain)) return std::nullopt;
    for (size_t i = 0; i < places.size(); ++i) {
      const Formula& member = members_[members_.size() - 1 - i];
      const auto [a, b, c] = places[i];
      chain.attributes.links.emplace_back(
          member.function.value_or(Function{}), !member.function,
          flow_.result(member.node).dtype, Number(a), Number(b), Number(c));
    }
    chain.attributes.compute = compute_;
    chain.attributes.literals = std::move(literals_);
    site_.fused.push_back(std::move(chain));
    return std::move(site_);
  }

 private:
  struct Place {
    enum Kind : uint8_t { kInput, kLiteral, kLink } kind = kInput;
    size_t index = 0;
  };

  uint8_t Number(Place place) const {
    if (place.kind != Place::kInput) place.index += inputs_.size();
    if (place.kind == Place::kLink) place.index += literals_.size();
    return static_cast<uint8_t>(place.index);
  }

  Place PlaceOf(const Formula& member, size_t slot) {
    const Value& x = member.arguments[slot];
    if (x.literal) {
      return Add(*std::ranges::find(flow_.node(member.node).attributes.literals,
                                    slot, &fb::Literal::slot));
    }
    if (const Formula* link = MemberAt(members_, x.producer)) {
      return {Place::kLink, static_cast<size_t>(members_.end() - 1 - link)};
    }
    if (IsFloat(compute_) || !IsFloat(x.elements.dtype)) {
      if (const std::optional<double> number =
              flow_.Constant(x, Weights::kUnknown, site_.bypassed)) {
        return Add({IsFloat(compute_) ? 0 : static_cast<int64_t>(*number),
                    *number, 0});
      }
    }
    const Value* known = llvm::find_if(
        inputs_, [&](const Value& input) { return flow_.AreSame(input, x); });
    const size_t index = known - inputs_.begin();
    if (index == inputs_.size()) inputs_.push_back(x);
    return {Place::kInput, index};
  }

  Place Add(const fb::Literal& literal) {
    const auto bits = [&](const fb::Literal& x) {
      return IsFloat(compute_) ? std::bit_cast<int64_t>(x.real()) : x.integer();
    };
    const size_t index =
        std::ranges::find(literals_, bits(literal), bits) - literals_.begin();
    if (index == literals_.size()) {
      literals_.emplace_back(literal.integer(), literal.real(),
                             static_cast<uint8_t>(index));
    }
    return {Place::kLiteral, index};
  }

  // Plain copies are better elided, and a lone step gains only by a large fill.
  bool IsWorthwhile() const {
    const auto computes = [&](const Formula& member) {
      return member.function || member.arguments[0].elements.dtype !=
                                    flow_.result(member.node).dtype;
    };
    const auto is_large = [&](uint32_t index) {
      return ElementCount(flow_.result(index).shape) > 1;
    };
    return llvm::any_of(members_, computes) &&
           (members_.size() > 1 || llvm::any_of(site_.bypassed, is_large));
  }

  // In the shape of the first member that suits them all.
  bool AddOperands(Node& chain) const {
    for (const Value& x : inputs_) {
      if (!flow_.LastsUntil(x, site_.last)) return false;
      chain.operands.push_back(Read(x.elements));
    }
    chain.operands.push_back(memplan::Write(flow_.result(site_.last)));
    for (const Formula& member : members_) {
      const Dims& shape = flow_.result(member.node).shape;
      const auto suits = [&](const Operand& x) {
        return Reshape(x.tensor, shape).has_value();
      };
      if (!llvm::all_of(chain.operands, suits)) continue;
      for (Operand& x : chain.operands) x.tensor = *Reshape(x.tensor, shape);
      return true;
    }
    return false;
  }

  const Flow& flow_;
  Members members_;
  DType compute_;
  Site site_;
  llvm::SmallVector<Value, kMaxChainInputs> inputs_;
  std::vector<fb::Literal> literals_;
};

// The producer `index`, if the members alone read it, all of it and each
// element once, and agree on the order.
std::optional<Formula> AsMember(const Flow& flow, Members members,
                                uint32_t index) {
  const auto is_member = [&](uint32_t i) { return MemberAt(members, i); };
  if (flow.IsExposed(index) || !llvm::all_of(flow.readers(index), is_member)) {
    return std::nullopt;
  }
  const Value* read = nullptr;
  for (const Formula& member : members) {
    for (const Value& x : member.arguments) {
      if (x.producer != index) continue;
      if (read != nullptr && read->elements != x.elements) return std::nullopt;
      read = &x;
    }
  }
  if (!CoversStorage(flow.graph(), read->elements)) return std::nullopt;
  return flow.FormulaOf(*read);
}

// The latest producer before `end` of what the members read.
std::optional<uint32_t> NextProducer(Members members, uint32_t end) {
  std::optional<uint32_t> latest;
  for (const Formula& member : members) {
    for (const Value& x : member.arguments) {
      if (x.producer && *x.producer < end) {
        latest = std::max(latest, x.producer);
      }
    }
  }
  return latest;
}

// Going backwards, a step's readers have all been decided before it is.
std::vector<Formula> GrowChain(const Flow& flow, Formula last,
                               const std::vector<bool>& taken) {
  std::optional<uint32_t> next = last.node;
  std::vector<Formula> members = {std::move(last)};
  while (members.size() < kMaxChainLinks &&
         (next = NextProducer(members, *next))) {
    if (taken[*next]) continue;
    std::optional<Formula> member = AsMember(flow, members, *next);
    if (!member) continue;
    const bool lasts = llvm::all_of(member->arguments, [&](const Value& x) {
      return flow.LastsUntil(x, members.front().node);
    });
    members.push_back(*std::move(member));
    if (!lasts || !CommonCompute(flow, members)) members.pop_back();
  }
  return members;
}

// The bytes that fusing adds just after member `at`: inputs that had died, less
// the results that no longer exist.
int64_t BytesAddedAfter(const Flow& flow, Members members, const Site& site,
                        uint32_t at) {
  const auto bytes = [&](StorageId id) {
    return flow.graph().storage(id).size_bytes();
  };
  int64_t added = 0;
  llvm::SmallVector<StorageId, kMaxChainInputs> counted;
  for (const Operand& x : site.fused.back().operands) {
    const StorageId id = x.tensor.storage;
    if (flow.uses().Escapes(id) || flow.uses().of(id).back().node > at ||
        llvm::is_contained(counted, id)) {
      continue;
    }
    counted.push_back(id);
    added += bytes(id);
  }
  for (const Formula& member : members.drop_front()) {
    if (member.node <= at && flow.readers(member.node).back() > at) {
      added -= bytes(flow.result(member.node).storage);
    }
  }
  return added;
}

// Whether a step that runs between the members would find more bytes live.
bool BurdensOthers(const Flow& flow, Members members, const Site& site) {
  for (size_t i = 1; i < members.size(); ++i) {
    const uint32_t at = members[i].node;
    // The fills that became literals are no longer steps.
    uint32_t next = at + 1;
    while (llvm::is_contained(site.bypassed, next)) ++next;
    if (next < members[i - 1].node &&
        BytesAddedAfter(flow, members, site, at) > 0) {
      return true;
    }
  }
  return false;
}

std::optional<Site> FindChain(Graph&, const Flow& flow, uint32_t index,
                              const std::vector<bool>& taken) {
  const Op op = flow.node(index).op;
  if (op != Op::kElementwise && op != Op::kCopy) return std::nullopt;
  std::optional<Formula> last = flow.FormulaOf(index, flow.result(index));
  if (!last) return std::nullopt;
  const std::vector<Formula> grown = GrowChain(flow, *std::move(last), taken);
  for (Members members = grown; !members.empty();
       members = members.drop_back()) {
    const std::optional<DType> compute = CommonCompute(flow, members);
    if (!compute) continue;
    std::optional<Site> site = ChainWriter(flow, members, *compute).Write();
    if (site && !BurdensOthers(flow, members, *site)) return site;
  }
  return std::nullopt;
}

}  // namespace
}  // namespace memplan::fuse

namespace memplan {

Rewritten FuseChains(Graph graph, const Goal& goal) {
  return fuse::FuseSites(std::move(graph), goal, fuse::FindChain);
}

}  // namespace memplan
