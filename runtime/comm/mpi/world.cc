// A process of a launcher as a World, and the module's entry point.

#include "runtime/comm/world.h"

#include <mpi.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <list>
#include <map>
#include <string>
#include <thread>
#include <type_traits>
#include <utility>

#include "runtime/comm/clock.h"
#include "runtime/comm/launch.h"
#include "runtime/comm/mpi/watch.h"
#include "runtime/core/status.h"

// MPI's checker cannot follow a request that outlives a function.
// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker)

namespace memplan::comm {
namespace {

MPI_Comm CopyOfCommWorld() {
  MPI_Comm all = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &all);
  MPI_Comm_set_errhandler(all, MPI_ERRORS_RETURN);
  return all;
}

void HoldMpi(std::promise<MPI_Comm> started, std::future<bool> finalise,
             std::promise<void> ended) {
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level);
  started.set_value(CopyOfCommWorld());
  if (finalise.get()) MPI_Finalize();
  ended.set_value();
}

// MPI_Init and MPI_Finalize wait for every process without end, so they run on
// a thread that can be left behind. Without End, MPI is never finalised.
class MpiSession {
 public:
  ~MpiSession() {
    if (ended_.valid()) finalise_.set_value(false);
  }

  // False if the time ran out.
  bool Start(double timeout_seconds) {
    int embedded = 0;
    MPI_Initialized(&embedded);
    if (embedded != 0) {
      all_ = CopyOfCommWorld();
      return true;
    }
    std::promise<MPI_Comm> started;
    std::promise<void> ended;
    std::future<MPI_Comm> all = started.get_future();
    ended_ = ended.get_future();
    std::thread(HoldMpi, std::move(started), finalise_.get_future(),
                std::move(ended))
        .detach();
    if (all.wait_for(WaitOf(timeout_seconds)) != std::future_status::ready) {
      return false;
    }
    all_ = all.get();
    return true;
  }

  bool End(double timeout_seconds) {
    if (!ended_.valid()) return true;
    finalise_.set_value(true);
    return std::exchange(ended_, {}).wait_for(WaitOf(timeout_seconds)) ==
           std::future_status::ready;
  }

  // All processes. Calls on it return their errors.
  MPI_Comm all() const { return all_; }

 private:
  MPI_Comm all_ = MPI_COMM_NULL;
  std::promise<bool> finalise_;
  std::future<void> ended_;
};

// What is posted goes in letters of this size, and a last one that is shorter.
constexpr size_t kLetterBytes = 64 << 20;

class MpiWorld final : public ProcessWorld {
 public:
  MpiWorld(const Plan& plan, const WorldOptions& options)
      : plan_(plan), options_(options) {}

  ~MpiWorld() override {
    if (watch_ && !left_) Abandon(rank_, "it stopped early");
  }

  Status Open() {
    int finalised = 0;
    MPI_Finalized(&finalised);
    if (finalised != 0) {
      return {Code::kRankLost,
              "MPI has ended in this process; to open a second model or world, "
              "call MPI_Init_thread yourself before the first"};
    }
    const LaunchInfo launch = FindLaunch();
    if (!session_.Start(options_.timeout_seconds)) return NotStarted(launch);
    MEMPLAN_TRY(CheckThread());
    watch_ =
        std::make_unique<MpiWatch>(session_.all(), options_.timeout_seconds);
    rank_ = watch_->rank();
    if (watch_->size() != launch.processes) {
      return Refuse(Diagnostic::Against(
          rank_,
          "the launcher started %u processes, but MPI joined %u; use the "
          "mpirun of the MPI that memplan was built with, or srun --mpi=pmix",
          launch.processes, watch_->size()));
    }
    MEMPLAN_TRY(ComparePlans());
    if (watch_->size() != plan_.rank_count()) {
      return Refuse(Diagnostic::Against(
          rank_,
          "the launcher started %u processes, but the plan has %u %s; start "
          "one for each rank",
          watch_->size(), plan_.rank_count(),
          plan_.rank_count() == 1 ? "rank" : "ranks"));
    }
    return {};
  }

  const char* name() const override { return "mpi"; }
  std::span<const uint32_t> local_ranks() const override { return {&rank_, 1}; }
  Watch& watch() override { return *watch_; }

