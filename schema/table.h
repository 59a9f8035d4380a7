// Tables that have one row for each value of an enum of plan.fbs. Those enums
// are only appended to, so the order of their values means nothing.
#pragma once

#include <array>
#include <cstddef>
#include <iterator>
#include <type_traits>

namespace memplan {

// Whether a value that was read from a file is one of the enum's.
template <typename Enum>
constexpr bool IsKnown(Enum value) {
  return static_cast<size_t>(value) <= static_cast<size_t>(Enum::MAX);
}

// Whether the rows' `key` is each value of its enum in turn. Every table
// asserts this, so that one with a missing row does not compile.
template <typename Row, size_t N, typename Enum>
constexpr bool CoversInOrder(const Row (&rows)[N], Enum Row::* key) {
  for (size_t i = 0; i < N; ++i) {
    if (static_cast<size_t>(rows[i].*key) != i) return false;
  }
  return N == static_cast<size_t>(Enum::MAX) + 1;
}

template <const auto& Table, auto Field>
inline constexpr auto kColumn = [] {
  using Cell = std::remove_cvref_t<decltype(Table[0].*Field)>;
  std::array<Cell, std::size(Table)> column{};
  for (size_t i = 0; i < column.size(); ++i) column[i] = Table[i].*Field;
  return column;
}();

// One field of the row for `key`, which must be known. It reads a column of its
// own, so that firmware links only the fields that it uses.
template <const auto& Table, auto Field, typename Enum>
constexpr const auto& LookUp(Enum key) {
  return kColumn<Table, Field>[static_cast<size_t>(key)];
}

}  // namespace memplan
