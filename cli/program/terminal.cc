#include "cli/program/terminal.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <string>
#include <string_view>
#include <tuple>

#include "llvm/Support/raw_ostream.h"
#include "profiler/report/text.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// Most searches end before anyone could read a line.
constexpr std::chrono::milliseconds kQuietTime(500);
constexpr std::chrono::milliseconds kRedrawTime(100);
constexpr const char* kEraseLine = "\r\x1b[K";

std::atomic<bool> interrupted;
static_assert(std::atomic<bool>::is_always_lock_free);

std::atomic<bool> acknowledge;

// A long list's first placement can take seconds more, and a second Ctrl-C
// would lose it.
void OnInterrupt(int /*signal*/) {
  interrupted = true;
  constexpr std::string_view kLine = "\r\x1b[KFinishing the plan...";
  if (acknowledge)
    std::ignore = write(STDERR_FILENO, kLine.data(), kLine.size());
}

// Whether it is a terminal that understands ANSI escapes.
bool TakesEscapes(int descriptor) {
  const char* const kind = std::getenv("TERM");
  return isatty(descriptor) != 0 &&
         (kind == nullptr || std::string_view(kind) != "dumb");
}

size_t TerminalColumns() {
  winsize size{};
  const bool known = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0;
  return known && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

bool WantsColour() {
  const char* const refusal = std::getenv("NO_COLOR");
  return TakesEscapes(STDOUT_FILENO) &&
         (refusal == nullptr || *refusal == '\0');
}

void SearchWatch::Begin() {
  interrupted = false;
  acknowledge = on_terminal_ = TakesEscapes(STDERR_FILENO);
  if (on_terminal_) {
    began_ = Clock::now();
    next_draw_ = began_ + kQuietTime;
  }
  sigaction(SIGINT, nullptr, &earlier_action_);
  // A shell starts background jobs so, to keep its Ctrl-C from them.
  if (earlier_action_.sa_handler == SIG_IGN) return;
  struct sigaction action{};
  action.sa_handler = OnInterrupt;
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  sigaction(SIGINT, &action, nullptr);
}

void SearchWatch::End() {
  sigaction(SIGINT, &earlier_action_, nullptr);
  if (drawn_ || (on_terminal_ && interrupted)) llvm::errs() << kEraseLine;
  drawn_ = false;
}

void SearchWatch::Progress(const SearchProgress& progress) {
  if (!on_terminal_) return;
  const Clock::time_point now = Clock::now();
  if (now < next_draw_) return;
  next_draw_ = now + kRedrawTime;
  const std::string line = Format(
      "Searching, {0:F1} s: arena {1}, floor {2}. Ctrl-C takes this one.",
      std::chrono::duration<double>(now - began_).count(),
      FormatBytes(progress.size_bytes), FormatBytes(progress.floor_bytes));
  // A line that wraps cannot be erased.
  llvm::errs() << kEraseLine + line.substr(0, TerminalColumns() - 1);
  drawn_ = true;
}

bool SearchWatch::Interrupted() const { return interrupted; }

}  // namespace memplan
