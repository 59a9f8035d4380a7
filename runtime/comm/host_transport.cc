#include "runtime/comm/host_transport.h"

#include <algorithm>

namespace memplan::comm {
namespace {

// With more than these for each stream, Start waits for room. A plan is free of
// deadlock even if every transfer blocks.
constexpr size_t kQueuedPerStream = 8;

}  // namespace

HostTransport::HostTransport(const Plan& plan, uint32_t rank, Backend& backend)
    : plan_(&plan),
      rank_(rank),
      backend_(&backend),
      streams_(plan.ProgramOfRank(rank).table->streams()),
      stream_counts_(streams_),
      event_counts_(size_t{streams_} *
                    plan.ProgramOfRank(rank).table->events()),
      storage_(kQueuedPerStream * streams_) {
  for (Queued& queued : storage_) queue_.push_back(&queued);
}

std::span<uint64_t> HostTransport::CountsOfEvent(uint32_t event) {
  return std::span(event_counts_).subspan(size_t{event} * streams_, streams_);
}

bool HostTransport::Reached(const Counts& counts) const {
  for (uint32_t stream = 0; stream < streams_; ++stream) {
    if (completed_[stream] < counts[stream]) return false;
  }
  return true;
}

bool HostTransport::MayBegin(size_t place) const {
  const Queued& queued = *queue_[place];
  return Reached(queued.after) &&
         std::ranges::none_of(
             std::span(queue_).first(place), [&](const Queued* earlier) {
               return earlier->transfer.group == queued.transfer.group;
             });
}

// One pass is enough, since a transfer follows only older ones.
Status HostTransport::Progress() {
  for (size_t place = 0; place < pending_;) {
    Queued& queued = *queue_[place];
    if (!queued.begun && MayBegin(place)) {
      queued.begun = true;
      MEMPLAN_TRY(Begin(queued.transfer));
    }
    bool done = false;
    if (queued.begun) MEMPLAN_TRY(Advance(queued.transfer, done));
    if (!done) {
      ++place;
      continue;
    }
    ++completed_[queued.transfer.stream];
    const auto rest = std::span(queue_).first(pending_--).subspan(place);
    std::rotate(rest.begin(), rest.begin() + 1, rest.end());
  }
  return {};
}

template <typename Condition>
Status HostTransport::ProgressUntil(const Condition& holds) {
  MEMPLAN_TRY(Pulse());
  MEMPLAN_TRY(Progress());
  while (!holds()) {
    MEMPLAN_TRY(AwaitChange(queue_[0]->transfer));
    MEMPLAN_TRY(Progress());
  }
  return {};
}

Status HostTransport::Start(const Call& call) noexcept {
  // No step that the backend holds is waiting for a transfer, so this ends.
  MEMPLAN_TRY(backend_->Drain(call.stream));
  MEMPLAN_TRY(ProgressUntil([&] { return pending_ < queue_.size(); }));
  Counts& counts = stream_counts_[call.stream];
  *queue_[pending_++] = {Transfer(*plan_, rank_, call), counts};
  ++counts[call.stream];
  return Progress();
}

Status HostTransport::Complete(uint32_t stream) noexcept {
  return ProgressUntil([&] { return Reached(stream_counts_[stream]); });
}

Status HostTransport::Record(uint32_t stream, uint32_t event) noexcept {
  std::copy_n(stream_counts_[stream].begin(), streams_,
              CountsOfEvent(event).begin());
  return {};
}

// A side stream only passes the wait on to its later steps: to block here would
// hold up stream 0.
Status HostTransport::Wait(uint32_t stream, uint32_t event) noexcept {
  Counts& counts = stream_counts_[stream];
  const auto recorded = CountsOfEvent(event);
  for (uint32_t other = 0; other < streams_; ++other) {
    counts[other] = std::max(counts[other], recorded[other]);
  }
  return stream == 0 ? Complete(0) : Status{};
}

Status HostTransport::Finish(Status status) noexcept {
  if (status.ok()) status = ProgressUntil([&] { return pending_ == 0; });
  if (status.ok()) return status;
  // A lone rank holds nobody up, and may run again.
  if (plan_->rank_count() > 1) GiveUp(status.message);
  pending_ = 0;
  for (uint32_t stream = 0; stream < streams_; ++stream) {
    completed_[stream] = stream_counts_[stream][stream];
  }
  return status;
}

}  // namespace memplan::comm
