// Reading the tables of a verified FlatBuffer.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "flatbuffers/flatbuffers.h"
#include "llvm/Support/Endian.h"
#include "llvm/Support/Error.h"
#include "schema/support/error.h"

namespace memplan::pte {

using flatbuffers::VectorLength;

template <typename T>
using Tables = flatbuffers::Vector<flatbuffers::Offset<T>>;

template <typename T>
llvm::Expected<const T*> At(const Tables<T>* tables, int64_t index,
                            const char* what) {
  if (index >= 0 && std::cmp_less(index, VectorLength(tables))) {
    return tables->Get(static_cast<uint32_t>(index));
  }
  return BadInput("there is no {0} {1}, only {2} in all", what, index,
                  VectorLength(tables));
}

// Cut short, since any number of tables can share one long string.
inline std::string Text(const flatbuffers::String* text) {
  constexpr size_t kLongest = 400;
  if (text == nullptr) return {};
  return std::string(text->string_view().substr(0, kLongest));
}

template <typename T>
const flatbuffers::Table& AsTable(const T& table) {
  return reinterpret_cast<const flatbuffers::Table&>(table);
}

template <typename T>
bool HasFieldAfter(const T& table, flatbuffers::voffset_t last) {
  const uint8_t* const vtable = AsTable(table).GetVTable();
  const size_t end = llvm::support::endian::read16le(vtable);
  // A damaged table may claim thousands.
  constexpr size_t kMax = 64;
  for (size_t field = last + 2; field < std::min(end, kMax); field += 2) {
    if (llvm::support::endian::read16le(vtable + field) != 0) return true;
  }
  return false;
}

}  // namespace memplan::pte
