#include "runtime/comm/accumulator.h"

#include "runtime/math/element.h"
#include "runtime/math/reduction.h"

namespace memplan::comm {
namespace {

template <Reduction R, typename Stored, typename Total>
void CombineRun(const Stored* run, int64_t count, Total* totals) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    totals[i] =
        math::Reducer<R, Total>::Combine(totals[i], math::Cast<Total>(run[i]));
  }
}

template <typename From, typename To>
void ConvertRun(const From* from, int64_t count, To* to) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) to[i] = math::Cast<To>(from[i]);
}

}  // namespace

void Accumulator::Add(const Transfer& transfer, uint32_t member,
                      const std::byte* run, int64_t bytes) {
  const int64_t count = bytes / ElementBytes(transfer.x().dtype);
  math::VisitDType(transfer.x().dtype, [&]<typename Stored>(Stored) {
    const auto* values = reinterpret_cast<const Stored*>(run);
    auto* totals = reinterpret_cast<math::Widened<Stored>*>(totals_.data());
    if (member == 0) {
      ConvertRun(values, count, totals);
    } else if (transfer.reduction == Reduction::kSum) {
      CombineRun<Reduction::kSum>(values, count, totals);
    } else if (transfer.reduction == Reduction::kMax) {
      CombineRun<Reduction::kMax>(values, count, totals);
    } else {
      CombineRun<Reduction::kMin>(values, count, totals);
    }
  });
}

void Accumulator::Store(const Transfer& transfer, std::byte* run,
                        int64_t bytes) const {
  const int64_t count = bytes / ElementBytes(transfer.x().dtype);
  math::VisitDType(transfer.x().dtype, [&]<typename Stored>(Stored) {
    ConvertRun(reinterpret_cast<const math::Widened<Stored>*>(totals_.data()),
               count, reinterpret_cast<Stored*>(run));
  });
}

}  // namespace memplan::comm
