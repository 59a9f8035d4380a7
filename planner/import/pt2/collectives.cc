#include "planner/import/pt2/collectives.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/JSON.h"
#include "planner/build/builder.h"
#include "schema/limits.h"

namespace memplan::pt2 {
namespace {

constexpr uint8_t kTransferStream = 1;
constexpr const char* kSplitKeys[] = {"input_split_sizes",
                                      "output_split_sizes"};

llvm::json::Object CollectiveArguments(const Node& node) {
  return std::move(*llvm::cantFail(llvm::json::parse(node.attributes.arguments))
                        .getAsObject());
}

// The steps for one input and result of a collective.
struct Transfer {
  // Up to and including those that communicate.
  std::vector<Node> start;
  // Those that must follow the wait.
  std::vector<Node> finish;
  StorageId result{};
};

// Throws Unsupported for what must stay opaque. Whether it does may not depend
// on the rank, or the members would take different transfers.
class TransferWriter : public Builder {
 public:
  TransferWriter(Graph& graph, const Node& node,
                 std::span<const uint32_t> members)
      : graph_(graph), node_(node), arguments_(CollectiveArguments(node)) {
    Require(arguments_.get(kBoundedArgument) == nullptr);
    const auto group = std::ranges::find(
        graph.communicators, Text("group_name"), &Communicator::name);
    Require(group != graph.communicators.end());
    communicator_ = group - graph.communicators.begin();
    size_ = group->size;
    member_ = members[communicator_];
  }

  Transfer Lower(const Tensor& x, const Tensor& y) {
    llvm::StringRef name = node_.attributes.kernel;
    name = name.split('.').second.split('.').first;
    for (const char* form : {"_", "_coalesced", "_out"})
      name.consume_back(form);
    Require(x.dtype == y.dtype);
    transfer_ = {.result = y.storage};
    steps_ = &transfer_.start;
    const Tensor target = IsPacked(y) ? y : Temporary(y.dtype, y.shape);
    if (ElementCount(y.shape) == 0 && y.storage != x.storage) Fill(y, 0);
    bool averages = false;
    if (name == "all_to_all_single") {
      AllToAll(x, target);
    } else if (name == "broadcast") {
      FromSource(x, target);
    } else if (name == "all_gather_into_tensor") {
      Collective(Op::kAllGather, Reduction::kSum, x, target);
    } else {
      Require(name == "all_reduce" || name == "reduce_scatter_tensor");
      const std::string op = Text("reduce_op");
      averages = op == "avg" && IsFloat(x.dtype);
      Require(averages || op == "sum" || op == "max" || op == "min");
      Reduction reduction = op == "max" ? Reduction::kMax : Reduction::kSum;
      if (op == "min") reduction = Reduction::kMin;
      Collective(name == "all_reduce" ? Op::kAllReduce : Op::kReduceScatter,
                 reduction, x, target);
    }
    steps_ = &transfer_.finish;
    if (averages) {
      Map(Function::kDiv, {target, Scalar(size_)}, y);
    } else if (target != y) {
      Copy(target, y);
    }
    return std::move(transfer_);
  }

  Tensor Temporary(DType dtype, const Dims& shape) override {
    const Tensor x = graph_.AddTensor(
        Format("{0}.packed{1}", graph_.origins[Index(node_.origin)].name,
               temporaries_++),
        dtype, shape);
    graph_.storage(x.storage).role = BufferRole::kCommunication;
    return x;
  }

  void Emit(Op op, Attributes attributes,
            std::vector<Operand> operands) override {
    Node node{op, std::move(attributes), std::move(operands), node_.origin};
    Require(!SignatureFault(node));
    steps_->push_back(std::move(node));
  }

 private:
  static bool IsPacked(const Tensor& x) {
    return ElementCount(x.shape) == 0 || IsContiguous(x.layout());
  }

  std::string Text(const char* key) const {
    const auto text = arguments_.getString(key);
    Require(static_cast<bool>(text));
    return text->str();
  }

