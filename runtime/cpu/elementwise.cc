// kCopy, kFill, kElementwise and kChain.

#include <array>
#include <cstring>
#include <type_traits>
#include <utility>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/vectorised.h"
#include "runtime/cpu/walk.h"
#include "runtime/math/attributes.h"
#include "runtime/math/function.h"

namespace memplan::cpu {
namespace {

constexpr int kMaxArity = 3;

template <typename T>
using Loop = void (*)(const T* a, const T* b, const T* c, int64_t count, T* y);

// y may be any of the arguments, but overlaps none otherwise.
template <Function F, typename T>
void PlainLoop(const T* a, const T* b, const T* c, int64_t count, T* y) {
  for (int64_t i = 0; i < count; ++i) y[i] = math::Apply<F>(a[i], b[i], c[i]);
}

template <Function F>
MEMPLAN_VECTORISED void VectorLoop(const float* a, const float* b,
                                   const float* c, int64_t count, float* y) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) y[i] = math::Apply<F>(a[i], b[i], c[i]);
}

template <typename T, size_t... F>
constexpr std::array<Loop<T>, sizeof...(F)> Loops(std::index_sequence<F...>) {
  if constexpr (std::is_same_v<T, float>) {
    return {&VectorLoop<static_cast<Function>(F)>...};
  } else {
    return {&PlainLoop<static_cast<Function>(F), T>...};
  }
}

template <int Exponent, typename T>
MEMPLAN_VECTORISED void PowerLoop(const T* a, const T*, const T*, int64_t count,
                                  T* y) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    y[i] = Exponent == 2 ? a[i] * a[i] : a[i] * a[i] * a[i];
  }
}

// ONNX keeps even a constant exponent in a tensor. Each element's bits depend
// on its own exponent alone, however the work is cut.
void AnyPowerLoop(const float* a, const float* b, const float*, int64_t count,
                  float* y) {
  for (int64_t i = 0; i < count; ++i) {
    const float square = a[i] * a[i];
    y[i] = b[i] == 2   ? square
           : b[i] == 3 ? square * a[i]
                       : math::Apply<Function::kPow>(a[i], b[i], b[i]);
  }
}

template <typename T>
void PassOn(const T* a, const T*, const T*, int64_t count, T* y) {
  std::memmove(y, a, count * sizeof(T));
}

template <typename T>
Loop<T> ChooseLoop(Function function, [[maybe_unused]] int power) {
  if constexpr (std::is_same_v<T, float>) {
    if (power != 0) return power == 2 ? &PowerLoop<2, T> : &PowerLoop<3, T>;
    if (function == Function::kPow) return &AnyPowerLoop;
  }
  static constexpr auto kLoops = Loops<T>(
      std::make_index_sequence<static_cast<size_t>(Function::MAX) + 1>());
  return kLoops[static_cast<size_t>(function)];
}

// As a chain of one link, it would take half as long again on short rows.
template <typename T>
void ElementwiseIn(const Call& call, Context& context) {
  const auto arity = static_cast<int>(Arity(call.attributes->function()));
  const Loop<T> loop = ChooseLoop<T>(call.attributes->function(),
                                     math::OnlyOperationOf(call).power);
  const TensorRef& y = call.operands.back();

  std::array<const fb::Literal*, kMaxArity> literals{};
  for (const fb::Literal& literal : AsSpan(call.attributes->literals())) {
    literals[literal.slot()] = &literal;
  }
  Walkers<1 + kMaxArity> tensors{&y};
  for (int slot = 0, next = 0; slot < arity; ++slot) {
    if (literals[slot] == nullptr) tensors[1 + slot] = &call.operands[next++];
  }
  const auto space = MemoryOrderSpace<1 + kMaxArity>(tensors);

  context.ParallelFor(space.count, 1, [&](int64_t begin, int64_t end, int) {
    alignas(64) T blocks[kMaxArity][kBlock];
    alignas(64) T results[kBlock];
    std::array<const T*, kMaxArity> arguments{blocks[0], blocks[1], blocks[2]};
    for (int slot = 0; slot < arity; ++slot) {
      if (literals[slot] == nullptr) continue;
      std::fill_n(blocks[slot], std::min(kBlock, end - begin),
                  math::ValueOf<T>(*literals[slot]));
    }
    ForEachRun(space, {}, begin, end, [&](const auto& run) {
      for (int slot = 0; slot < kMaxArity; ++slot) {
        if (slot >= arity) {
          arguments[slot] = arguments[0];
        } else if (const TensorRef* x = tensors[1 + slot]) {
          arguments[slot] = Read(run.In(*x, 1 + slot), run.count, blocks[slot]);
        }
      }
      const Row row = run.In(y, 0);
      T* staged = Staging(row, results);
      loop(arguments[0], arguments[1], arguments[2], run.count, staged);
      Store(staged, run.count, row);
    });
  });
}

