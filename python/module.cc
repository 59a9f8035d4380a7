// memplan._core: the planner's C API, with Ctrl-C, and loaded models.

#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <chrono>
#include <future>
#include <memory>

#include "memplan/planner.h"
#include "python/model.h"

namespace {

namespace nb = nanobind;

using OwnedReport =
    std::unique_ptr<const memplan_report, decltype(&memplan_free_report)>;

// Python handles signals only on its own threads, so this one stays free.
OwnedReport ExecuteInterruptibly(const std::vector<const char*>& arguments) {
  constexpr std::chrono::milliseconds kPoll(50);
  std::atomic<bool> stop = false;
  const memplan_command command = {
      sizeof command, arguments.data(), arguments.size(),
      [](void* flag) { return static_cast<std::atomic<bool>*>(flag)->load(); },
      &stop};
  auto result = std::async(std::launch::async, [&command] {
    return OwnedReport(memplan_execute(&command), memplan_free_report);
  });
  for (bool ready = false; !ready;) {
    if (!stop && PyErr_CheckSignals() != 0) stop = true;
    const nb::gil_scoped_release released;
    ready = result.wait_for(kPoll) == std::future_status::ready;
  }
  if (stop) throw nb::python_error();
  return result.get();
}

std::tuple<int, nb::bytes, nb::bytes> Execute(
    const std::vector<nb::bytes>& words) {
  std::vector<const char*> arguments;
  arguments.reserve(words.size());
  for (const nb::bytes& word : words) arguments.push_back(word.c_str());
  const OwnedReport report = ExecuteInterruptibly(arguments);
  if (report == nullptr) throw std::bad_alloc();
  return {report->status, nb::bytes(report->json), nb::bytes(report->text)};
}

}  // namespace

NB_MODULE(_core, module) {
  module.def("execute", Execute);
  memplan::DefineModel(module);
}
