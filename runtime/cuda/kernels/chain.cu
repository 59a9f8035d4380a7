// kChain and kElementwise. A thread takes a pack through all the links, so each
// function and type is picked once for the pack. Links choose their arguments
// at run time, which registers do not allow, so values lie in shared memory.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "runtime/cuda/kernels/async_copy.cuh"
#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/kernels.h"
#include "runtime/math/attributes.h"
#include "runtime/math/function.h"

namespace memplan::cuda {
namespace {

constexpr int kChainThreads = 128;
constexpr int kWalkers = 1 + kMaxChainInputs;

struct ChainSource {
  enum class Kind : uint8_t { kSlot, kLiteral, kLastResult };

  Kind kind = Kind::kSlot;
  // Of the slot or the literal.
  uint8_t index = 0;
  // Whether the slot still holds the input of the same number.
  bool is_input = false;
};

struct ChainInstruction {
  math::Operation operation;
  ChainSource sources[3];
  uint8_t arity = 1;
  // Whether any link but the next reads the result, from `slot`.
  bool is_kept = false;
  uint8_t slot = 0;
};

// A chain as the kernel runs it: links whose values host code has given places,
// as a compiler gives them registers. Input i starts in slot i.
struct ChainProgram {
  static constexpr int kMaxSlots = kMaxChainInputs + kMaxChainLinks;

  explicit ChainProgram(const Call& call)
      : inputs(static_cast<int>(call.operands.size()) - 1),
        links(static_cast<int>(math::LinkCount(call))),
        slots(inputs) {
    const int first_result =
        inputs + static_cast<int>(AsSpan(call.attributes->literals()).size());
    // By the values' numbers.
    std::array<int, kMaxSlots + kMaxChainLiterals> last_reader{};
    std::array<uint8_t, kMaxSlots + kMaxChainLiterals> slot_of{};
    for (int i = 0; i < links; ++i) {
      code[i].operation = math::OperationOf(call, i);
      for (const int value : code[i].operation.arguments)
        last_reader[value] = i;
    }
    for (int i = 0; i < inputs; ++i) slot_of[i] = static_cast<uint8_t>(i);
    uint32_t taken = (1U << inputs) - 1;
    for (int i = 0; i < links; ++i) {
      ChainInstruction& link = code[i];
      const math::Operation& operation = link.operation;
      if (!operation.cast && operation.power == 0) {
        link.arity = static_cast<uint8_t>(Arity(operation.function));
      }
      for (int place = 0; place < 3; ++place) {
        const int value = operation.arguments[place];
        ChainSource& source = link.sources[place];
        if (value >= inputs && value < first_result) {
          source = {ChainSource::Kind::kLiteral,
                    static_cast<uint8_t>(value - inputs)};
        } else if (i > 0 && value == first_result + i - 1) {
          source = {ChainSource::Kind::kLastResult};
        } else {
          source = {ChainSource::Kind::kSlot, slot_of[value], value < inputs};
          if (last_reader[value] == i) taken &= ~(1U << slot_of[value]);
        }
      }
      link.is_kept = last_reader[first_result + i] > i + 1;
      if (!link.is_kept) continue;
      link.slot = static_cast<uint8_t>(std::countr_one(taken));
      slot_of[first_result + i] = link.slot;
      taken |= 1U << link.slot;
      slots = std::max(slots, link.slot + 1);
    }
  }

  int inputs;
  int links;
  int slots;
  ChainInstruction code[kMaxChainLinks];
};

// The functions that one kernel holds.
template <Function... F>
struct Functions {
  static bool Has(Function function) { return ((function == F) || ...); }

  template <typename T, int Width>
  __device__ __forceinline__ static void Apply(Function function,
                                               const T (&x)[3][Width],
                                               T (&y)[Width]) {
    (void)((function == F && (ApplyOne<F>(x, y), true)) || ...);
  }

