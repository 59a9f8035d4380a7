// What a person at a terminal gets: colour, a line of progress, and Ctrl-C.
#pragma once

#include <chrono>
#include <csignal>

#include "planner/driver/options.h"

namespace memplan {

// For standard output. Respects NO_COLOR.
bool WantsColour();

// From Begin to End, the first SIGINT interrupts the search instead of ending
// the program. Only one may be between the two at a time.
class SearchWatch final : public SearchObserver {
 public:
  void Begin() override;
  void End() override;
  void Progress(const SearchProgress& progress) override;
  bool Interrupted() const override;

 private:
  using Clock = std::chrono::steady_clock;

  struct sigaction earlier_action_{};
  bool on_terminal_ = false;
  bool drawn_ = false;
  Clock::time_point began_;
  Clock::time_point next_draw_;
};

}  // namespace memplan
