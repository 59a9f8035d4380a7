// kCopy, kFill and kElementwise.

#include <array>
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

template <typename T>
Loop<T> ChooseLoop(const fb::Attributes& attributes) {
  if constexpr (std::is_same_v<T, float>) {
    const int power = math::SmallPower(attributes);
    if (power != 0) return power == 2 ? &PowerLoop<2, T> : &PowerLoop<3, T>;
  }
  static constexpr auto kLoops = Loops<T>(
      std::make_index_sequence<static_cast<size_t>(Function::MAX) + 1>());
  return kLoops[static_cast<size_t>(attributes.function())];
}

template <typename T>
void ElementwiseIn(const Call& call, Context& context) {
  const auto arity = static_cast<int>(Arity(call.attributes->function()));
  const Loop<T> loop = ChooseLoop<T>(*call.attributes);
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

template <typename T>
void FillIn(const Call& call, Context& context) {
  const TensorRef& y = call.operands[0];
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
  const TensorRef& x = call.operands[0];
  const TensorRef& y = call.operands[1];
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
  if (IsFloat(call.operands[0].dtype)) {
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

}  // namespace memplan::cpu