  template <Function G, typename T, int Width>
  __device__ __forceinline__ static void ApplyOne(const T (&x)[3][Width],
                                                  T (&y)[Width]) {
    MEMPLAN_UNROLLED
    for (int i = 0; i < Width; ++i) {
      y[i] = math::Apply<G>(x[0][i], x[1][i], x[2][i]);
    }
  }
};

template <size_t... F>
Functions<static_cast<Function>(F)...> Numbered(std::index_sequence<F...>);

// Any chain, two elements at a time.
template <typename Value>
struct General {
  using T = Value;
  using Held = decltype(Numbered(
      std::make_index_sequence<static_cast<size_t>(Function::MAX) + 1>()));
  static constexpr int kWidth = 2;
  static constexpr int kSlots = ChainProgram::kMaxSlots;
  // That a multiprocessor is to hold.
  static constexpr int kBlocks = 4;
};

// What models spend their time on, commonest first. The likes of pow and tan,
// unrolled over a pack, would cost the kernel its occupancy.
struct Wide {
  using T = float;
  using enum fb::Function;
  using Held = Functions<kMul, kAdd, kSub, kDiv, kLerp, kMulAdd, kSilu,
                         kSigmoid, kExp, kSqrt, kRelu, kNeg, kWhere, kEq, kGelu,
                         kGeluTanh, kTanh, kErf, kRsqrt, kAbs, kClamp, kMinimum,
                         kMaximum, kLeakyRelu, kHardSigmoid, kHardSwish,
                         kReciprocal, kLog, kNe, kLt, kLe, kGt, kGe>;
  static constexpr int kWidth = kPackWidth;
  static constexpr int kSlots = 8;
  static constexpr int kBlocks = 6;
};

template <typename T>
struct ChainArguments {
  ChainProgram program;
  Packs<kWalkers> packs;
  Elements y;
  Elements inputs[kMaxChainInputs];
  T literals[kMaxChainLiterals] = {};
};

// One thread's slots. In the wide kernel, an input that can be moved 16 bytes
// at a time lies in its slot as it is stored, and all such are in flight
// together.
template <typename Form>
class Slots {
 public:
  using T = typename Form::T;
  static constexpr int kWidth = Form::kWidth;
  static constexpr bool kIsWide = std::is_same_v<Form, Wide>;
  static constexpr int kPieces = kIsWide ? 2 : 1;
  static constexpr int kPieceWidth = kWidth / kPieces;

  struct alignas(kPieceWidth * sizeof(T)) Piece {
    T of[kPieceWidth];
  };
  // Neighbouring threads have neighbouring pieces, which lie in other banks.
  using Storage = Piece[Form::kSlots][kPieces][kChainThreads];

  __device__ __forceinline__ explicit Slots(Storage& storage)
      : storage_(storage) {}

  // Complete after AwaitOwnCopies.
  __device__ __forceinline__ void StartLoad(int slot, const Elements& x,
                                            Strip strip) {
    T values[kWidth];
    if constexpr (kIsWide) {
      const bool narrow = x.dtype() == DType::kBF16 || x.dtype() == DType::kF16;
      const auto* first =
          x.As<const std::byte>() + strip.offset * (narrow ? 2 : 4);
      if (IsNarrowFloat(x.dtype()) && detail::IsWide(first, strip, kWidth)) {
        StartCopy(&At(slot, 0), first);
        if (!narrow) StartCopy(&At(slot, 1), first + kWideBytes);
        if (x.dtype() == DType::kBF16) bf16_inputs_ |= 1U << slot;
        if (x.dtype() == DType::kF16) f16_inputs_ |= 1U << slot;
        return;
      }
    }
    math::VisitDType(x.dtype(), [&](auto zero) {
      detail::LoadEach(x.As<const decltype(zero)>() + strip.offset, strip,
                       values);
    });
    Set(slot, values);
  }

  __device__ __forceinline__ void Set(int slot, const T (&values)[kWidth]) {
    MEMPLAN_UNROLLED
    for (int p = 0; p < kPieces; ++p) {
      Piece piece;
      MEMPLAN_UNROLLED
      for (int i = 0; i < kPieceWidth; ++i) {
        piece.of[i] = values[p * kPieceWidth + i];
      }
      At(slot, p) = piece;
    }
  }

  __device__ __forceinline__ void Get(ChainSource source,
                                      T (&values)[kWidth]) const {
    const int slot = source.index;
    if constexpr (kIsWide) {
      const uint32_t bit = source.is_input ? 1U << slot : 0;
      if (((bf16_inputs_ | f16_inputs_) & bit) != 0) {
        const uint4 stored = *reinterpret_cast<const uint4*>(&At(slot, 0));
        return (bf16_inputs_ & bit) != 0
                   ? detail::Unpack<math::BFloat16>(stored, values)
                   : detail::Unpack<math::Half>(stored, values);
      }
    }
    MEMPLAN_UNROLLED
    for (int p = 0; p < kPieces; ++p) {
      const Piece piece = At(slot, p);
      MEMPLAN_UNROLLED
      for (int i = 0; i < kPieceWidth; ++i) {
        values[p * kPieceWidth + i] = piece.of[i];
      }
    }
  }

 private:
  __device__ __forceinline__ Piece& At(int slot, int piece) const {
    return storage_[slot][piece][threadIdx.x];
  }

