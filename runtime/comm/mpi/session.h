// Starts and ends MPI under a deadline.
#pragma once

#include <mpi.h>

#include <future>

#include "runtime/core/status.h"

namespace memplan::comm {

// MPI_Init and MPI_Finalize wait for every process without end, so they run on
// a thread that can be left behind. Without End, MPI is never finalised.
class MpiSession {
 public:
  ~MpiSession();

  // False if the time ran out.
  bool Start(double timeout_seconds);
  bool End(double timeout_seconds);

  // Fails unless the level of threading that MPI grants lets this one call it.
  static Status CheckThread();

  // All processes. Calls on it return their errors.
  MPI_Comm all() const { return all_; }

 private:
  MPI_Comm all_ = MPI_COMM_NULL;
  std::promise<bool> finalise_;
  std::future<void> ended_;
};

}  // namespace memplan::comm
