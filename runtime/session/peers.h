// What one rank says to the others, outside the plan's steps.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <string>
#include <system_error>
#include <vector>

#include "llvm/Support/Error.h"
#include "runtime/comm/world.h"

namespace memplan {

// Messages between two ranks keep their order within a channel.
enum class Channel : uint8_t { kAgreement, kOutputs, kReports };

// One rank's end of the messages. It serves one thread at a time.
class Peers {
 public:
  // Borrows the world.
  Peers(World& world, uint32_t rank, uint32_t rank_count)
      : world_(&world), rank_(rank), rank_count_(rank_count) {}

  World& world() const { return *world_; }
  uint32_t rank() const { return rank_; }
  uint32_t rank_count() const { return rank_count_; }

  // Does not wait. A rank may post to itself.
  llvm::Error Post(uint32_t to, Channel channel,
                   std::span<const std::byte> bytes);
  llvm::Expected<std::vector<std::byte>> Collect(uint32_t from,
                                                 Channel channel);

  // Every rank calls these. Broadcast overwrites the others' bytes with rank
  // 0's, and Sum returns once all ranks have called it.
  llvm::Error Broadcast(std::span<std::byte> bytes);
  llvm::Expected<int64_t> Sum(int64_t value);

 private:
  llvm::Error CollectInto(uint32_t from, std::span<std::byte> bytes);

  World* world_;
  uint32_t rank_;
  uint32_t rank_count_;
  std::map<Channel, std::deque<std::vector<std::byte>>> to_self_;
};

// Every rank calls these, and they return once all have. Null stands for a rank
// that is alone.
llvm::Expected<bool> OnAnyRank(Peers* peers, bool holds);
llvm::Error Barrier(Peers* peers);

// The code of an error that is the plan's fault, and that ended the job before
// it could be reported as a finding.
inline constexpr std::errc kPlanAtFault = std::errc::bad_message;

// Why a job ends, in a form that survives the way from rank to rank.
struct JobFailure {
  // Of an error that `rank` met, which may tell of another rank's.
  static JobFailure Of(llvm::Error error, uint32_t rank);

  // Makes whatever the other ranks wait for fail with this.
  void Announce(World& world) const;

  // With `name_rank`, a message that began here says where.
  llvm::Error AsError(bool name_rank) const;

  std::error_code code;
  std::string message;
  uint32_t rank = 0;
  // It was announced before, and the message names the rank where it began.
  bool echo = false;
};

}  // namespace memplan
