// The C API's questions about a plan.

#include "runtime/api/arguments.h"

namespace memplan::api {
namespace {

Status LoadPlan(const void* data, size_t bytes, const memplan_plan** handle) {
  MEMPLAN_TRY(Expect(handle != nullptr, "there is no place for the plan"));
  *handle = nullptr;
  Plan plan;
  MEMPLAN_TRY(Plan::Load(BytesAt(data, bytes), plan));
  *handle = HandleOf(plan);
  return {};
}

Status GetSizes(const memplan_plan* handle, uint32_t rank,
                memplan_sizes* sizes) {
  MEMPLAN_TRY(ExpectRank(handle, rank));
  MEMPLAN_TRY(ExpectStruct(sizes));
  const Plan plan = PlanOf(handle);
  const Program program = plan.ProgramOfRank(rank);
  sizes->rank_count = plan.rank_count();
  sizes->entry_count = program.table->entry_points()->size();
  sizes->arena_count = program.table->pools()->size();
  sizes->external_count = ExternalCount(program);
  sizes->arena_bytes = 0;
  for (const fb::Pool* pool : *program.table->pools()) {
    sizes->arena_bytes += pool->size();
  }
  sizes->state_bytes = program.table->state_bytes();
  sizes->weight_bytes = plan.WeightsRange(rank).size();
  sizes->alignment = plan.base_alignment();
  return {};
}

Status GetArena(const memplan_plan* handle, uint32_t rank, uint32_t index,
                memplan_block* block) {
  MEMPLAN_TRY(ExpectRank(handle, rank));
  MEMPLAN_TRY(ExpectStruct(block));
  const auto& pools = *PlanOf(handle).ProgramOfRank(rank).table->pools();
  MEMPLAN_TRY(Expect(index < pools.size(), "the plan has no such arena"));
  block->name = pools[index]->name()->c_str();
  block->bytes = pools[index]->size();
  return {};
}

Status GetExternal(const memplan_plan* handle, uint32_t rank, uint32_t index,
                   memplan_block* block) {
  MEMPLAN_TRY(ExpectRank(handle, rank));
  MEMPLAN_TRY(ExpectStruct(block));
  const Plan plan = PlanOf(handle);
  for (const fb::Buffer& buffer : plan.ProgramOfRank(rank).buffers) {
    if (buffer.space() != Space::kCaller || buffer.pool() != index) continue;
    block->name = TextOf(plan, buffer.name());
    block->bytes = buffer.size();
    return {};
  }
  return {Code::kBadArgument, "the plan has no such external input"};
}

Status GetEntry(const memplan_plan* handle, uint32_t rank, uint32_t index,
                memplan_entry* entry) {
  MEMPLAN_TRY(ExpectRank(handle, rank));
  MEMPLAN_TRY(ExpectStruct(entry));
  const auto& entries =
      *PlanOf(handle).ProgramOfRank(rank).table->entry_points();
  MEMPLAN_TRY(
      Expect(index < entries.size(), "the plan has no such entry point"));
  entry->name = entries[index]->name()->c_str();
  entry->input_count = entries[index]->inputs()->size();
  entry->output_count = entries[index]->outputs()->size();
  return {};
}

Status FindWeights(const memplan_plan* handle, uint32_t rank,
                   std::span<const std::byte> file, const void** weights) {
  MEMPLAN_TRY(ExpectRank(handle, rank));
  MEMPLAN_TRY(Expect(weights != nullptr, "there is no place for the weights"));
  *weights = nullptr;
  const Plan plan = PlanOf(handle);
  std::span<const std::byte> data;
  MEMPLAN_TRY(plan.FindWeights(file, data));
  *weights = plan.WeightsOf(rank, data).data();
  return {};
}

}  // namespace

extern "C" {

const char* memplan_version() { return MEMPLAN_VERSION; }

memplan_code memplan_load_plan(const void* data, size_t bytes,
                               const memplan_plan** plan,
                               memplan_error* error) {
  return Report(LoadPlan(data, bytes, plan), error);
}

memplan_code memplan_get_sizes(const memplan_plan* plan, uint32_t rank,
                               memplan_sizes* sizes, memplan_error* error) {
  return Report(GetSizes(plan, rank, sizes), error);
}

memplan_code memplan_get_arena(const memplan_plan* plan, uint32_t rank,
                               uint32_t index, memplan_block* block,
                               memplan_error* error) {
  return Report(GetArena(plan, rank, index, block), error);
}

memplan_code memplan_get_external(const memplan_plan* plan, uint32_t rank,
                                  uint32_t index, memplan_block* block,
                                  memplan_error* error) {
  return Report(GetExternal(plan, rank, index, block), error);
}

memplan_code memplan_get_entry(const memplan_plan* plan, uint32_t rank,
                               uint32_t index, memplan_entry* entry,
                               memplan_error* error) {
  return Report(GetEntry(plan, rank, index, entry), error);
}

memplan_code memplan_find_weights(const memplan_plan* plan, uint32_t rank,
                                  const void* file, size_t file_bytes,
                                  const void** weights, memplan_error* error) {
  return Report(FindWeights(plan, rank, BytesAt(file, file_bytes), weights),
                error);
}

}  // extern "C"

}  // namespace memplan::api
