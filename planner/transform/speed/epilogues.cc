// Moves the elementwise step after a product into its bias, addend and
// activation.
#include <algorithm>

#include "llvm/ADT/STLExtras.h"
#include "planner/analysis/footprint.h"
#include "planner/transform/speed/activations.h"
#include "planner/transform/speed/handoffs.h"
#include "planner/transform/speed/speed.h"

namespace memplan::speed {
namespace {

// Sites are judged together, so dropping one can expose another.
constexpr int kMaxEpilogueRounds = 4;

using LinkArguments = llvm::SmallVector<uint8_t, 3>;

LinkArguments ArgumentsOf(const fb::Link& link) {
  LinkArguments all = {link.a(), link.b(), link.c()};
  all.resize(link.cast() ? 1 : Arity(link.function()));
  return all;
}

fb::Link WithArguments(const fb::Link& link, LinkArguments arguments) {
  arguments.resize(3);
  return {link.function(), link.cast(),  link.dtype(),
          arguments[0],    arguments[1], arguments[2]};
}

// Of a kChain, or the one that a kElementwise amounts to.
std::vector<fb::Link> LinksOf(const Node& node) {
  if (node.op == Op::kChain) return node.attributes.links;
  const std::vector<fb::Literal>& literals = node.attributes.literals;
  const size_t inputs = node.operands.size() - 1;
  LinkArguments arguments;
  uint8_t next_input = 0;
  for (size_t slot = 0; slot < inputs + literals.size(); ++slot) {
    const auto literal = std::ranges::find(literals, slot, &fb::Literal::slot);
    arguments.push_back(literal == literals.end()
                            ? next_input++
                            : inputs + (literal - literals.begin()));
  }
  return {WithArguments(
      {node.attributes.function, false, node.tensor(inputs).dtype, 0, 0, 0},
      arguments)};
}

// Rewrites a product and its reader as one node.
class EpilogueWriter {
 public:
  EpilogueWriter(const Node& product, const Node& reader,
                 const Handoff& handoff, bool only_bias)
      : fused_(product),
        reader_(reader),
        handoff_(handoff),
        only_bias_(only_bias),
        inputs_(reader.operands.size() - 1) {}

  std::optional<Node> Write() && {
    fused_.operands[kProductResult].tensor = handoff_.result;
    // Each of the reader's values as the activation numbers it, if it has it.
    std::vector<std::optional<uint8_t>> numbers(inputs_);
    for (size_t i = 0; i < inputs_; ++i) {
      if (SameElements(reader_.tensor(i), handoff_.read)) numbers[i] = kSum;
    }
    std::vector<fb::Literal> literals;
    for (const fb::Literal& literal : reader_.attributes.literals) {
      literals.emplace_back(literal.integer(), literal.real(), literals.size());
      numbers.emplace_back(literals.size());
    }
    std::vector<fb::Link> links;
    for (const fb::Link& link : LinksOf(reader_)) {
      LinkArguments arguments = ArgumentsOf(link);
      if (links.empty() && TakeTerm(link, numbers)) {
        // The sum without this term is gone.
        std::ranges::replace(numbers, std::optional(kSum),
                             std::optional<uint8_t>());
        numbers.emplace_back(kSum);
        continue;
      }
      for (uint8_t& argument : arguments) {
        if (!numbers[argument]) return std::nullopt;
        argument = *numbers[argument];
      }
      links.push_back(WithArguments(link, arguments));
      numbers.emplace_back(literals.size() + links.size());
    }
    if (!links.empty()) {
      if (only_bias_) return std::nullopt;
      fused_.attributes.literals = std::move(literals);
      fused_.attributes.links = std::move(links);
      if (const auto function = NamedActivation(fused_.attributes)) {
        fused_.attributes.literals.clear();
        fused_.attributes.links = {
            {*function, false, handoff_.read.dtype, kSum, 0, 0}};
      }
    }
    if (!CanRun(fused_)) return std::nullopt;
    return std::move(fused_);
  }

 private:
  // The activation's only input.
  static constexpr uint8_t kSum = 0;

