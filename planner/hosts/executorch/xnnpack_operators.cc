#include "planner/hosts/executorch/xnnpack_operators.h"

#include <algorithm>

#include "llvm/ADT/STLExtras.h"
#include "planner/hosts/executorch/heap.h"
#include "schema/limits.h"

namespace memplan::pte::xnnpack {
namespace {

// An operator's structures with their heap blocks: those that all have, and
// what a window and a product add.
constexpr int64_t kOperatorBytes = 896;
constexpr int64_t kWindowBytes = 384;
constexpr int64_t kProductBytes = 1280;
// Kernels may read this far past the end of a row.
constexpr int64_t kOverreadBytes = 16;
// The first use of a kernel packs a sample, by which a cache knows its layout.
constexpr int64_t kSampleBytes = 20 << 10;
constexpr int64_t kTransposedSampleBytes = 192 << 10;

class OperatorSizer {
 public:
  OperatorSizer(const Graph& graph, const Node& node,
                const Processor& processor)
      : graph_(graph),
        node_(node),
        processor_(processor),
        input_(graph.values[node.inputs[0]]),
        result_(graph.values[node.outputs[0]]),
        type_(node.quantises ? Type::kDynamic8 : input_.type),
        taps_(CappedProduct({node.windows[0].size, node.windows[1].size})) {}

  OperatorMemory Size() {
    memory_.own_bytes = kOperatorBytes;
    memory_.loading_bytes = node_.tabulating_bytes;
    switch (node_.kind) {
      case Kind::kUnary:
      case Kind::kClamp:
      case Kind::kSoftmax:
        // A table, of bytes or for a softmax of words.
        if (type_ == Type::kInt8)
          Keep(node_.kind == Kind::kSoftmax ? 1024 : 256);
        break;
      case Kind::kLinear:
      case Kind::kMatmul:
        SizeProduct();
        break;
      case Kind::kConv:
        SizeConv();
        break;
      case Kind::kTransposedConv:
        SizeTransposedConv();
        break;
      case Kind::kAveragePool:
      case Kind::kMaxPool:
      case Kind::kArgMaxPool:
        SizePool();
        break;
      case Kind::kMean:
        memory_.own_bytes += kWindowBytes;
        KeepZeros(input_.shape.back());
        if (type_ != Type::kF32) {
          memory_.scratch_bytes = 4 * result_.elements() + kOverreadBytes;
        }
        break;
      case Kind::kResize:
        // For each pixel, four neighbours and two weights.
        memory_.own_bytes += kWindowBytes;
        KeepPointers(4 * pixels());
        Keep(2 * pixels() * (type_ == Type::kF32 ? 4 : 2));
        break;
      case Kind::kPad:
        memory_.own_bytes += kWindowBytes;
        break;
      case Kind::kConcat:
        memory_.own_bytes *= std::ssize(node_.inputs);
        break;
      case Kind::kBinary:
      case Kind::kBound:
      case Kind::kCopy:
      case Kind::kQuantise:
      case Kind::kReshape:
      case Kind::kTranspose:
      case Kind::kSlice:
        break;
    }
    return memory_;
  }

 private:
  const Value& weights() const { return graph_.values[node_.inputs[1]]; }

  // Of one image of the result.
  int64_t pixels() const {
    return CappedProduct({result_.shape[1], result_.shape[2]});
  }

  void Keep(int64_t bytes) { memory_.own_bytes += AlignedHeapBlock(bytes); }
  void KeepPointers(int64_t count) {
    memory_.pointer_bytes += AlignedHeapBlock(count * kPointerBytes);
  }

  // They stand for a pixel of the padding. A dynamically quantised image has a
  // zero point of its own.
  void KeepZeros(int64_t channels) {
    const int64_t copies = type_ == Type::kDynamic8 ? input_.shape[0] + 1 : 1;
    memory_.own_bytes += CappedProduct(
        {copies, AlignedHeapBlock(BytesOf(type_, channels) + kOverreadBytes)});
  }

  // Neighbouring windows share the pointers to their common columns.
  int64_t PointersForRows(int64_t rows) const {
    const Window& across = node_.windows[1];
    const int64_t step = across.dilation > 1
                             ? across.size
                             : std::min(across.stride, across.size);
    const int64_t columns =
        across.size + CappedProduct({result_.shape[2] - 1, step});
    return CappedProduct({rows, node_.windows[0].size, columns});
  }

  bool HasFloatWeights() const {
    return weights().type != Type::kInt8 && weights().type != Type::kInt4;
  }

  Tile ChooseTile() const {
    if (type_ == Type::kDynamic8) {
      Tile tile = weights().type == Type::kInt4 ? processor_.dynamic4
                                                : processor_.dynamic8;
      // Only KleidiAI's kernels are deeper, and they take no windows.
      if (taps_ > 1) tile.depth = std::min<int64_t>(tile.depth, 8);
      return tile;
    }
    if (type_ == Type::kInt8) return processor_.int8;
    if (type_ == Type::kF16) return processor_.f16;
    const bool narrow = type_ == Type::kF32 && HasFloatWeights() &&
                        node_.kind != Kind::kMatmul &&
                        node_.width < processor_.f32.width;
    return narrow ? processor_.narrow_f32 : processor_.f32;
  }

