// The handler may interrupt anything, so nothing here allocates or locks.
#include "cli/program/cut_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <charconv>
#include <climits>
#include <csignal>
#include <cstdint>
#include <string_view>
#include <tuple>

#include "cli/outcome.h"
#include "profiler/report/json.h"

namespace memplan {
namespace {

bool reports_cut_as_json = false;
std::atomic_flag reporting_cut;
std::array<char, PATH_MAX + 256> mapping_line;

// Of a line such as "7f00-7f80 r--p 00000000 fe:00 1234   /path".
std::string_view FileOfLine(std::string_view line, uintptr_t address) {
  uintptr_t begin = 0;
  uintptr_t end = 0;
  const char* const last = line.data() + line.size();
  const char* dash = std::from_chars(line.data(), last, begin, 16).ptr;
  if (dash != last) std::from_chars(dash + 1, last, end, 16);
  const size_t path = line.find('/');
  if (address < begin || address >= end || path == line.npos) return {};
  return line.substr(path);
}

// Empty if none is. Characters that JSON would escape, or a terminal obey, are
// replaced.
std::string_view FileMappedAt(uintptr_t address) {
  const int maps = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
  size_t length = 0;
  for (char c = 0; read(maps, &c, 1) == 1;) {
    if (c == '\n') {
      const auto file = FileOfLine({mapping_line.data(), length}, address);
      if (!file.empty()) return file;
      length = 0;
    } else if (length < mapping_line.size()) {
      const bool plain =
          static_cast<unsigned char>(c) >= ' ' && c != '"' && c != '\\';
      mapping_line[length++] = plain ? c : '?';
    }
  }
  return {};
}

void WriteRaw(int descriptor, std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    std::ignore = write(descriptor, part.data(), part.size());
  }
}

void OnBusError(int number, siginfo_t* info, void* /*context*/) {
  // Other threads read the same file.
  while (reporting_cut.test_and_set()) pause();
  const std::string_view file =
      info->si_code == BUS_ADRERR
          ? FileMappedAt(reinterpret_cast<uintptr_t>(info->si_addr))
          : "";
  if (file.empty()) {
    std::signal(number, SIG_DFL);
    std::raise(number);
    return;
  }
  constexpr std::string_view kCause =
      ": it was cut while in use, or its disk failed";
  WriteRaw(STDERR_FILENO, {"memplan: ", file, kCause, "\n"});
  if (reports_cut_as_json) {
    static_assert(kJsonSchemaVersion == 1);
    WriteRaw(STDOUT_FILENO,
             {R"({"schema_version": 1, "status": "environment_failure", )"
              R"("options": {}, "error": ")",
              file, kCause, "\"}\n"});
  }
  _exit(kEnvironment);
}

}  // namespace

void ExitWhenAFileIsCut(bool json) {
  reports_cut_as_json = json;
  struct sigaction action{};
  action.sa_sigaction = OnBusError;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, nullptr);
}

}  // namespace memplan
