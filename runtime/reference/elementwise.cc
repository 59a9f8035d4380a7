// The kernels that take one element at a time.

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "runtime/math/attributes.h"
#include "runtime/math/function.h"
#include "runtime/reference/elements.h"
#include "runtime/reference/kernels.h"
#include "runtime/reference/runs.h"

namespace memplan::reference {
namespace {

// Whether its code is small: it calls no elementary function, and no fmod.
constexpr bool IsSmall(Function function) {
  using enum fb::Function;
  constexpr Function kLarge[] = {
      kExp,   kExpm1, kLog,      kLog1p,    kLog2,      kSin,      kCos,  kTan,
      kTanh,  kErf,   kSigmoid,  kSilu,     kGelu,      kGeluTanh, kMish, kPow,
      kAtan2, kElu,   kSoftplus, kDivFloor, kRemainder, kFmod};
  return std::ranges::count(kLarge, function) == 0;
}

template <typename T>
using Formula = T (*)(T a, T b, T c);

// By Function. Unless `All`, only the small ones, so that no other is linked.
template <typename T, bool All>
constexpr auto kFormulas = []<size_t... F>(std::index_sequence<F...>) {
  return std::array<Formula<T>, sizeof...(F)>{
      (All || IsSmall(static_cast<Function>(F))
           ? &math::Apply<static_cast<Function>(F), T>
           : nullptr)...};
}(std::make_index_sequence<static_cast<size_t>(Function::MAX) + 1>());

template <typename T>
T Evaluate(const math::Operation& link, const Formula<T>* formulas,
           const T* values) {
  T x = values[link.arguments[0]];
  if (std::is_same_v<T, float> && link.power != 0) {
    x = link.power == 2 ? x * x : x * x * x;
  } else if (!link.cast) {
    x = formulas[static_cast<size_t>(link.function)](
        x, values[link.arguments[1]], values[link.arguments[2]]);
  }
  if (!link.rounds) return x;
  alignas(int64_t) std::byte stored[sizeof(int64_t)];
  StoreElement(link.dtype, stored, x);
  return LoadElement<T>(link.dtype, stored);
}

template <typename T>
Status RunChain(const Call& call, const Formula<T>* formulas) {
  std::array<math::Operation, kMaxChainLinks> links;
  const size_t count = math::LinkCount(call);
  for (size_t i = 0; i < count; ++i) links[i] = math::OperationOf(call, i);
  const auto inputs = call.operands.first(call.operands.size() - 1);
  const TensorRef& y = call.operands.back();
  T values[kMaxChainInputs + kMaxChainLiterals + kMaxChainLinks];
  T* results = values + inputs.size();
  for (const fb::Literal& literal : AsSpan(call.attributes->literals())) {
    *results++ = math::ValueOf<T>(literal);
  }
  Runs runs(call.operands);
  do {
    const auto& [length, data, steps] = runs.run();
    for (ptrdiff_t at = 0; at < length; ++at) {
      size_t i = 0;
      for (; i < inputs.size(); ++i) {
        values[i] = LoadElement<T>(inputs[i].dtype, data[i] + at * steps[i]);
      }
      for (size_t link = 0; link < count; ++link) {
        results[link] = Evaluate(links[link], formulas, values);
      }
      StoreElement(y.dtype, data[i] + at * steps[i], results[count - 1]);
    }
  } while (runs.Next());
  return {};
}

template <typename T>
void FillWith(const Call& call) {
  const TensorRef& y = call.operands[FillOp::kY];
  const auto literals = AsSpan(call.attributes->literals());
  const T first = math::ValueOf<T>(literals.front());
  const T step = math::ValueOf<T>(literals.back());
  Place place;
  for (Walk walk(place, y.shape); walk; ++walk) {
    Set(y, place,
        literals.size() == 1
            ? first
            : math::Add(first, math::Mul(static_cast<T>(walk.index()), step)));
  }
}

using Mover = void (*)(const TensorRef& x, const TensorRef& y, const Place&);

void CopyElement(const TensorRef& x, const TensorRef& y, const Place& place) {
  if (x.dtype == y.dtype) {
    std::memmove(Address(y, place), Address(x, place), ElementBytes(x.dtype));
    return;
  }
  math::VisitWidened(x.dtype, [&](auto zero) {
    Set(y, place, Get<decltype(zero)>(x, place));
  });
}

void AddElement(const TensorRef& x, const TensorRef& y, const Place& place) {
  math::VisitWidened(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    Set(y, place, math::Add(Get<T>(y, place), Get<T>(x, place)));
  });
}

// The indices complete a value's place to its place in the table.
Status MoveIndexed(const Call& call, const TensorRef& values,
                   const TensorRef& table, Mover move) {
  Place place;
  for (Walk walk(place, values.shape); walk; ++walk) {
    const TensorRef* index = &call.operands[GatherOp::kIndices];
    for (size_t axis = values.rank(); axis < table.rank(); ++axis) {
      place[axis] = Get<int64_t>(*index++, place);
      if (!math::ResolveIndex(place[axis], table.shape[axis],
                              call.attributes->wrap_negative())) {
        return {Code::kIndexOutOfRange, "an index is out of range", call.step};
      }
    }
    move(call.operands.front(), call.operands.back(), place);
  }
  return {};
}

}  // namespace