  Tensor PackedCopy(const Tensor& x) {
    const Tensor copy = Temporary(x.dtype, x.shape);
    Copy(x, copy);
    return copy;
  }

  void Collective(Op op, Reduction reduction, Tensor x, const Tensor& y) {
    const int64_t read = ElementCount(x.shape);
    const int64_t written = ElementCount(y.shape);
    const int64_t parts = op == Op::kAllReduce ? 1 : size_;
    const bool scatters = op == Op::kReduceScatter;
    const int64_t part = scatters ? written : read;
    const int64_t whole = scatters ? read : written;
    Require(whole % parts == 0 && whole / parts == part);
    if (whole == 0) return;
    // The one overlap that the primitives allow: this member's own part.
    const int64_t distance = (x.offset - y.offset) * (scatters ? -1 : 1);
    const bool nests = distance == (parts == 1 ? 0 : member_ * part);
    if (!IsPacked(x) && x.shape == y.shape && x.storage != y.storage) {
      Copy(x, y);
      x = y;
    } else if (!IsPacked(x) || (MayOverlap(x, y) && !nests)) {
      x = PackedCopy(x);
    }
    if (size_ > 1) {
      Emit(op, {.reduction = reduction, .communicator = communicator_},
           {Read(x), Write(y)});
    } else if (!MayOverlap(x, y)) {
      Copy(ViewAs(x, y.shape), y);
    }
  }

  // By member: what goes to it and what comes from it.
  using Messages = std::vector<std::optional<Tensor>>;

  // A step has room for only so many. Each pairs the sends to the members some
  // places further on with the receives from those as many places back, so all
  // members can take their steps in the same order.
  void Exchange(const Messages& sent, const Messages& received) {
    constexpr int64_t kShiftsPerStep = kMaxOperands / 2;
    for (int64_t first = 1; first < size_; first += kShiftsPerStep) {
      Attributes attributes{.communicator = communicator_};
      std::vector<Operand> operands;
      for (const bool sends : {true, false}) {
        for (int64_t shift = first;
             shift < std::min(first + kShiftsPerStep, size_); ++shift) {
          const int64_t peer = sends ? shift : size_ - shift;
          const auto& x = (sends ? sent : received)[(member_ + peer) % size_];
          if (!x || ElementCount(x->shape) == 0) continue;
          operands.push_back(sends ? Read(*x) : Write(*x));
          attributes.peers.push_back(peer);
        }
      }
      if (operands.empty()) continue;
      Emit(Op::kExchange, std::move(attributes), std::move(operands));
    }
  }

  // Along the first axis; into equal parts if no sizes are listed.
  Messages SplitRows(const Tensor& x, const char* key) const {
    const llvm::json::Array* sizes = arguments_.getArray(key);
    Require(x.rank() > 0 && sizes != nullptr);
    Messages parts;
    int64_t begin = 0;
    for (int64_t i = 0; i < size_; ++i) {
      int64_t rows = x.shape[0] / size_;
      if (!sizes->empty()) {
        const auto listed = (*sizes)[i].getAsInteger();
        rows = listed ? *listed : -1;
      }
      Require(rows >= 0 && rows <= x.shape[0] - begin);
      parts.emplace_back(Slice(x, 0, begin, rows));
      begin += rows;
    }
    Require(begin == x.shape[0]);
    return parts;
  }

  void AllToAll(const Tensor& x, const Tensor& y) {
    const Messages sent =
        SplitRows(IsPacked(x) ? x : PackedCopy(x), kSplitKeys[0]);
    const Messages received = SplitRows(y, kSplitKeys[1]);
    const Tensor kept = Must(sent[member_]);
    const Tensor place = Must(received[member_]);
    Require(kept.shape == place.shape);
    if (ElementCount(kept.shape) > 0) Copy(kept, place);
    Exchange(sent, received);
  }