  Storage& storage_;
  uint32_t bf16_inputs_ = 0;
  uint32_t f16_inputs_ = 0;
};

// `result` is the last link's on entry, and this one's on return.
template <typename Form, typename T, int Width>
__device__ __forceinline__ void RunLink(const ChainInstruction& link,
                                        const T* literals,
                                        const Slots<Form>& slots,
                                        T (&result)[Width]) {
  T x[3][Width] = {};
  MEMPLAN_UNROLLED
  for (int place = 0; place < 3; ++place) {
    const ChainSource source = link.sources[place];
    if (place >= link.arity) break;
    if (source.kind == ChainSource::Kind::kSlot) {
      slots.Get(source, x[place]);
    } else if (source.kind == ChainSource::Kind::kLiteral) {
      MEMPLAN_UNROLLED
      for (int i = 0; i < Width; ++i) x[place][i] = literals[source.index];
    } else {
      MEMPLAN_UNROLLED
      for (int i = 0; i < Width; ++i) x[place][i] = result[i];
    }
  }
  const math::Operation& operation = link.operation;
  if (operation.cast || operation.power != 0) {
    MEMPLAN_UNROLLED
    for (int i = 0; i < Width; ++i) {
      result[i] = x[0][i];
      if (operation.power >= 2) result[i] = math::Mul(result[i], x[0][i]);
      if (operation.power == 3) result[i] = math::Mul(result[i], x[0][i]);
    }
  } else {
    Form::Held::Apply(operation.function, x, result);
  }
  if (!operation.rounds) return;
  math::VisitDType(operation.dtype, [&](auto zero) {
    MEMPLAN_UNROLLED
    for (int i = 0; i < Width; ++i) {
      result[i] = math::Cast<T>(math::Cast<decltype(zero)>(result[i]));
    }
  });
}

// A thread reads all its inputs before it writes.
template <typename Form>
__global__ void __launch_bounds__(kChainThreads, Form::kBlocks)
    ChainKernel(const ChainArguments<typename Form::T> a) {
  __shared__ typename Slots<Form>::Storage storage;
  MEMPLAN_ROLLED
  for (int64_t index = int64_t{blockIdx.x} * kChainThreads + threadIdx.x;
       index < a.packs.count(); index += int64_t{gridDim.x} * kChainThreads) {
    Pack<kWalkers> pack = a.packs.At(index);
    Slots<Form> slots(storage);
    MEMPLAN_ROLLED
    for (int i = 0; i < a.program.inputs; ++i) {
      slots.StartLoad(i, a.inputs[i],
                      {pack.offsets[1], a.packs.step(1 + i), pack.count});
      // An index that is not a constant would put the offsets in memory.
      MEMPLAN_UNROLLED
      for (int j = 2; j < kWalkers; ++j) pack.offsets[j - 1] = pack.offsets[j];
    }
    AwaitOwnCopies();
    typename Form::T result[Form::kWidth] = {};
    MEMPLAN_ROLLED
    for (int i = 0; i < a.program.links; ++i) {
      const ChainInstruction& link = a.program.code[i];
      RunLink(link, a.literals, slots, result);
      if (link.is_kept) slots.Set(link.slot, result);
    }
    a.y.Store(pack[0], result);
  }
}

template <typename Form>
Status LaunchChain(const Call& call, const ChainProgram& program,
                   const Context& context) {
  using T = typename Form::T;
  const TensorRef& y = call.operands.back();
  ChainArguments<T> a{.program = program, .y = Elements(y)};
  math::Walkers<kWalkers> tensors{&y};
  for (int i = 0; i < program.inputs; ++i) {
    tensors[1 + i] = &call.operands[i];
    a.inputs[i] = Elements(call.operands[i]);
  }
  std::ranges::transform(AsSpan(call.attributes->literals()), a.literals,
                         math::ValueOf<T>);
  a.packs = {math::MemoryOrderSpace<kWalkers>(tensors), Form::kWidth};
  return Launch(ChainKernel<Form>, DivideUp(a.packs.count(), kChainThreads),
                kChainThreads, context, a);
}

}  // namespace

Status Chain(const Call& call, const Context& context) noexcept {
  const ChainProgram program(call);
  const DType compute = call.attributes->compute();
  const auto is_held = [](const ChainInstruction& link) {
    return link.operation.cast || link.operation.power != 0 ||
           Wide::Held::Has(link.operation.function);
  };
  if (compute == DType::kF32 && program.slots <= Wide::kSlots &&
      std::all_of(program.code, program.code + program.links, is_held)) {
    return LaunchChain<Wide>(call, program, context);
  }
  return math::VisitWidened(compute, [&](auto zero) {
    return LaunchChain<General<decltype(zero)>>(call, program, context);
  });
}

}  // namespace memplan::cuda
