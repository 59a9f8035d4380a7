#include "runtime/comm/mpi/watch.h"

#include <algorithm>
#include <array>
#include <thread>
#include <utility>

#include "runtime/comm/clock.h"

// MPI's checker cannot follow a request that outlives a function.
// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker)

namespace memplan::comm {
namespace {

constexpr double kPulseSeconds = 1e-3;
constexpr double kLongestNapSeconds = 1e-3;
// A nap takes about this long however short it is meant to be.
constexpr double kShortestNapSeconds = 1e-4;
constexpr double kLongestReviewSeconds = 1;
// For the others to take a diagnostic before its sender exits.
constexpr double kLingerSeconds = 1;

// Adds little to a wait of any length, and takes little of a core.
void NapAfter(double waited_seconds) {
  if (waited_seconds < kShortestNapSeconds) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(
        WaitOf(std::min(waited_seconds / 8, kLongestNapSeconds)));
  }
}

}  // namespace

MpiWatch::MpiWatch(MPI_Comm all, double timeout_seconds)
    : all_(all), timeout_seconds_(timeout_seconds) {
  int number = 0;
  MPI_Comm_rank(all, &number);
  rank_ = number;
  MPI_Comm_size(all, &number);
  peers_.resize(number);
  ExpectSignal();
}

void MpiWatch::ExpectSignal() {
  MPI_Irecv(&incoming_, sizeof(Signal), MPI_BYTE, MPI_ANY_SOURCE, kSignalTag,
            all_, &listening_);
}

// A signal that is lost shows as silence.
void MpiWatch::Send(const Signal& signal, uint32_t peer) {
  MPI_Request request = MPI_REQUEST_NULL;
  if (MPI_Isend(&signal, sizeof(Signal), MPI_BYTE, static_cast<int>(peer),
                kSignalTag, all_, &request) == MPI_SUCCESS) {
    MPI_Request_free(&request);
  }
}

void MpiWatch::Listen(double idle_seconds) {
  int arrived = 0;
  MPI_Status envelope;
  while (MPI_Test(&listening_, &arrived, &envelope) == MPI_SUCCESS &&
         arrived != 0 && envelope.MPI_SOURCE >= 0) {
    Peer& peer = peers_[envelope.MPI_SOURCE];
    peer.heard_at = NowSeconds();
    if (incoming_.kind == Signal::Kind::kQuestion) {
      peer.answer = {Signal::Kind::kAnswer, idle_seconds};
      Send(peer.answer, envelope.MPI_SOURCE);
    } else if (incoming_.kind == Signal::Kind::kAnswer) {
      peer.asked = false;
      peer.worked_at = peer.heard_at - incoming_.idle_seconds;
    } else if (!failed_) {
      failed_ = true;
      fate_ = incoming_;
      fate_.diagnostic.text.back() = '\0';
    }
    ExpectSignal();
  }
}

Status MpiWatch::Pulse() {
  const double now = NowSeconds();
  if (!failed_ && now >= pulsed_at_ + kPulseSeconds) {
    pulsed_at_ = now;
    Listen(0);
  }
  return status();
}

Status MpiWatch::Review(std::span<const uint32_t> partners, double since,
                        double& worked_at) {
  const double now = NowSeconds();
  for (const uint32_t partner : partners) {
    if (partner == rank_) continue;
    Peer& peer = peers_[partner];
    if (peer.asked && now > std::max(since, peer.heard_at) + timeout_seconds_) {
      return Fail(Diagnostic::Silent(partner, timeout_seconds_));
    }
    worked_at = std::max(worked_at, peer.worked_at);
    if (!std::exchange(peer.asked, true)) Send(question_, partner);
  }
  if (partners.empty() && now > since + timeout_seconds_) {
    return Fail(Diagnostic::Silent(rank_, timeout_seconds_));
  }
  // Later than the timeout, to leave the word to one who sees a silent rank.
  if (!partners.empty() && now > worked_at + 2 * timeout_seconds_) {
    const uint32_t other = partners[0] != rank_ ? partners[0] : partners.back();
    return Fail(Diagnostic::Circular(other, rank_, 2 * timeout_seconds_));
  }
  return {};
}

Status MpiWatch::AwaitPoll(std::span<const uint32_t> partners,
                           const std::function<Status(bool&)>& poll) {
  MEMPLAN_TRY(status());
  const double since = NowSeconds();
  const double period = std::min(timeout_seconds_ / 16, kLongestReviewSeconds);
  double worked_at = since;
  for (double reviewed_at = since;;) {
    bool done = false;
    MEMPLAN_TRY(poll(done));
    if (done) return {};
    const double now = NowSeconds();
    Listen(now - worked_at);
    MEMPLAN_TRY(status());
    if (now >= reviewed_at + period) {
      reviewed_at = now;
      MEMPLAN_TRY(Review(partners, since, worked_at));
    }
    NapAfter(now - since);
  }
}

Status MpiWatch::CallRoll(std::span<const uint32_t> partners) {
  const double since = NowSeconds();
  return Await(partners, [&](bool& done) {
    done = std::ranges::all_of(partners, [&](uint32_t partner) {
      return partner == rank_ || peers_[partner].heard_at > since;
    });
    return Status{};
  });
}

Status MpiWatch::Fail(const Diagnostic& diagnostic) {
  // What looks like a failure here may be the echo of one that is on its way.
  if (!failed_) Listen(0);
  if (failed_) return status();
  failed_ = true;
  fate_ = {Signal::Kind::kDiagnostic, 0, diagnostic};
  for (uint32_t other = 0; other < size(); ++other) {
    if (other == rank_) continue;
    MPI_Issend(&fate_, sizeof(Signal), MPI_BYTE, static_cast<int>(other),
               kSignalTag, all_, &peers_[other].diagnostic);
  }
  const double since = NowSeconds();
  const double linger = std::min(timeout_seconds_ / 4, kLingerSeconds);
  for (uint32_t other = 0; other < size(); ++other) {
    int taken = other == diagnostic.culprit ? 1 : 0;
    while (taken == 0 && NowSeconds() < since + linger &&
           MPI_Test(&peers_[other].diagnostic, &taken, MPI_STATUS_IGNORE) ==
               MPI_SUCCESS) {
      Listen(0);
      NapAfter(NowSeconds() - since);
    }
  }
  return status();
}

Status MpiWatch::Check(int result, uint32_t peer) {
  if (result == MPI_SUCCESS) return {};
  std::array<char, MPI_MAX_ERROR_STRING> text = {};
  int length = 0;
  MPI_Error_string(result, text.data(), &length);
  return Fail(Diagnostic::Against(peer, "rank %u cannot be reached: %s", peer,
                                  text.data()));
}

void MpiWatch::Close() {
  if (listening_ == MPI_REQUEST_NULL) return;
  MPI_Cancel(&listening_);
  MPI_Request_free(&listening_);
}

}  // namespace memplan::comm

// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)