  // Fails unless the level of threading that MPI grants lets this one call it.
  Status CheckThread() override {
    int level = MPI_THREAD_SINGLE;
    int is_main = 0;
    MPI_Query_thread(&level);
    MPI_Is_thread_main(&is_main);
    if (level >= MPI_THREAD_SERIALIZED || is_main != 0) return {};
    return {Code::kBackendFailed,
            "MPI serves only the thread that started it; memplan needs "
            "MPI_THREAD_SERIALIZED, or to be called from that thread"};
  }

  Status Connect(uint32_t /*rank*/, Backend& backend,
                 std::unique_ptr<Transport>& transport) override {
    MEMPLAN_TRY(CheckThread());
    MEMPLAN_TRY(watch_->Pulse());
    transport = MakeMpiTransport(plan_, backend, *watch_);
    return {};
  }

  Status Post(uint32_t /*from*/, uint32_t to, uint32_t tag,
              std::span<const std::byte> bytes) override {
    MEMPLAN_TRY(watch_->Pulse());
    MEMPLAN_TRY(DropDelivered());
    for (size_t size = kLetterBytes; size == kLetterBytes;) {
      size = std::min(bytes.size(), kLetterBytes);
      letters_.push_back({to, tag, {bytes.data(), bytes.data() + size}});
      Letter& letter = letters_.back();
      MEMPLAN_TRY(watch_->Check(
          MPI_Isend(letter.bytes.data(), static_cast<int>(size), MPI_BYTE,
                    static_cast<int>(to), static_cast<int>(tag), watch_->all(),
                    &letter.request),
          to));
      bytes = bytes.subspan(size);
    }
    return {};
  }

  Status Collect(uint32_t from, uint32_t /*to*/, uint32_t tag,
                 std::vector<std::byte>& bytes) override {
    MEMPLAN_TRY(watch_->Pulse());
    bytes.clear();
    for (int size = kLetterBytes; size == kLetterBytes;) {
      MPI_Message letter = MPI_MESSAGE_NULL;
      MPI_Status envelope;
      MEMPLAN_TRY(AwaitFlag(from, [&](int* found) {
        return MPI_Improbe(static_cast<int>(from), static_cast<int>(tag),
                           watch_->all(), found, &letter, &envelope);
      }));
      MPI_Get_count(&envelope, MPI_BYTE, &size);
      const size_t offset = bytes.size();
      bytes.resize(offset + size);
      MPI_Request request = MPI_REQUEST_NULL;
      MEMPLAN_TRY(watch_->Check(
          MPI_Imrecv(bytes.data() + offset, size, MPI_BYTE, &letter, &request),
          from));
      MEMPLAN_TRY(AwaitRequest(from, request));
    }
    return {};
  }

  void Abandon(uint32_t rank, const char* reason) override {
    if (!left_)
      static_cast<void>(watch_->Fail(Diagnostic::Failed(rank, reason)));
  }

  Status Barrier() override {
    std::vector<std::vector<std::byte>> ignored;
    MEMPLAN_TRY(GatherAtFirst(kBarrierTag, {}, ignored));
    MEMPLAN_TRY(ReleaseFromFirst(kBarrierTag));
    // A letter that nobody collected may never be complete.
    for (Letter& letter : letters_) {
      if (letter.tag == kBarrierTag) {
        MEMPLAN_TRY(AwaitRequest(letter.to, letter.request));
      }
    }
    return {};
  }

  Status Leave(uint32_t /*rank*/) override {
    MEMPLAN_TRY(Barrier());
    watch_->Close();
    left_ = true;
    if (session_.End(options_.timeout_seconds)) return {};
    return {Code::kRankLost, "a rank has died or hangs as the job ends"};
  }

 private:
  struct Letter {
    uint32_t to = 0;
    uint32_t tag = 0;
    std::vector<std::byte> bytes;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  // Until MPI has started, no process can hear from another.
  Status NotStarted(const LaunchInfo& launch) {
    const std::string who =
        launch.processes == 2
            ? "rank " + std::to_string(1 - launch.rank)
            : "rank " + std::to_string(launch.rank) +
                  " is ready, but a rank that does not say so";
    refusal_ = Diagnostic::Against(
        launch.rank,
        "%s has not started MPI within %g s; if it is only slow, raise the "
        "timeout",
        who.c_str(), options_.timeout_seconds);
    return refusal_.status();
  }

