#include "runtime/comm/mpi/session.h"

#include <thread>
#include <utility>

#include "runtime/comm/clock.h"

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

}  // namespace

MpiSession::~MpiSession() {
  if (ended_.valid()) finalise_.set_value(false);
}

bool MpiSession::Start(double timeout_seconds) {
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

Status MpiSession::CheckThread() {
  int level = MPI_THREAD_SINGLE;
  int is_main = 0;
  MPI_Query_thread(&level);
  MPI_Is_thread_main(&is_main);
  if (level >= MPI_THREAD_SERIALIZED || is_main != 0) return {};
  return {Code::kBackendFailed,
          "MPI serves only the thread that started it; memplan needs "
          "MPI_THREAD_SERIALIZED, or to be called from that thread"};
}

bool MpiSession::End(double timeout_seconds) {
  if (!ended_.valid()) return true;
  finalise_.set_value(true);
  return std::exchange(ended_, {}).wait_for(WaitOf(timeout_seconds)) ==
         std::future_status::ready;
}

}  // namespace memplan::comm