  // Whether the link adds another input to the sum, which the product now does.
  bool TakeTerm(const fb::Link& link,
                const std::vector<std::optional<uint8_t>>& numbers) {
    if (link.cast() || link.function() != Function::kAdd ||
        link.dtype() != handoff_.read.dtype) {
      return false;
    }
    const bool sum_first = numbers[link.a()] == kSum;
    const uint8_t term = sum_first ? link.b() : link.a();
    return (sum_first || numbers[link.b()] == kSum) && term < inputs_ &&
           reader_.tensor(term).storage != handoff_.read.storage &&
           Add(reader_.tensor(term));
  }

  bool Add(const Tensor& term) {
    const std::optional<Tensor> addend = handoff_.InProductOrder(term);
    if (!addend || term.dtype != handoff_.read.dtype) return false;
    const std::optional<Tensor> bias =
        fused_.op == Op::kConv ? handoff_.PerChannel(term, 1) : addend;
    if (bias && !fused_.operands[kProductBias].present()) {
      fused_.operands[kProductBias] = Read(*bias);
      fused_.attributes.beta = 1;
      return true;
    }
    if (only_bias_ || fused_.operands.size() > ProductOp::kAddend) return false;
    fused_.operands.push_back(Read(*addend));
    return true;
  }

  Node fused_;
  const Node& reader_;
  const Handoff& handoff_;
  bool only_bias_;
  size_t inputs_;
};

struct Epilogue {
  uint32_t product = 0;
  uint32_t reader = 0;
  Node fused;
};

std::vector<Epilogue> FindEpilogues(const Graph& graph, const EntryPoint& entry,
                                    bool only_bias) {
  const Handoffs handoffs(graph, entry);
  std::vector<Epilogue> found;
  for (uint32_t i = 0; i < entry.nodes.size(); ++i) {
    const Node& node = entry.nodes[i];
    if ((node.op != Op::kElementwise && node.op != Op::kChain) ||
        node.attributes.compute != DType::kF32) {
      continue;
    }
    const size_t result = node.operands.size() - 1;
    for (size_t input = 0; input < result; ++input) {
      const std::optional<Handoff> handoff = handoffs.Find(i, input, result);
      if (!handoff || handoff->read.dtype == DType::kF64) continue;
      std::optional<Node> fused = EpilogueWriter(entry.nodes[handoff->product],
                                                 node, *handoff, only_bias)
                                      .Write();
      if (!fused) continue;
      found.push_back({handoff->product, i, *std::move(fused)});
      break;
    }
  }
  return found;
}

// A result is born earlier, which costs memory if it is part of a larger one.
void FuseWithinPeak(const Graph& graph, EntryPoint& entry, int64_t alignment,
                    std::vector<Epilogue> found, std::vector<OriginId>& sites) {
  if (found.empty()) return;
  const int64_t peak = std::ranges::max(LiveBytes(graph, entry, alignment));
  for (int round = 0; round < kMaxEpilogueRounds; ++round) {
    EntryPoint trial = entry;
    std::vector<bool> erased(entry.nodes.size());
    for (const Epilogue& site : found) {
      trial.nodes[site.product] = site.fused;
      erased[site.reader] = true;
    }
    EraseNodes(trial.nodes, erased);
    const std::vector<int64_t> live = LiveBytes(graph, trial, alignment);
    // By old position: at how many of the nodes before it the peak is passed.
    std::vector<int64_t> excesses = {0};
    for (size_t i = 0, kept = 0; i < erased.size(); ++i) {
      excesses.push_back(excesses.back() + (!erased[i] && live[kept++] > peak));
    }
    if (excesses.back() == 0) {
      for (const Epilogue& site : found) sites.push_back(site.fused.origin);
      entry = std::move(trial);
      return;
    }
    std::erase_if(found, [&](const Epilogue& site) {
      return excesses[site.reader] > excesses[site.product];
    });
  }
}

}  // namespace
}  // namespace memplan::speed

namespace memplan {

Rewritten FuseEpilogues(Graph graph, int64_t alignment, bool only_bias) {
  std::vector<OriginId> sites;
  for (EntryPoint& entry : graph.entry_points) {
    speed::FuseWithinPeak(graph, entry, alignment,
                          speed::FindEpilogues(graph, entry, only_bias), sites);
  }
  return {std::move(graph), std::move(sites)};
}

}  // namespace memplan
