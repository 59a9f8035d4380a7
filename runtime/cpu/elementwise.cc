// kCopy, kFill, kElementwise and kChain.

#include <array>
#include <type_traits>
#include <utility>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/pieces.h"
#include "runtime/cpu/simd/functions.h"
#include "runtime/cpu/simd/moves.h"
#include "runtime/cpu/walk.h"
#include "runtime/math/attributes.h"
#include "runtime/math/function.h"

namespace memplan::cpu {
namespace {

template <typename T, T (*Formula)(T, T, T)>
void PlainLoop(const Source<T>* arguments, Size size, Sink<T> y) {
  for (int64_t row = 0; row < size.rows; ++row) {
    for (int64_t i = 0; i < size.columns; ++i) {
      const auto at = [&](const Source<T>& x) {
        return x.data[row * x.pitch + i * x.stride];
      };
      y.data[row * y.pitch + i] =
          Formula(at(arguments[0]), at(arguments[1]), at(arguments[2]));
    }
  }
}

template <typename T>
T First(T a, T, T) {
  return a;
}

template <typename T, size_t F>
constexpr Loop<T> PlainLoopOf() {
  constexpr auto kFunction = static_cast<Function>(F);
  if constexpr (std::is_same_v<T, float> ? HasVectorLoop(kFunction)
                : std::is_integral_v<T>  ? !TakesIntegers(kFunction)
                                         : !TakesFloats(kFunction)) {
    return nullptr;
  } else {
    return &PlainLoop<T, math::Apply<kFunction, T>>;
  }
}

template <typename T>
Loop<T> LoopOf(const math::Operation& link) {
  if constexpr (std::is_same_v<T, float>) {
    if (link.cast) {
      return [](const Source<T>* x, Size size, Sink<T> y) {
        Moves().copy(*x, size, y);
      };
    }
    if (HasVectorLoop(link.function)) return VectorLoop(link.function);
  }
  static constexpr auto kLoops = []<size_t... F>(std::index_sequence<F...>) {
    return std::array{PlainLoopOf<T, F>()...};
  }(std::make_index_sequence<kFunctionCount>());
  return link.cast ? &PlainLoop<T, First<T>>
                   : kLoops[static_cast<size_t>(link.function)];
}

// Runs each link over a piece that stays in the first-level cache. Only the
// last link writes y, so y may be any input.
template <typename T>
class ChainRunner {
 public:
  explicit ChainRunner(const Call& call)
      : inputs_(call.operands.size() - 1), links_(math::LinkCount(call)) {
    for (const fb::Literal& literal : AsSpan(call.attributes->literals())) {
      literals_[literal_count_++] = math::ValueOf<T>(literal);
    }
    for (size_t i = 0; i < links_; ++i) {
      const math::Operation link = math::OperationOf(call, i);
      const auto [a, b, c] = link.arguments;
      steps_[i] = {LoopOf<T>(link), {a, b, c}, link.rounds, link.dtype};
    }
  }

  // The most elements that a piece may have. Each input and link has a block.
  int64_t most() const {
    const auto blocks = static_cast<uint32_t>(inputs_ + links_);
    return std::min<int64_t>(kRoom / blocks / 16 * 16, kLongest);
  }

  // Whether sheets of T need no blocks, so that a piece may have any size.
  bool IsDirect() const { return links_ == 1 && !steps_[0].rounds; }

  // sheet_of(0) is y, and the inputs follow.
  template <typename Sheets>
  void Evaluate(Size size, const Sheets& sheet_of) const {
    alignas(64) T blocks[kRoom];
    const int64_t length = RoundUp(std::min(size.count(), kLongest), 16);
    T* block = blocks;
    Source<T> values[kMaxChainInputs + kMaxChainLiterals + kMaxChainLinks];
    Source<T>* next = values;
    for (size_t i = 0; i < inputs_; ++i, block += length) {
      *next++ = Read(sheet_of(1 + i), size, block);
    }
    for (size_t i = 0; i < literal_count_; ++i) *next++ = {&literals_[i], 0, 0};
    const Sheet y = sheet_of(0);
    for (size_t i = 0; i < links_; ++i, block += length) {
      const Step& step = steps_[i];
      const Sink<T> results = i + 1 == links_ && !step.rounds
                                  ? Staging(y, size, block)
                                  : Sink<T>{block, size.columns};
      const Source<T> arguments[] = {values[step.arguments[0]],
                                     values[step.arguments[1]],
                                     values[step.arguments[2]]};
      const auto joins = [&](const Source<T>& x) {
        return x.pitch == x.stride * size.columns;
      };
      const bool one_row = results.pitch == size.columns &&
                           std::ranges::all_of(arguments, joins);
      step.loop(arguments, one_row ? Size{1, size.count()} : size, results);
      if (step.rounds) RoundTo(step.dtype, size.count(), block);
      *next++ = results.AsSource();
    }
    Store(next[-1].data, size, y);
  }