Status Convert(const Call& call) {
  Place place;
  for (Walk walk(place, call.operands[CopyOp::kX].shape); walk; ++walk) {
    CopyElement(call.operands[CopyOp::kX], call.operands[CopyOp::kY], place);
  }
  return {};
}

Status Fill(const Call& call) {
  IsFloat(call.operands[FillOp::kY].dtype) ? FillWith<double>(call)
                                           : FillWith<int64_t>(call);
  return {};
}

bool IsArithmetic(const Call& call) {
  for (size_t i = 0; i < math::LinkCount(call); ++i) {
    const math::Operation link = math::OperationOf(call, i);
    if (!link.cast && link.power == 0 && !IsSmall(link.function)) return false;
  }
  return true;
}

Status Arithmetic(const Call& call) {
  return RunChain(call, kFormulas<float, false>.data());
}

Status FloatFormula(const Call& call) {
  return RunChain(call, kFormulas<float, true>.data());
}

Status DoubleFormula(const Call& call) {
  return RunChain(call, kFormulas<double, true>.data());
}

Status IntegerFormula(const Call& call) {
  return RunChain(call, kFormulas<int64_t, true>.data());
}

Status Gather(const Call& call) {
  return MoveIndexed(call, call.operands.back(), call.operands.front(),
                     CopyElement);
}

Status Scatter(const Call& call) {
  return MoveIndexed(call, call.operands.front(), call.operands.back(),
                     call.attributes->accumulate() ? AddElement : CopyElement);
}

Status CacheWrite(const Call& call) {
  using enum CacheWriteOp::Operand;
  const auto o = call.operands;
  for (const size_t which : {0, 1}) {
    const TensorRef& fresh = o[kK + which];
    const TensorRef& cache = o[kKeys + which];
    if (!cache.present()) continue;
    Place from;
    for (Walk walk(from, fresh.shape); walk; ++walk) {
      const Place token = {from[0], from[2]};
      if (Get<int64_t>(o[kKeeps], token) == 0) continue;
      Place to = {from[0], from[1], Get<int64_t>(o[kSlots], token), from[3]};
      if (!math::ResolveIndex(to[2], cache.shape[2], false)) {
        return {Code::kIndexOutOfRange, "an index is out of range", call.step};
      }
      std::memmove(Address(cache, to), Address(fresh, from),
                   ElementBytes(fresh.dtype));
    }
  }
  return {};
}

}  // namespace memplan::reference