  // `src` numbers a member of the group, not a rank of the job.
  void FromSource(const Tensor& x, const Tensor& y) {
    const auto source = arguments_.getInteger("src");
    Require(source && *source >= 0 && x.shape == y.shape);
    Messages sent(size_);
    Messages received(size_);
    if (*source == member_) {
      if (x != y) Copy(x, y);
      sent.assign(size_, IsPacked(x) ? x : y);
    } else {
      received[*source] = y;
    }
    Exchange(sent, received);
  }

  Graph& graph_;
  const Node& node_;
  llvm::json::Object arguments_;
  uint32_t communicator_ = 0;
  int64_t size_ = 1;
  int64_t member_ = 0;
  int temporaries_ = 0;
  Transfer transfer_;
  std::vector<Node>* steps_ = nullptr;
};

// One for each result; nothing if the collective must stay opaque.
std::optional<std::vector<Transfer>> TransfersOf(
    Graph& graph, const Node& node, std::span<const uint32_t> members) {
  std::vector<Tensor> inputs;
  std::vector<Tensor> results;
  for (const Operand& x : node.operands) {
    if (x.present()) (Writes(x.access) ? results : inputs).push_back(x.tensor);
  }
  if (inputs.empty()) inputs = results;
  try {
    Require(inputs.size() == results.size());
    TransferWriter writer(graph, node, members);
    std::vector<Transfer> transfers;

    for (size_t i = 0; i < inputs.size(); ++i) {
      transfers.push_back(writer.Lower(inputs[i], results[i]));
    }
    return transfers;
  } catch (const Unsupported&) {
    return std::nullopt;
  }
}

// Lists an entry point's nodes anew, and ends each transfer at its wait, or
// before the first node that cannot run beside it.
class TransferScheduler {
 public:
  TransferScheduler(Graph& graph, std::span<const uint32_t> members)
      : graph_(graph), members_(members) {}

  std::vector<Node> Run(std::span<const Node> nodes) && {
    while (!nodes.empty()) {
      const std::span<const Node> part = nodes.first(WithRegion(nodes));
      nodes = nodes.subspan(part.size());
      // A region holds no events, so what it waits for must end before it.
      for (const Node& node : part) WaitBefore(node);
      if (IsFunctionalCollective(part[0])) {
        if (auto transfers = TransfersOf(graph_, part[0], members_)) {
          for (Transfer& transfer : *transfers) Launch(std::move(transfer));
          continue;
        }
      }
      for (const Node& node : part) Keep(node);
    }
    while (!in_flight_.empty()) Wait(0);
    return std::move(listed_);
  }

 private:
  struct InFlight {
    Transfer transfer;
    uint32_t event = 0;
    // In the new list: one past its last step.
    size_t end = 0;
  };

  // How many nodes the first makes with the region that it opens.
  static size_t WithRegion(std::span<const Node> nodes) {
    size_t count = 0;
    int depth = 0;
    do {
      const Op op = nodes[count++].op;
      if (OpensRegion(op)) ++depth;
      if (op == Op::kEnd) --depth;
    } while (depth > 0);
    return count;
  }

  static bool Disturbs(const Operand& x, const Transfer& transfer) {
    if (!x.present()) return false;
    if (x.tensor.storage == transfer.result) return true;
    return Writes(x.access) &&
           llvm::any_of(transfer.start, [&](const Node& step) {
             return Communicates(step.op) &&
                    llvm::any_of(step.operands, [&](const Operand& held) {
                      return held.tensor.storage == x.tensor.storage;
                    });
           });
  }

  void WaitBefore(const Node& node) {
    for (size_t i = 0; i < in_flight_.size();) {
      if (llvm::any_of(node.operands, [&](const Operand& x) {
            return Disturbs(x, in_flight_[i].transfer);
          })) {
        Wait(i);
      } else {
        ++i;
      }
    }
  }