 private:
  static constexpr uint32_t kRoom = 32768 / sizeof(T);
  static constexpr int64_t kLongest = kRoom / 4;

  struct Step {
    Loop<T> loop;
    uint8_t arguments[3];
    bool rounds;
    DType dtype;
  };

  static void RoundTo(DType dtype, int64_t count, T* values) {
    alignas(64) std::byte stored[kLongest * sizeof(int64_t)];
    Store(values, count, {stored, dtype, 1});
    Load({stored, dtype, 1}, count, values);
  }

  size_t inputs_;
  size_t links_;
  size_t literal_count_ = 0;
  T literals_[kMaxChainLiterals];
  Step steps_[kMaxChainLinks];
};

template <typename T>
void ChainIn(const Call& call, Context& context) {
  constexpr int kWalkers = 1 + kMaxChainInputs;
  Walkers<kWalkers> tensors{&call.operands.back()};
  for (size_t i = 1; i < call.operands.size(); ++i) {
    tensors[i] = &call.operands[i - 1];
  }
  const ChainRunner<T> chain(call);
  Pieces<kWalkers>(tensors, chain.most())
      .ParallelForEach(context, [&](const Piece<kWalkers>& piece) {
        chain.Evaluate(piece.size,
                       [&](int i) { return piece.In(*tensors[i], i); });
      });
}

template <typename T>
void FillIn(const Call& call, Context& context) {
  const TensorRef& y = call.operands[FillOp::kY];
  const auto literals = AsSpan(call.attributes->literals());
  const T first = math::ValueOf<T>(literals.front());
  const T step = math::ValueOf<T>(literals.back());
  const bool counts = literals.size() == 2;
  const auto space =
      counts ? SpaceOf<1>({&y}, 0, y.rank()) : MemoryOrderSpace<1>({&y});
  ParallelForEachRun(context, space, [&](const Run<1>& run) {
    T block[kBlock];
    if (!counts && y.dtype == DType::kF32 && run.strides[0] == 1) {
      const auto value = static_cast<float>(first);
      return Moves().copy({&value, 0, 0}, {1, run.count},
                          {run.In(y, 0).AsArray<float>(), 0});
    }
    for (int64_t i = 0; i < run.count; ++i) {
      const auto index = static_cast<T>(run.index + i);
      block[i] = counts ? math::Add(first, math::Mul(index, step)) : first;
    }
    Store(block, run.count, run.In(y, 0));
  });
}

}  // namespace

Status Copy(const Call& call, Context& context) {
  const TensorRef& x = call.operands[CopyOp::kX];
  const TensorRef& y = call.operands[CopyOp::kY];
  const bool casts = x.dtype != y.dtype;
  const Pieces<2> pieces({&y, &x}, casts ? kBlock : 4 * kBlock);
  pieces.ParallelForEach(context, [&](const Piece<2>& piece) {
    const Sheet from = piece.In(x, 1);
    const Sheet to = piece.In(y, 0);
    if (!casts) return CopySheet(from, piece.size, to);
    VisitWidened(x.dtype, [&](auto zero) {
      // Always through the block: in place, x and y are the same bytes as
      // different types.
      alignas(64) decltype(zero) block[kBlock];
      Load<decltype(zero)>(from, piece.size, {block, piece.size.columns});
      Store(block, piece.size, to);
    });
  });
  return {};
}

Status Fill(const Call& call, Context& context) {
  if (IsFloat(call.operands[FillOp::kY].dtype)) {
    FillIn<double>(call, context);
  } else {
    FillIn<int64_t>(call, context);
  }
  return {};
}

Status Elementwise(const Call& call, Context& context) {
  return Chain(call, context);
}

Status Chain(const Call& call, Context& context) {
  VisitWidened(call.attributes->compute(),
               [&](auto zero) { ChainIn<decltype(zero)>(call, context); });
  return {};
}

void Activate(const Call& product, float* values, int64_t rows, int64_t columns,
              int64_t pitch) {
  // Only its type is read.
  const math::ActivationCall activation(product, {{{DType::kF32}}});
  const ChainRunner<float> chain(activation.call());
  const auto evaluate = [&](int64_t row, int64_t column, Size size) {
    const Sheet sheet{
        {reinterpret_cast<std::byte*>(values + row * pitch + column)}, pitch};
    chain.Evaluate(size, [&](int) { return sheet; });
  };
  if (rows * columns == 0) return;
  if (chain.IsDirect()) return evaluate(0, 0, {rows, columns});
  const int64_t width = std::min(columns, chain.most());
  const int64_t height = chain.most() / width;
  for (int64_t row = 0; row < rows; row += height) {
    for (int64_t column = 0; column < columns; column += width) {
      evaluate(
          row, column,
          {std::min(height, rows - row), std::min(width, columns - column)});
    }
  }
}

}  // namespace memplan::cpu
