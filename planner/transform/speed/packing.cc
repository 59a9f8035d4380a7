// Stores products' weights in the order of the CPU's kernels.
#include <algorithm>
#include <cstring>
#include <map>
#include <memory>

#include "llvm/ADT/STLExtras.h"
#include "planner/build/views.h"
#include "planner/transform/speed/derived_weights.h"
#include "planner/transform/speed/handoffs.h"
#include "planner/transform/speed/speed.h"
#include "planner/transform/unused_storages.h"
#include "schema/panels.h"
#include "schema/support/error.h"

namespace memplan::speed {
namespace {

// Of one storage, which tiling or a model may have cut up.
constexpr size_t kMaxBlocks = 4096;
// So many words of each output are moved at a time, to stay in the cache.
constexpr int64_t kWordsAtOnce = 16;

// A part of a weight that one run of a product reads.
struct Block {
  // With the outputs first, and the other axes in their new order.
  Tensor source;
  // A group's outputs are cut into panels of `width`, and each is transposed in
  // words of so many elements.
  int64_t group_outputs = 1;
  int64_t width = kPanelWidth;
  int64_t word = 1;

  bool operator==(const Block&) const = default;
};

// How a product wants its weight. `node` reads it so, from offset 0.
struct Arrangement {
  Block block;
  Node node;
};

std::optional<Arrangement> Arrange(Node node, bool for_firmware) {
  Tensor& weight = node.operands[kProductWeight].tensor;
  const bool of_integers = node.op == Op::kIntegerConv;
  if (for_firmware && !of_integers) return std::nullopt;
  if (HasEmptyOperand(node) || !(of_integers || weight.dtype == DType::kF32 ||
                                 weight.dtype == DType::kBF16)) {
    return std::nullopt;
  }
  const Attributes& attributes = node.attributes;
  const auto rank = static_cast<int64_t>(weight.rank());
  const bool is_conv = IsConvolution(node);
  const int64_t groups = is_conv ? attributes.groups : 1;
  // The integer kernels also take several outputs for each input so.
  const bool depthwise =
      groups > 1 && weight.shape[1] == 1 && weight.dtype != DType::kI4x2 &&
      (weight.shape[0] == groups || (of_integers && !attributes.transposed));
  // The outputs, a convolution's taps, and then the inputs.
  Dims order = {rank - 1, rank - 2};
  if (is_conv) {
    const int64_t outputs = attributes.transposed && !depthwise ? 1 : 0;
    order = WithAxis(AxesFrom(2, rank), 0, outputs);
    order.push_back(1 - outputs);
  }
  Block block{weight};
  block.source.shape.clear();
  block.source.strides.clear();
  for (const int64_t axis : order) {
    block.source.shape.push_back(weight.shape[axis]);
    block.source.strides.push_back(weight.strides[axis]);
  }
  const Dims& shape = block.source.shape;
  Dims strides = ContiguousStrides(shape);
  const int64_t word = kPanelWordBytes / ElementBytes(weight.dtype);
  if (depthwise) {
    block.group_outputs = block.width = shape[0];
    for (int64_t& stride : strides) stride *= shape[0];
    strides[0] = 1;
  } else if (!for_firmware && shape.back() % word == 0 &&
             weight.dtype != DType::kI4x2) {
    block.group_outputs = shape[0] / groups;
    block.word = word;
    node.attributes.packed = true;
  } else if (of_integers) {
    // The kernel makes its own panels, most quickly from this order.
    block.width = 1;
  } else {
    return std::nullopt;
  }
  const Tensor old = weight;
  for (size_t i = 0; i < order.size(); ++i)
    weight.strides[order[i]] = strides[i];
  if (of_integers && !attributes.packed &&
      SameElements(old.layout(), weight.layout())) {
    return std::nullopt;
  }
  weight.offset = 0;
  if (SignatureFault(node)) return std::nullopt;
  return Arrangement{std::move(block), std::move(node)};
}

// Of the first output's elements, in their new order.
std::vector<int64_t> DepthOffsets(const Tensor& source) {
  std::vector<int64_t> offsets = {source.offset};
  for (size_t axis = 1; axis < source.rank(); ++axis) {
    std::vector<int64_t> finer;
    for (const int64_t offset : offsets) {
      for (int64_t i = 0; i < source.shape[axis]; ++i) {
        finer.push_back(offset + i * source.strides[axis]);
      }
    }
    offsets = std::move(finer);
  }
  return offsets;
}

template <size_t Bytes>
void StreamBlock(const Block& block, const char* data, ByteSink sink) {
  const std::vector<int64_t> offsets = DepthOffsets(block.source);
  const int64_t words = std::ssize(offsets) / block.word;
  const int64_t word = block.word;
  std::string panel;
  for (int64_t first = 0; first < block.source.shape[0];) {
    const int64_t width = std::min(
        block.width, block.group_outputs - first % block.group_outputs);
    panel.resize(width * offsets.size() * Bytes);
    char* const out = panel.data();
    for (int64_t begin = 0; begin < words; begin += kWordsAtOnce) {
      const int64_t end = std::min(begin + kWordsAtOnce, words);
      for (int64_t column = 0; column < width; ++column) {
        const int64_t start = (first + column) * block.source.strides[0];
        for (int64_t i = 0; i < word; ++i) {
          for (int64_t k = begin; k < end; ++k) {
            std::memcpy(out + ((k * width + column) * word + i) * Bytes,
                        data + (start + offsets[k * word + i]) * Bytes, Bytes);
          }
        }
      }
    }
    sink(panel);
    first += width;
  }
}

// Holds the whole of the source only if that comes in pieces.
llvm::Error StreamBlocks(const std::vector<Block>& blocks, size_t size_bytes,
                         llvm::function_ref<llvm::Error(ByteSink)> read,
                         ByteSink sink) {
  const auto stream = [&](std::string_view data) {
    // The weights file then reports the size.
    if (data.size() != size_bytes) return sink(data);
    for (const Block& block : blocks) {
      const int64_t bytes = ElementBytes(block.source.dtype);
      (bytes == 4   ? StreamBlock<4>
       : bytes == 2 ? StreamBlock<2>
                    : StreamBlock<1>)(block, data.data(), sink);
    }
  };
  std::string held;
  MEMPLAN_RETURN_IF_ERROR(read([&](std::string_view piece) {
    if (held.empty() && piece.size() == size_bytes) return stream(piece);
    held.reserve(size_bytes);
    held += piece;
  }));
  if (!held.empty()) stream(held);
  return llvm::Error::success();
}

void Rearrange(Storage& storage, std::vector<Block> list) {
  const auto blocks =
      std::make_shared<const std::vector<Block>>(std::move(list));
  const auto bytes = static_cast<size_t>(storage.size_bytes());
  storage.shape = {ElementCount(storage.shape)};
  if (storage.contents) {
    storage.contents = [=, read = storage.contents](ByteSink sink) {
      return StreamBlocks(*blocks, bytes, read, sink);
    };
  }
  if (storage.shard_contents) {
    storage.shard_contents = [=, read = storage.shard_contents](uint32_t shard,
                                                                ByteSink sink) {
      return StreamBlocks(
          *blocks, bytes, [&](ByteSink to) { return read(shard, to); }, sink);
    };
  }
}

// Lays the blocks that products read of one storage one after another.
class BlockList {
 public:
  explicit BlockList(const Graph& graph) : graph_(graph) {}