  void Keep(const Node& node) {
    if (IsWait(node) && !opaque_.contains(node.operands[0].tensor.storage)) {
      return;
    }
    for (const Operand& x : node.operands) {
      if (node.op == Op::kOpaque && Writes(x.access)) {
        opaque_.insert(x.tensor.storage);
      }
    }
    listed_.push_back(node);
  }

  void Launch(Transfer transfer) {
    // The tensors of a coalesced collective may share a storage.
    for (const Node& step : transfer.start) WaitBefore(step);
    ++launched_;
    for (Node step : transfer.start) {
      if (Communicates(step.op)) {
        step.stream = kTransferStream;
        step.attributes.event = launched_;
      }
      listed_.push_back(std::move(step));
    }
    in_flight_.push_back({std::move(transfer), launched_, listed_.size()});
  }

  void Wait(size_t index) {
    const InFlight& flight = in_flight_[index];
    if (in_flight_.size() == 1 && flight.end == listed_.size()) {
      // Nothing runs beside it, and events would only hem the rewrites in.
      for (Node& step : std::span(listed_).last(flight.transfer.start.size())) {
        step.stream = 0;
        step.attributes.event = 0;
      }
    } else {
      listed_.push_back({Op::kWait, {.event = flight.event}});
    }
    llvm::append_range(listed_, flight.transfer.finish);
    in_flight_.erase(in_flight_.begin() + static_cast<ptrdiff_t>(index));
  }

  Graph& graph_;
  std::span<const uint32_t> members_;
  std::vector<Node> listed_;
  std::vector<InFlight> in_flight_;
  // What opaque nodes write, whose waits are still needed.
  std::set<StorageId> opaque_;
  uint32_t launched_ = 0;
};

void MarkReceivers(Graph& graph, const EntryPoint& entry) {
  std::set<StorageId> ports;
  for (const auto* side : {&entry.inputs, &entry.outputs}) {
    for (const Port& port : *side) {
      if (port.operand.present()) ports.insert(port.operand.tensor.storage);
    }
  }
  for (const Node& node : entry.nodes) {
    if (!IsFunctionalCollective(node)) continue;
    for (const Operand& x : node.operands) {
      if (!Writes(x.access) || ports.contains(x.tensor.storage)) continue;
      Storage& storage = graph.storage(x.tensor.storage);
      if (storage.space == Space::kArena) {
        storage.role = BufferRole::kCommunication;
      }
    }
  }
}

}  // namespace

bool IsWait(const Node& node) {
  return node.op == Op::kOpaque && node.attributes.kernel == kWaitKernel;
}

bool IsFunctionalCollective(const Node& node) {
  return node.op == Op::kOpaque && !IsWait(node) &&
         IsCollectiveSpace(
             llvm::StringRef(node.attributes.kernel).split('.').first);
}

std::map<std::string, GroupClues> FindProcessGroups(const Graph& graph) {
  std::map<std::string, GroupClues> groups;
  for (const Node& node : graph.entry_points.front().nodes) {
    if (!IsFunctionalCollective(node)) continue;
    const llvm::json::Object arguments = CollectiveArguments(node);
    const auto name = arguments.getString("group_name");
    if (!name) continue;
    GroupClues& clues = groups[name->str()];
    if (const auto size = arguments.getInteger("group_size")) {
      clues.sizes.insert(*size);
    }
    for (const char* key : kSplitKeys) {
      const llvm::json::Array* sizes = arguments.getArray(key);
      if (sizes != nullptr && !sizes->empty()) {
        clues.sizes.insert(std::ssize(*sizes));
      }
    }
    if (const auto source = arguments.getInteger("src")) {
      clues.least_size =
          std::max(clues.least_size, std::min(*source, kMaxBytes) + 1);
    }
  }
  return groups;
}

Graph LowerCollectives(Graph graph, std::span<const uint32_t> members) {
  EntryPoint& entry = graph.entry_points.front();
  MarkReceivers(graph, entry);
  entry.nodes = TransferScheduler(graph, members).Run(entry.nodes);
  return graph;
}

}  // namespace memplan::pt2
