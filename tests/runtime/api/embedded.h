// An instance of the C API, with memory of exactly the sizes that it asks for.
#pragma once

#include <gmock/gmock.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

#include "memplan/runtime.h"
#include "tests/support/test_plan.h"

namespace memplan {

class Blocks {
 public:
  // Full of NaN.
  memplan_region Take(size_t bytes, size_t alignment = 256) {
    void* data = nullptr;
    EXPECT_EQ(posix_memalign(&data, alignment, bytes), 0);
    std::memset(data, 0xff, bytes);
    owned_.emplace_back(data, std::free);
    return {data, bytes};
  }

 private:
  std::vector<std::unique_ptr<void, decltype(&std::free)>> owned_;
};

// What instances share.
struct EmbeddedModel {
  EmbeddedModel(std::span<const std::byte> bytes, const std::string& weights)
      : file(blocks.Take(weights.size())) {
    std::memcpy(file.data, weights.data(), weights.size());
    EXPECT_EQ(memplan_load_plan(bytes.data(), bytes.size(), &plan, nullptr),
              MEMPLAN_OK);
  }
  explicit EmbeddedModel(const TestPlan& made)
      : EmbeddedModel(made.bytes(), made.weights_file()) {}

  Blocks blocks;
  memplan_region file;
  const memplan_plan* plan = nullptr;
};

struct Embedded {
  explicit Embedded(const EmbeddedModel& shared) : model(shared) {}
  Embedded(const Embedded&) = delete;
  ~Embedded() { memplan_destroy(instance); }

  memplan_code Create() {
    // At an odd address.
    const size_t bytes = memplan_instance_bytes(model.plan, &options);
    auto* storage = static_cast<char*>(blocks.Take(bytes + 1).data);
    return memplan_create(model.plan, &options, storage + 1, bytes, &instance,
                          &error);
  }

  memplan_code Bind() { return memplan_bind(instance, &memory, &error); }

  void Start() {
    ASSERT_EQ(Create(), MEMPLAN_OK) << error.message;
    const uint32_t rank = options.rank;
    memplan_sizes sizes = {sizeof sizes};
    ASSERT_EQ(memplan_get_sizes(model.plan, rank, &sizes, &error), MEMPLAN_OK);
    memplan_block block = {sizeof block};
    for (uint32_t i = 0; i < sizes.arena_count; ++i) {
      ASSERT_EQ(memplan_get_arena(model.plan, rank, i, &block, &error),
                MEMPLAN_OK);
      arenas.push_back(blocks.Take(block.bytes));
    }
    for (uint32_t i = 0; i < sizes.external_count; ++i) {
      ASSERT_EQ(memplan_get_external(model.plan, rank, i, &block, &error),
                MEMPLAN_OK);
      externals.push_back(blocks.Take(block.bytes));
    }
    memory = {.size = sizeof memory,
              .arenas = arenas.data(),
              .arena_count = sizes.arena_count,
              .weight_bytes = sizes.weight_bytes,
              .state = blocks.Take(sizes.state_bytes),
              .workspace = blocks.Take(memplan_workspace_bytes(instance)),
              .externals = externals.data(),
              .external_count = sizes.external_count};
    ASSERT_EQ(memplan_find_weights(model.plan, rank, model.file.data,
                                   model.file.bytes, &memory.weights, &error),
              MEMPLAN_OK)
        << error.message;
    ASSERT_EQ(Bind(), MEMPLAN_OK) << error.message;
  }

  template <typename T>
  memplan_code Write(const std::vector<T>& values, uint32_t index = 0) {
    return memplan_write_input(instance, 0, index, values.data(),
                               values.size() * sizeof(T), &error);
  }

  Floats Output(uint32_t entry = 0) {
    memplan_tensor tensor = {sizeof tensor};
    EXPECT_EQ(memplan_get_output(instance, entry, 0, &tensor, &error),
              MEMPLAN_OK);
    Floats values(tensor.bytes / sizeof(float));
    EXPECT_EQ(memplan_read_output(instance, entry, 0, values.data(),
                                  tensor.bytes, &error),
              MEMPLAN_OK);
    return values;
  }

  Floats Run(const Floats& input) {
    EXPECT_EQ(Write(input), MEMPLAN_OK) << error.message;
    EXPECT_EQ(memplan_run(instance, 0, &error), MEMPLAN_OK) << error.message;
    return Output();
  }

  const EmbeddedModel& model;
  Blocks blocks;
  memplan_options options = {
      .size = sizeof options, .backend = memplan_cpu_backend(), .threads = 1};
  memplan_error error = {sizeof error};
  memplan_instance* instance = nullptr;
  std::vector<memplan_region> arenas;
  std::vector<memplan_region> externals;
  memplan_memory memory = {};
};

}  // namespace memplan
