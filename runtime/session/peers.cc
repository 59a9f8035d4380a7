#include "runtime/session/peers.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "runtime/session/names.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// A world passes on only text, and every rank must exit with the same status.
// So the text begins with the failure's kind. The last is the default.
constexpr std::array<std::pair<std::errc, std::string_view>, 3> kFailureLabels =
    {{{std::errc::io_error, "[environment] "},
      {kPlanAtFault, "[invalid plan] "},
      {std::errc::invalid_argument, "[bad input] "}}};

}  // namespace

llvm::Error Peers::Post(uint32_t to, Channel channel,
                        std::span<const std::byte> bytes) {
  if (to != rank_) {
    return ToError(
        world_->Post(rank_, to, static_cast<uint32_t>(channel), bytes));
  }
  to_self_[channel].emplace_back(bytes.begin(), bytes.end());
  return llvm::Error::success();
}

llvm::Expected<std::vector<std::byte>> Peers::Collect(uint32_t from,
                                                      Channel channel) {
  std::vector<std::byte> bytes;
  if (from == rank_) {
    bytes = std::move(to_self_[channel].at(0));
    to_self_[channel].pop_front();
  } else {
    MEMPLAN_RETURN_IF_ERROR(ToError(
        world_->Collect(from, rank_, static_cast<uint32_t>(channel), bytes)));
  }
  return bytes;
}

llvm::Error Peers::Broadcast(std::span<std::byte> bytes) {
  if (rank_ != 0) return CollectInto(0, bytes);
  for (uint32_t other = 1; other < rank_count_; ++other) {
    MEMPLAN_RETURN_IF_ERROR(Post(other, Channel::kAgreement, bytes));
  }
  return llvm::Error::success();
}

llvm::Expected<int64_t> Peers::Sum(int64_t value) {
  const auto bytes = std::as_writable_bytes(std::span(&value, 1));
  if (rank_ != 0) MEMPLAN_RETURN_IF_ERROR(Post(0, Channel::kAgreement, bytes));
  for (uint32_t other = 1; rank_ == 0 && other < rank_count_; ++other) {
    const int64_t so_far = value;
    MEMPLAN_RETURN_IF_ERROR(CollectInto(other, bytes));
    value += so_far;
  }
  MEMPLAN_RETURN_IF_ERROR(Broadcast(bytes));
  return value;
}

llvm::Error Peers::CollectInto(uint32_t from, std::span<std::byte> bytes) {
  MEMPLAN_ASSIGN_OR_RETURN(const auto message,
                           Collect(from, Channel::kAgreement));
  std::copy_n(message.begin(), std::min(message.size(), bytes.size()),
              bytes.begin());
  return llvm::Error::success();
}

llvm::Expected<bool> OnAnyRank(Peers* peers, bool holds) {
  if (peers == nullptr) return holds;
  MEMPLAN_ASSIGN_OR_RETURN(const int64_t count, peers->Sum(holds ? 1 : 0));
  return count > 0;
}

llvm::Error Barrier(Peers* peers) {
  return OnAnyRank(peers, false).takeError();
}

JobFailure JobFailure::Of(llvm::Error error, uint32_t rank) {
  JobFailure failure{.rank = rank};
  llvm::handleAllErrors(std::move(error), [&](const llvm::ErrorInfoBase& info) {
    failure.code = info.convertToErrorCode();
    failure.message = info.message();
  });
  if (failure.code != std::errc::io_error) return failure;
  for (const auto& [code, label] : kFailureLabels) {
    const size_t at = failure.message.find(label);
    if (at == std::string::npos) continue;
    return {std::make_error_code(code),
            failure.message.substr(at + label.size()), rank, true};
  }
  return failure;
}

void JobFailure::Announce(World& world) const {
  const auto kind =
      std::find_if(kFailureLabels.begin(), kFailureLabels.end() - 1,
                   [&](const auto& each) { return code == each.first; });
  const std::string reason =
      std::string(kind->second) + llvm::toString(AsError(true));
  world.Abandon(rank, reason.c_str());
}

llvm::Error JobFailure::AsError(bool name_rank) const {
  return llvm::make_error<llvm::StringError>(
      name_rank && !echo ? Format("rank {0}: {1}", rank, message) : message,
      code);
}

}  // namespace memplan
