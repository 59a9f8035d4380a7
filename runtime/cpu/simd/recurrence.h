// The inner loop of kLinearAttention.
#pragma once

#include <cstdint>

namespace memplan::cpu {

// The columns of a state never meet, so a task takes this many. With 128 rows
// they stay in the first-level cache.
inline constexpr int64_t kStateColumns = 32;

// Some tokens on their way through some columns of one head's state. All arrays
// are dense.
template <typename T>
struct Recurrence {
  int64_t tokens = 0;
  int64_t depth = 0;
  // Those that matter. The others may be computed too.
  int64_t columns = 0;
  T scale = 1;
  // [depth, kStateColumns]
  T* state = nullptr;
  // [tokens, depth]
  T* queries = nullptr;
  T* keys = nullptr;
  // [tokens, kStateColumns]. The results replace them.
  T* values = nullptr;
  // [tokens]. There are strengths only under the delta rule.
  const T* decays = nullptr;
  const T* strengths = nullptr;
};

// Each requires at least one token.
void Advance(const Recurrence<float>& recurrence);
void Advance(const Recurrence<double>& recurrence);

}  // namespace memplan::cpu