  // For a fault that every process finds.
  Status Refuse(const Diagnostic& diagnostic) {
    refusal_ = diagnostic;
    MEMPLAN_TRY(Leave(rank_));
    return {Code::kBadArgument, refusal_.text.data()};
  }

  // The commonest plan is taken to be the right one, and rank 0's in a tie.
  Status ComparePlans() {
    const std::array<uint64_t, 2> own = {options_.plan_digest,
                                         plan_.rank_count()};
    std::vector<std::vector<std::byte>> plans;
    MEMPLAN_TRY(GatherAtFirst(kPlanTag, std::as_bytes(std::span(own)), plans));
    std::map<std::vector<std::byte>, uint32_t> holders;
    for (const auto& digest : plans) ++holders[digest];
    uint32_t right = 0;
    for (uint32_t other = 0; other < plans.size(); ++other) {
      if (holders[plans[other]] > holders[plans[right]]) right = other;
    }
    for (uint32_t other = 0; other < plans.size(); ++other) {
      if (plans[other] == plans[right]) continue;
      // Nobody is silent, so all are waited for to take the diagnostic.
      return watch_->Fail(Diagnostic::Against(
          rank_,
          "rank %u holds another plan than rank %u; give every process the "
          "same file",
          other, right));
    }
    return ReleaseFromFirst(kPlanTag);
  }

  // Only rank 0 gets `all`.
  Status GatherAtFirst(uint32_t tag, std::span<const std::byte> own,
                       std::vector<std::vector<std::byte>>& all) {
    MEMPLAN_TRY(Post(rank_, 0, tag, own));
    all.resize(rank_ == 0 ? watch_->size() : 0);
    for (uint32_t other = 0; other < all.size(); ++other) {
      MEMPLAN_TRY(Collect(other, 0, tag, all[other]));
    }
    return {};
  }

  Status ReleaseFromFirst(uint32_t tag) {
    std::vector<std::byte> nothing;
    if (rank_ != 0) return Collect(0, rank_, tag, nothing);
    for (uint32_t other = 1; other < watch_->size(); ++other) {
      MEMPLAN_TRY(Post(0, other, tag, nothing));
    }
    return {};
  }

  // `test` is a call of MPI's that sets a flag.
  template <typename Test>
  Status AwaitFlag(uint32_t peer, const Test& test) {
    return watch_->Await({&peer, 1}, [&](bool& done) {
      int flag = 0;
      MEMPLAN_TRY(watch_->Check(test(&flag), peer));
      done = flag != 0;
      return Status{};
    });
  }

  Status AwaitRequest(uint32_t peer, MPI_Request& request) {
    return AwaitFlag(peer, [&](int* complete) {
      return MPI_Test(&request, complete, MPI_STATUS_IGNORE);
    });
  }

  Status DropDelivered() {
    for (auto letter = letters_.begin(); letter != letters_.end();) {
      int complete = 0;
      MEMPLAN_TRY(watch_->Check(
          MPI_Test(&letter->request, &complete, MPI_STATUS_IGNORE),
          letter->to));
      letter = complete != 0 ? letters_.erase(letter) : std::next(letter);
    }
    return {};
  }

  Plan plan_;
  WorldOptions options_;
  MpiSession session_;
  std::unique_ptr<MpiWatch> watch_;
  uint32_t rank_ = 0;
  std::list<Letter> letters_;
  bool left_ = false;
  Diagnostic refusal_;
};

}  // namespace

extern "C" __attribute__((visibility("default"))) void MemplanOpenWorld(
    const char* version, const Plan* plan, const WorldOptions* options,
    std::unique_ptr<World>* world, Status* status) {
  static bool opened = false;
  if (std::strcmp(version, MEMPLAN_VERSION) != 0) {
    *status = {Code::kBackendFailed,
               "the MPI module is of another memplan: " MEMPLAN_VERSION};
  } else if (std::exchange(opened, true)) {
    *status = {Code::kBadArgument, "a process can join its job only once"};
  } else {
    auto fresh = std::make_unique<MpiWorld>(*plan, *options);
    *status = Outliving(fresh->Open());
    if (status->ok()) *world = std::move(fresh);
  }
}

static_assert(std::is_same_v<decltype(&MemplanOpenWorld), OpenWorldFunction>);

}  // namespace memplan::comm

// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)
