// Changes to a fuzzer's input that mostly leave it well formed. Each format is
// turned into JSON, changed there and turned back. Now and then, and when the
// input is not of the format, libFuzzer changes its bytes instead.
#pragma once

#include <cstddef>
#include <cstdint>
#include <random>
#include <string>
#include <string_view>

#include "llvm/Support/JSON.h"

namespace memplan::fuzz {

using Random = std::minstd_rand;

// What libFuzzer gives a custom mutator, which returns the new size.
struct Mutation {
  uint8_t* data;
  size_t size;
  size_t max_size;
  unsigned seed;

  std::string_view text() const {
    return {reinterpret_cast<const char*>(data), size};
  }
};

size_t MutateJson(const Mutation& input);
size_t MutateProtobuf(const Mutation& input);
// `schema` is relative to schema/. Only a `verified` buffer can be printed.
size_t MutateFlatBuffer(const Mutation& input, const char* schema,
                        bool verified);
// JSON, or any text with numbers in it.
size_t MutateNumbers(const Mutation& input);

// What they share. Parts of every tree seen so far may be grafted on.
void MutateTree(llvm::json::Value& tree, Random& random);
int64_t ChangeNumber(int64_t number, Random& random);

}  // namespace memplan::fuzz