  int64_t elements() const { return elements_; }
  std::vector<Block>& blocks() { return blocks_; }

  // Points `weight` at the block. One that moves with variables is a block for
  // each of their values. False if there would be too many.
  bool Place(const Block& block, Tensor& weight) {
    std::vector<Block> parts = {block};
    parts[0].source.terms.clear();
    int64_t size = ElementCount(block.source.shape);
    for (Term& term : weight.terms) {
      const int64_t count = graph_.variables[Index(term.variable)].count;
      const size_t inner = parts.size();
      if (count > static_cast<int64_t>((kMaxBlocks - blocks_.size()) / inner) ||
          size > kMaxBytes / count) {
        return false;
      }
      for (size_t i = inner; i < inner * count; ++i) {
        parts.push_back(Block(parts[i - inner]));
        parts.back().source.offset += term.stride;
      }
      term.stride = std::exchange(size, size * count);
    }
    const auto known = llvm::find_if(
        placed_, [&](const auto& other) { return other.first == block; });
    if (known != placed_.end()) {
      weight.offset = known->second;
      return true;
    }
    weight.offset = elements_;
    placed_.emplace_back(block, elements_);
    elements_ += size;
    llvm::append_range(blocks_, parts);
    return blocks_.size() < kMaxBlocks && elements_ <= kMaxBytes;
  }

 private:
  const Graph& graph_;
  std::vector<std::pair<Block, int64_t>> placed_;
  std::vector<Block> blocks_;
  int64_t elements_ = 0;
};

// `users` are all that name the storage. False if it stays as it is.
bool Pack(Graph& graph, StorageId id, const std::vector<Node*>& users,
          bool for_firmware, Digest& digest) {
  Storage& storage = graph.storage(id);
  BlockList list(graph);
  std::vector<Node> packed;
  for (const Node* user : users) {
    std::optional<Arrangement> wanted = Arrange(*user, for_firmware);
    if (!wanted || wanted->block.source.dtype != storage.dtype ||
        !list.Place(wanted->block,
                    wanted->node.operands[kProductWeight].tensor)) {
      return false;
    }
    packed.push_back(std::move(wanted->node));
  }
  if (list.elements() != ElementCount(storage.shape)) return false;
  for (size_t i = 0; i < users.size(); ++i) *users[i] = std::move(packed[i]);
  for (const Block& block : list.blocks()) {
    AddToDigest(graph, block.source, digest);
    digest.AddNumber(block.source.shape[0]);
    digest.AddNumber(block.group_outputs);
    digest.AddNumber(block.width);
  }
  Rearrange(storage, std::move(list.blocks()));
  return true;
}

}  // namespace
}  // namespace memplan::speed

namespace memplan {

Rewritten PackWeights(Graph graph, bool for_firmware) {
  std::map<StorageId, std::vector<Node*>> products;
  for (EntryPoint& entry : graph.entry_points) {
    for (Node& node : entry.nodes) {
      if (!speed::IsProduct(node) && !speed::IsConvolution(node)) continue;
      const StorageId id = node.tensor(speed::kProductWeight).storage;
      if (graph.storage(id).space == Space::kWeight) {
        products[id].push_back(&node);
      }
    }
  }
  const std::vector<int64_t> counts = speed::CountOperands(graph);
  std::vector<OriginId> sites;
  Digest digest;
  for (const auto& [id, users] : products) {
    if (counts[Index(id)] == std::ssize(users) &&
        speed::Pack(graph, id, users, for_firmware, digest)) {
      sites.push_back(users.front()->origin);
    }
  }
  if (!sites.empty()) {
    TieToWeights(Format("packed={0:x-16}", digest.value()), graph);
  }
  return {std::move(graph), std::move(sites)};
}

}  // namespace memplan
