// kFill, kElementwise and kChain.

#include <type_traits>
#include <utility>

#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/kernels.h"
#include "runtime/math/attributes.h"
#include "runtime/math/function.h"

namespace memplan::cuda {
namespace {

constexpr int kMaxArity = 3;

template <typename T>
struct FillArguments {
  Packs<1> packs;
  Elements y;
  T first;
  T step;
  bool counts;  // Only with packs of one element, in C order.
};

template <typename T, int Width>
__global__ void __launch_bounds__(kBlockThreads)
    FillKernel(const FillArguments<T> a) {
  ForEachIndex(a.packs.count(), [&](int64_t index) {
    const T value =
        a.counts ? math::Add(a.first, math::Mul(static_cast<T>(index), a.step))
                 : a.first;
    T values[Width];
    MEMPLAN_UNROLLED
    for (int i = 0; i < Width; ++i) values[i] = value;
    a.y.Store(a.packs.At(index)[0], values);
  });
}

template <typename T, int Width>
Status FillIn(const Call& call, const Context& context) {
  const TensorRef& y = call.operands[0];
  const auto literals = AsSpan(call.attributes->literals());
  const bool counts = literals.size() == 2;
  const FillArguments<T> a{{counts ? math::SpaceOf<1>({&y}, 0, y.rank())
                                   : math::MemoryOrderSpace<1>({&y}),
                            Width},
                           Elements(y),
                           math::ValueOf<T>(literals.front()),
                           math::ValueOf<T>(literals.back()),
                           counts};
  return LaunchThreads(FillKernel<T, Width>, a.packs.count(), context, a);
}

// The functions that one kernel holds.
template <Function... F>
struct Functions {
  static bool Has(Function function) { return ((function == F) || ...); }

  // Leaves the results in x[0].
  template <typename T, int Width>
  __device__ __forceinline__ static void Apply(Function function,
                                               T (&x)[kMaxArity][Width]) {
    (void)((function == F && (ApplyOne<F>(x), true)) || ...);
  }

