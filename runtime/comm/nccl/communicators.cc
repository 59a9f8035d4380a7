#include "runtime/comm/nccl/communicators.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <set>
#include <utility>
#include <vector>

#include "runtime/comm/clock.h"

namespace memplan::comm {
namespace {

// The first with implicit launch order.
constexpr int kOldestNccl = NCCL_VERSION(2, 26, 0);

}  // namespace

Status NcclCommunicators::Check(ncclResult_t result, const char* call,
                                std::span<const uint32_t> partners) {
  if (result == ncclSuccess || result == ncclInProgress) return {};
  Watch& watch = world_->watch();
  // NCCL does not say whose connection broke. The watch finds out.
  if (result == ncclRemoteError || result == ncclSystemError) {
    MEMPLAN_TRY(watch.CallRoll(partners));
  }
  return watch.Fail(Diagnostic::Against(
      rank_, "rank %u failed: %s: %s: %.200s%s", rank_, call,
      ncclGetErrorString(result), ncclGetLastError(nullptr),
      result == ncclInvalidUsage
          ? "; ranks that share a GPU need NCCL 2.30 and "
            "NCCL_MULTI_RANK_GPU_ENABLE=1, or no launcher"
          : ""));
}

Status NcclCommunicators::Settle(uint32_t group,
                                 std::span<const uint32_t> partners,
                                 ncclResult_t result, const char* call) {
  if (result != ncclInProgress) return Check(result, call, partners);
  const auto has_ended = [&] {
    const ncclResult_t asked = ncclCommGetAsyncError(Of(group), &result);
    if (asked != ncclSuccess) result = asked;
    return result != ncclInProgress;
  };
  const Status awaited = world_->watch().Await(partners, [&](bool& done) {
    done = has_ended();
    return Status{};
  });
  if (awaited.ok()) return Check(result, call, partners);
  // NCCL's thread may be adding to a graph that our caller is about to destroy.
  // That needs no other rank, so it soon ends.
  constexpr double kGraceSeconds = 1;
  SpinUntil(has_ended, kGraceSeconds);
  return awaited;
}

Status NcclCommunicators::CheckAll(std::span<const uint32_t> partners) {
  for (const auto& [index, group] : groups_) {
    ncclResult_t state = ncclSuccess;
    MEMPLAN_TRY(Check(ncclCommGetAsyncError(group.handle, &state),
                      "ncclCommGetAsyncError", partners));
    MEMPLAN_TRY(Check(state, "a transfer", group.members));
  }
  return {};
}

Status NcclCommunicators::Join(uint32_t index,
                               std::span<const uint32_t> members) {
  ncclUniqueId id = {};
  if (rank_ == members[0]) {
    MEMPLAN_TRY(Check(ncclGetUniqueId(&id), "ncclGetUniqueId", {}));
    for (const uint32_t other : members.subspan(1)) {
      MEMPLAN_TRY(world_->Post(rank_, other, kNcclIdTag,
                               std::as_bytes(std::span(&id, 1))));
    }
  } else {
    std::vector<std::byte> bytes;
    MEMPLAN_TRY(world_->Collect(members[0], rank_, kNcclIdTag, bytes));
    std::memcpy(&id, bytes.data(), std::min(bytes.size(), sizeof(id)));
  }
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  Group& group = groups_[index] = {members};
  const ncclResult_t result = ncclCommInitRankConfig(
      &group.handle, static_cast<int>(members.size()), id,
      static_cast<int>(std::ranges::find(members, rank_) - members.begin()),
      &config);
  // It may report success while it is still connecting.
  return Settle(index, members, result == ncclSuccess ? ncclInProgress : result,
                "ncclCommInitRankConfig");
}

// All ranks take the groups in the same order, so none waits in a circle.
Status NcclCommunicators::Create(const Plan& plan) {
  const cuda::Gpu::Scope scope(*gpu_);
  int version = 0;
  MEMPLAN_TRY(Check(ncclGetVersion(&version), "ncclGetVersion", {}));
  if (version < kOldestNccl) {
    return world_->watch().Fail(
        Diagnostic::Failed(rank_, "memplan needs NCCL 2.26 or later"));
  }
  // Kernels of several communicators could otherwise start in another order on
  // each GPU, and wait for one another.
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*replace=*/0);
  // Registering a graph's buffers would have ranks meet while they record it,
  // and fail unless all of them do record.
  setenv("NCCL_GRAPH_REGISTER", "0", /*replace=*/0);
  std::set<uint32_t> partners;
  const auto* groups = plan.root().groups();
  for (uint32_t index = 0; groups != nullptr && index < groups->size();
       ++index) {
    const auto members = AsSpan(groups->Get(index)->members());
    if (std::ranges::binary_search(members, rank_)) {
      MEMPLAN_TRY(Join(index, members));
      partners.insert(members.begin(), members.end());
    }
  }
  partners_.assign(partners.begin(), partners.end());
  return {};
}

void NcclCommunicators::SetUser(Backend* backend) {
  if (user_ != nullptr) user_->ForgetSegments();
  user_ = backend;
}

Status NcclCommunicators::Close() {
  const cuda::Gpu::Scope scope(*gpu_);
  for (auto& [index, group] : groups_) {
    const ncclResult_t result = ncclCommFinalize(group.handle);
    MEMPLAN_TRY(Settle(index, group.members,
                       result == ncclSuccess ? ncclInProgress : result,
                       "ncclCommFinalize"));
    MEMPLAN_TRY(Check(ncclCommDestroy(std::exchange(group.handle, nullptr)),
                      "ncclCommDestroy", {}));
  }
  groups_.clear();
  return {};
}

// As a group, since one's abort can wait for the kernels of another.
void NcclCommunicators::Abort() {
  if (groups_.empty()) return;
  const cuda::Gpu::Scope scope(*gpu_);
  SetUser(nullptr);
  static_cast<void>(ncclGroupStart());
  for (const auto& [index, group] : groups_) {
    if (group.handle != nullptr) static_cast<void>(ncclCommAbort(group.handle));
  }
  static_cast<void>(ncclGroupEnd());
  groups_.clear();
}

}  // namespace memplan::comm