// Runs each link over a block that stays in the first-level cache. Only the
// last link writes y, so y may be any input.
template <typename T>
class ChainRunner {
 public:
  explicit ChainRunner(const Call& call)
      : inputs_(call.operands.first(call.operands.size() - 1)),
        y_(call.operands.back()),
        literals_(AsSpan(call.attributes->literals())),
        links_(call.attributes->links()->size()) {
    for (size_t i = 0; i < links_; ++i) {
      const math::Operation& link = operations_[i] = math::OperationOf(call, i);
      loops_[i] =
          link.cast ? &PassOn<T> : ChooseLoop<T>(link.function, link.power);
    }
  }

  // On the calling thread if there is no context.
  void RunAll(Context* context) const {
    Walkers<kWalkers> tensors{&y_};
    for (size_t i = 0; i < inputs_.size(); ++i) tensors[1 + i] = &inputs_[i];
    const auto space = MemoryOrderSpace<kWalkers>(tensors);
    const auto body = [&](int64_t begin, int64_t end, int) {
      alignas(64) T blocks[kValues][kLength];
      for (size_t i = 0; i < literals_.size(); ++i) {
        std::fill_n(blocks[inputs_.size() + i], std::min(kLength, end - begin),
                    math::ValueOf<T>(literals_[i]));
      }
      ForEachRun(space, {}, begin, end, [&](Run<kWalkers> run) {
        for (int64_t left = run.count; left > 0; left -= run.count) {
          run.count = std::min(left, kLength);
          Evaluate(run, blocks);
          run.offsets.Advance(run.strides, run.count);
        }
      });
    };
    if (context == nullptr) return body(0, space.count, 0);
    context->ParallelFor(space.count, 1, body);
  }

 private:
  static constexpr int kWalkers = 1 + kMaxChainInputs;
  static constexpr size_t kValues =
      kMaxChainInputs + kMaxChainLiterals + kMaxChainLinks;
  static constexpr int64_t kLength = 2048 / sizeof(T);

  static void RoundTo(DType dtype, int64_t count, T* values) {
    alignas(64) std::byte stored[kLength * sizeof(int64_t)];
    Store(values, count, {stored, dtype, 1});
    Load({stored, dtype, 1}, count, values);
  }

  void Evaluate(const Run<kWalkers>& run, T (*blocks)[kLength]) const {
    std::array<const T*, kValues> values;
    int next = 0;
    for (const TensorRef& x : inputs_) {
      values[next] = Read(run.In(x, 1 + next), run.count, blocks[next]);
      ++next;
    }
    for (size_t i = 0; i < literals_.size(); ++i, ++next)
      values[next] = blocks[next];
    const Row row = run.In(y_, 0);
    for (size_t i = 0; i < links_; ++i, ++next) {
      const math::Operation& link = operations_[i];
      T* results = i + 1 == links_ ? Staging(row, blocks[next]) : blocks[next];
      const auto [a, b, c] = link.arguments;
      loops_[i](values[a], values[b], values[c], run.count, results);
      if (link.rounds) RoundTo(link.dtype, run.count, results);
      values[next] = results;
    }
    Store(values[next - 1], run.count, row);
  }

  std::span<const TensorRef> inputs_;
  const TensorRef& y_;
  std::span<const fb::Literal> literals_;
  size_t links_;
  std::array<math::Operation, kMaxChainLinks> operations_;
  std::array<Loop<T>, kMaxChainLinks> loops_{};
};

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
  const auto space = MemoryOrderSpace<2>({&y, &x});
  ParallelForEachRun(context, space, [&](const Run<2>& run) {
    const Row from = run.In(x, 1);
    const Row to = run.In(y, 0);
    if (x.dtype == y.dtype) return CopyRow(from, run.count, to);
    VisitWidened(x.dtype, [&](auto zero) {
      // Always through the block: in place, x and y are the same bytes as
      // different types.
      alignas(64) decltype(zero) block[kBlock];
      Load(from, run.count, block);
      Store(block, run.count, to);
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
  VisitWidened(call.attributes->compute(), [&](auto zero) {
    ElementwiseIn<decltype(zero)>(call, context);
  });
  return {};
}

Status Chain(const Call& call, Context& context) {
  VisitWidened(call.attributes->compute(), [&](auto zero) {
    ChainRunner<decltype(zero)>(call).RunAll(&context);
  });
  return {};
}

void Activate(const Call& product, float* values, int64_t rows, int64_t columns,
              int64_t pitch) {
  const std::array shape = {rows, columns};
  const std::array<int64_t, 2> strides = {pitch, 1};
  const math::ActivationCall activation(
      product,
      {{{DType::kF32, shape, strides}}, reinterpret_cast<std::byte*>(values)});
  ChainRunner<float>(activation.call()).RunAll(nullptr);
}

}  // namespace memplan::cpu