  // Each output channel has its weights and, `biases` times, a bias and scales.
  int64_t PackedBytes(int64_t channels, int64_t depth, int64_t biases = 1) {
    int64_t beside = 4;
    if (!HasFloatWeights()) beside += type_ == Type::kDynamic8 ? 8 : 4;
    if (weights().group_size != 0) {
      beside += 2 * DivideUp(depth, weights().group_size);
    }
    const Type stored = HasFloatWeights() ? type_ : weights().type;
    if (stored != weights().type) {
      memory_.loading_bytes = HeapBlock(BytesOf(stored, weights().elements()));
    }
    // Scales and biases may pass through arrays of their own.
    memory_.loading_bytes +=
        2 * AlignedHeapBlock(4 * channels) +
        (node_.kind == Kind::kTransposedConv ? kTransposedSampleBytes
                                             : kSampleBytes);
    return CappedProduct(
        {channels, BytesOf(stored, depth) + CappedProduct({beside, biases})});
  }

  int64_t PackedTiles(const Tile& tile, int64_t biases = 1) {
    memory_.own_bytes += kWindowBytes + kProductBytes;
    return PackedBytes(
        CappedProduct({node_.groups, RoundUp(node_.width, tile.width)}),
        CappedProduct({taps_, RoundUp(node_.depth, tile.depth)}), biases);
  }

  void SizeProduct() {
    const Tile tile = ChooseTile();
    const int64_t packed = PackedTiles(tile);
    if (llvm::all_of(llvm::drop_begin(node_.inputs),
                     [&](uint32_t v) { return graph_.values[v].constant; })) {
      memory_.packed_bytes = AlignedHeapBlock(packed);
    } else {
      memory_.scratch_bytes = RoundUp(packed, 64);
    }
    if (!node_.quantises) return;
    // With few threads it holds only a tile's rows for each.
    const int64_t rows = input_.elements() / std::max<int64_t>(node_.depth, 1);
    memory_.scratch_bytes += CappedProduct(
        {RoundUp(rows, tile.rows), RoundUp(node_.depth, tile.depth) + 8});
  }

  void SizeConv() {
    constexpr int64_t kSmallKernel = 9;
    constexpr int64_t kLargeKernel = 25;
    if (node_.depth == 1 && node_.width == 1 && taps_ <= kLargeKernel &&
        type_ != Type::kDynamic8) {
      const int64_t taps = taps_ <= kSmallKernel ? kSmallKernel : kLargeKernel;
      const int64_t channels =
          RoundUp(node_.groups, processor_.depthwise_channels);
      memory_.own_bytes += kWindowBytes + kProductBytes;
      memory_.packed_bytes = AlignedHeapBlock(PackedBytes(channels, taps));
      KeepPointers(PointersForRows(result_.shape[1]) + taps);
      KeepZeros(channels);
      return;
    }
    SizeIndirectProduct();
  }

  // It has a pointer for each tap of each pixel.
  void SizeIndirectProduct() {
    const Tile tile = ChooseTile();
    memory_.packed_bytes = AlignedHeapBlock(PackedTiles(tile));
    KeepPointers(CappedProduct({taps_, pixels() + tile.rows}));
    KeepZeros(RoundUp(node_.depth, tile.depth));
  }

  // With strides, it is one convolution for each phase of them.
  void SizeTransposedConv() {
    constexpr int64_t kPhaseBytes = 72;
    const auto& [down, across] = node_.windows;
    const int64_t phases = CappedProduct({down.stride, across.stride});
    if (phases == 1 || llvm::any_of(node_.windows, [](const Window& window) {
          return window.dilation > 1 || window.stride > window.size;
        })) {
      SizeIndirectProduct();
      return;
    }
    const Tile tile = ChooseTile();
    memory_.packed_bytes = AlignedHeapBlock(PackedTiles(tile, phases));
    Keep(phases * kPhaseBytes);
    const int64_t columns =
        DivideUp(result_.shape[2], across.stride) + tile.rows - 1;
    KeepPointers(
        CappedProduct({taps_, result_.shape[1], across.stride, columns}));
    KeepZeros(RoundUp(node_.depth, tile.depth));
  }

  void SizePool() {
    memory_.own_bytes += kWindowBytes;
    int64_t rows = result_.shape[1];
    if (node_.kind == Kind::kAveragePool) {
      // The rows that touch no padding share their pointers.
      rows = node_.windows[0].padding / node_.windows[0].stride + 3;
      KeepZeros(input_.shape[3]);
      if (node_.windows[0].padding + node_.windows[1].padding > 0) {
        Keep(BytesOf(type_, pixels()));
      }
    }
    KeepPointers(PointersForRows(rows) + taps_);
  }

  const Graph& graph_;
  const Node& node_;
  const Processor& processor_;
  const Value& input_;
  const Value& result_;
  // Of the input, as the kernel reads it.
  const Type type_;
  // The places of a window.
  const int64_t taps_;
  OperatorMemory memory_;
};

}  // namespace

OperatorMemory MemoryOf(const Graph& graph, const Node& node,
                        const Processor& processor) {
  return OperatorSizer(graph, node, processor).Size();
}

}  // namespace memplan::pte::xnnpack