  template <Function G, typename T, int Width>
  __device__ __forceinline__ static void ApplyOne(T (&x)[kMaxArity][Width]) {
    MEMPLAN_UNROLLED
    for (int i = 0; i < Width; ++i) {
      x[0][i] = math::Apply<G>(x[0][i], x[1][i], x[2][i]);
    }
  }
};

template <size_t... F>
Functions<static_cast<Function>(F)...> Numbered(std::index_sequence<F...>);

using AllFunctions = decltype(Numbered(
    std::make_index_sequence<static_cast<size_t>(Function::MAX) + 1>()));

// What models spend time on, commonest first. Only these are unrolled over a
// pack: the likes of pow and tan would cost the kernel its occupancy.
using CommonFunctions =
    Functions<Function::kMul, Function::kAdd, Function::kRelu, Function::kSilu,
              Function::kNeg, Function::kSub, Function::kDiv, Function::kMulAdd,
              Function::kWhere, Function::kSigmoid, Function::kGelu,
              Function::kGeluTanh, Function::kTanh, Function::kErf,
              Function::kExp, Function::kSqrt, Function::kRsqrt, Function::kAbs,
              Function::kClamp, Function::kMinimum, Function::kMaximum,
              Function::kLeakyRelu, Function::kHardSigmoid,
              Function::kHardSwish, Function::kLerp>;

// For an `exponent` of 2 or 3.
template <typename T>
__device__ __forceinline__ T SmallPowerOf(T base, int exponent) {
  const T square = math::Mul(base, base);
  return exponent == 2 ? square : math::Mul(square, base);
}

template <typename T>
struct ElementwiseArguments {
  Packs<1 + kMaxArity> packs;
  Elements y;
  // A slot without an operand takes its literal.
  Elements operands[kMaxArity];
  T literals[kMaxArity] = {};
  Function function = Function::kNeg;
  // 2 or 3 to take that power by multiplying, in place of `function`.
  int power = 0;
};

template <typename T, int Width, typename Held>
__global__ void __launch_bounds__(kBlockThreads)
    ElementwiseKernel(const ElementwiseArguments<T> a) {
  ForEachIndex(a.packs.count(), [&](int64_t index) {
    const auto pack = a.packs.At(index);
    T x[kMaxArity][Width];
    MEMPLAN_UNROLLED
    for (int slot = 0; slot < kMaxArity; ++slot) {
      a.operands[slot].LoadOr(a.literals[slot], pack[1 + slot], x[slot]);
    }
    if (a.power == 0) {
      Held::Apply(a.function, x);
    } else {
      MEMPLAN_UNROLLED
      for (int i = 0; i < Width; ++i) x[0][i] = SmallPowerOf(x[0][i], a.power);
    }
    a.y.Store(pack[0], x[0]);
  });
}

template <typename T, int Width, typename Held>
Status ElementwiseIn(const Call& call, const Context& context, int power) {
  const TensorRef& y = call.operands.back();
  ElementwiseArguments<T> a;
  a.y = Elements(y);
  a.function = call.attributes->function();
  a.power = power;
  bool is_literal[kMaxArity] = {};
  for (const fb::Literal& literal : AsSpan(call.attributes->literals())) {
    is_literal[literal.slot()] = true;
    a.literals[literal.slot()] = math::ValueOf<T>(literal);
  }
  math::Walkers<1 + kMaxArity> tensors{&y};
  for (size_t slot = 0, next = 0; slot < Arity(a.function); ++slot) {
    if (is_literal[slot]) continue;
    tensors[1 + slot] = &call.operands[next++];
    a.operands[slot] = Elements(*tensors[1 + slot]);
  }
  a.packs = {math::MemoryOrderSpace<1 + kMaxArity>(tensors), Width};
  return LaunchThreads(ElementwiseKernel<T, Width, Held>, a.packs.count(),
                       context, a);
}

constexpr int kChainWalkers = 1 + kMaxChainInputs;

template <typename T>
struct ChainArguments {
  Packs<kChainWalkers> elements;
  Elements y;
  Elements inputs[kMaxChainInputs];
  T literals[kMaxChainLiterals] = {};
  math::Operation links[kMaxChainLinks];
  int input_count = 0;
  int literal_count = 0;
  int link_count = 0;
};

// A thread for each element, which reads all its inputs before it writes.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    ChainKernel(const ChainArguments<T> a) {
  // Links pick values at run time, so these live in local memory.
  T values[kMaxChainInputs + kMaxChainLiterals + kMaxChainLinks];
  for (int i = 0; i < a.literal_count; ++i) {
    values[a.input_count + i] = a.literals[i];
  }
  ForEachIndex(a.elements.count(), [&](int64_t index) {
    const auto at = a.elements.At(index).offsets;
    MEMPLAN_ROLLED
    for (int i = 0; i < a.input_count; ++i) {
      values[i] = a.inputs[i].template Get<T>(at[1 + i]);
    }
    T result = 0;
    MEMPLAN_ROLLED
    for (int i = 0; i < a.link_count; ++i) {
      const math::Operation& link = a.links[i];
      T x[kMaxArity][1] = {{values[link.arguments[0]]},
                           {values[link.arguments[1]]},
                           {values[link.arguments[2]]}};
      if (link.power != 0) {
        x[0][0] = SmallPowerOf(x[0][0], link.power);
      } else if (!link.cast) {
        AllFunctions::Apply(link.function, x);
      }
      result = x[0][0];
      if (link.rounds) {
        result = math::VisitDType(link.dtype, [result](auto zero) {
          return math::Cast<T>(math::Cast<decltype(zero)>(result));
        });
      }
      values[a.input_count + a.literal_count + i] = result;
    }
    a.y.Set(at[0], result);
  });
}

template <typename T>
Status ChainIn(const Call& call, const Context& context) {
  const TensorRef& y = call.operands.back();
  ChainArguments<T> a;
  a.y = Elements(y);
  math::Walkers<kChainWalkers> tensors{&y};
  for (const TensorRef& x : call.operands.first(call.operands.size() - 1)) {
    tensors[1 + a.input_count] = &x;
    a.inputs[a.input_count++] = Elements(x);
  }
  for (const fb::Literal& literal : AsSpan(call.attributes->literals())) {
    a.literals[a.literal_count++] = math::ValueOf<T>(literal);
  }
  a.link_count = static_cast<int>(call.attributes->links()->size());
  for (int i = 0; i < a.link_count; ++i) {
    a.links[i] = math::OperationOf(call, i);
  }
  a.elements = {math::MemoryOrderSpace<kChainWalkers>(tensors), 1};
  return LaunchThreads(ChainKernel<T>, a.elements.count(), context, a);
}

}  // namespace

Status Fill(const Call& call, const Context& context) noexcept {
  const DType dtype = call.operands[0].dtype;
  if (IsNarrowFloat(dtype) && call.attributes->literals()->size() == 1) {
    return FillIn<float, kPackWidth>(call, context);
  }
  return IsFloat(dtype) ? FillIn<double, 1>(call, context)
                        : FillIn<int64_t, 1>(call, context);
}

Status Elementwise(const Call& call, const Context& context) noexcept {
  const fb::Attributes& attributes = *call.attributes;
  if (attributes.compute() == DType::kF32) {
    const int power = math::SmallPower(attributes);
    if (power != 0 || CommonFunctions::Has(attributes.function())) {
      return ElementwiseIn<float, kPackWidth, CommonFunctions>(call, context,
                                                               power);
    }
  }
  return math::VisitWidened(attributes.compute(), [&](auto zero) {
    return ElementwiseIn<decltype(zero), 1, AllFunctions>(call, context, 0);
  });
}

Status Chain(const Call& call, const Context& context) noexcept {
  return math::VisitWidened(call.attributes->compute(), [&](auto zero) {
    return ChainIn<decltype(zero)>(call, context);
  });
}

}  // namespace memplan::cuda
