// kMatmul and kAttention.

#include <cmath>

#include "runtime/math/attributes.h"
#include "runtime/math/function.h"
#include "runtime/reference/elements.h"
#include "runtime/reference/kernels.h"
#include "schema/attention_mask.h"

namespace memplan::reference {
namespace {

template <typename T>
void MatmulIn(const Call& call) {
  using enum MatmulOp::Operand;
  const auto o = call.operands;
  const size_t rows = o[kY].rank() - 2;
  const size_t columns = rows + 1;
  const T alpha = math::Cast<T>(call.attributes->alpha());
  const T beta = math::Cast<T>(call.attributes->beta());
  const bool has_bias = math::HasBias(call);
  Place place = {};
  Place column;
  const Line weights = {o[kB], column, rows, math::PanelsOf(call)};
  for (Walk walk(place, o[kY].shape); walk; ++walk) {
    Place row = column = place;
    row[columns] = column[rows] = 0;
    T value = math::Mul(
        alpha, Dot<T>({o[kA], row, columns}, weights, o[kA].shape[columns]));
    if constexpr (std::is_same_v<T, float>) value += AddendAt(call, place);
    if (has_bias) {
      value = math::Add(value, math::Mul(beta, Get<T>(o[kBias], place)));
    }
    Set(o[kY], place, value);
  }
}

// One query's row of the result. With nowhere to keep the scores, it computes
// them once for their maximum, and again for each few features.
template <typename T>
class QueryRow {
 public:
  QueryRow(const Call& call, const Place& query)
      : o_(call.operands),
        alpha_(static_cast<T>(call.attributes->alpha())),
        cap_(static_cast<T>(call.attributes->soft_cap())),
        safe_(call.attributes->safe()),
        guard_(call.attributes->guard()),
        keys_(call.attributes->causal()
                  ? std::min(query[2] + 1, o_[kK].shape[2])
                  : o_[kK].shape[2]),
        query_(query),
        key_{query[0], query[1] / (o_[kQ].shape[1] / o_[kK].shape[1])} {}

  void Attend() {
    T peak = kUnseen;
    for (int64_t key = 0; key < keys_; ++key) {
      peak = math::Maximum(peak, Score(key));
    }
    const int64_t features = o_[kY].shape[3];
    // Without features there is still the log-sum-exp.
    for (int64_t first = 0; first == 0 || first < features;
         first += kFeatures) {
      Mix(peak, first, static_cast<int>(std::min(kFeatures, features - first)));
    }
  }

 private:
  using enum AttentionOp::Operand;
  static constexpr int64_t kFeatures = 32;
  static constexpr T kUnseen = -INFINITY;

  T Score(int64_t key) {
    query_[3] = key_[2] = key;
    T mask = Get<T>(o_[kMask], query_);
    query_[3] = key_[3] = 0;
    if (o_[kMask].present() && o_[kMask].dtype == DType::kBool) {
      if (mask == 0) return kUnseen;
      mask = 0;
    }
    if (safe_ && mask <= static_cast<T>(kReplacesScore)) return mask;
    const T score = alpha_ * Dot<T>({o_[kQ], query_, 3}, {o_[kK], key_, 3},
                                    o_[kQ].shape[3]);
    return mask + (cap_ == 0 ? score : cap_ * math::Tanh(score / cap_));
  }

  void Mix(T peak, int64_t first, int count) {
    T totals[kFeatures] = {};
    T sum = 0;
    for (int64_t key = 0; key < keys_; ++key) {
      const T score = Score(key);
      if (score == kUnseen) continue;
      const T weight = math::Exp(score - peak);
      sum += weight;
      for (int i = 0; i < count; ++i) {
        key_[3] = first + i;
        totals[i] += weight * Get<T>(o_[kV], key_);
      }
    }
    for (int i = 0; i < count; ++i) {
      query_[3] = first + i;
      Set<T>(o_[kY], query_, IsZeroed(guard_, sum) ? 0 : totals[i] / sum);
    }
    Set(o_[kLogSumExp], query_, peak + std::log(sum));
  }

  std::span<const TensorRef> o_;
  T alpha_;
  T cap_;
  bool safe_;
  fb::RowGuard guard_;
  int64_t keys_;
  // In q, the mask and the results; and in k and v.
  Place query_;
  Place key_;
};

}  // namespace

Status Matmul(const Call& call) {
  math::VisitProductType(call,
                         [&](auto zero) { MatmulIn<decltype(zero)>(call); });
  return {};
}

Status Attention(const Call& call) {
  Place query = {};
  for (Walk walk(query, call.operands[AttentionOp::kQ].shape, AxesBefore(3));
       walk; ++walk) {
    math::VisitPrecision(call, [&](auto zero) {
      QueryRow<decltype(zero)>(call, query).Attend();
    });
  }
  return {};
}

}  // namespace memplan::reference
