// memplan._core.Model: a LoadedModel that takes Python's buffers.

#include "python/model.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <deque>
#include <memory>
#include <mutex>

#include "runtime/serve/loaded_model.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

namespace nb = nanobind;

// Keeps an object's bytes where they are. None has no bytes.
class HeldBuffer {
 public:
  HeldBuffer(nb::handle object, int flags) {
    if (!object.is_none() &&
        PyObject_GetBuffer(object.ptr(), &view_, flags) != 0)
      throw nb::python_error();
  }
  HeldBuffer(const HeldBuffer&) = delete;
  HeldBuffer& operator=(const HeldBuffer&) = delete;
  ~HeldBuffer() { PyBuffer_Release(&view_); }

  std::span<std::byte> bytes() const {
    return {static_cast<std::byte*>(view_.buf), static_cast<size_t>(view_.len)};
  }

 private:
  Py_buffer view_ = {};
};

void RaiseIfFailed(llvm::Error error) {
  if (!error) return;
  std::string message;
  Code code = Code::kBadArgument;
  llvm::handleAllErrors(std::move(error), [&](const llvm::ErrorInfoBase& info) {
    message = Printable(info.message());
    code = CodeOf(info.convertToErrorCode());
  });
  const nb::object type =
      code == Code::kBackendFailed || code == Code::kRankLost
          ? nb::borrow(PyExc_OSError)
          : nb::module_::import_("memplan").attr("BadInputError");
  PyErr_SetString(type.ptr(), message.c_str());
  throw nb::python_error();
}

// Each port's name, type and shape. An output that is None has no type.
using PortList = std::vector<
    std::tuple<std::string, std::optional<std::string>, std::vector<int64_t>>>;

PortList ListPorts(std::span<const WholePort> ports) {
  PortList list;
  for (const WholePort& port : ports) {
    std::optional<std::string> type;
    if (!port.absent) type = DTypeName(port.dtype);
    list.emplace_back(port.name, type, port.shape);
  }
  return list;
}

class PythonModel {
 public:
  PythonModel(nb::handle plan, nb::handle weights, uint32_t threads)
      : weights_(weights, PyBUF_SIMPLE) {
    const HeldBuffer file(plan, PyBUF_SIMPLE);
    const std::span<std::byte> data = weights_.bytes();
    Alone([&]() -> llvm::Error {
      MEMPLAN_RETURN_IF_ERROR(model_->Open(
          {.plan = file.bytes(),
           .weights = {reinterpret_cast<const char*>(data.data()), data.size()},
           .backend = {.threads = threads}}));
      LocalRanks& ranks = model_->engine().ranks();
      if (ranks.numbers().size() == model_->plan().rank_count())
        return llvm::Error::success();
      return ranks.End(BadInput(
          "Python runs all ranks as threads; start it without a launcher"));
    });
  }

  PythonModel(const PythonModel&) = delete;
  PythonModel& operator=(const PythonModel&) = delete;
  ~PythonModel() {
    // A forked child lacks the model's threads, and would wait for them.
    if (getpid() != owner_) std::ignore = model_.release();
  }

  std::vector<std::string> EntryPoints() const {
    return EntryPointNames(model_->plan());
  }

  std::pair<PortList, PortList> Ports(const std::string& entry) {
    const Interface* interface = nullptr;
    Alone([&] { return model_->FindEntryPoint(entry).moveInto(interface); });
    return {ListPorts(interface->inputs), ListPorts(interface->outputs)};
  }

  void Call(const std::string& entry, const nb::list& inputs,
            const nb::list& outputs, int64_t lane) {
    std::deque<HeldBuffer> held;
    std::vector<std::span<const std::byte>> read;
    std::vector<std::span<std::byte>> written;
    for (const nb::handle input : inputs)
      read.emplace_back(held.emplace_back(input, PyBUF_SIMPLE).bytes());
    for (const nb::handle output : outputs)
      written.push_back(held.emplace_back(output, PyBUF_WRITABLE).bytes());
    Alone([&]() -> llvm::Error {
      MEMPLAN_ASSIGN_OR_RETURN(const Interface* interface,
                               model_->FindEntryPoint(entry));
      return model_->Call(*interface, {read, written}, lane);
    });
  }

  void Reset() {
    Alone([&] { return model_->Reset(); });
  }

 private:
  // Does the work without the GIL, after any other thread's.
  void Alone(llvm::function_ref<llvm::Error()> work) {
    RaiseIfFailed([&] {
      const nb::gil_scoped_release released;
      const std::scoped_lock lock(turn_);
      return CatchExceptions(work);
    }());
  }

  HeldBuffer weights_;
  std::unique_ptr<LoadedModel> model_ = std::make_unique<LoadedModel>();
  pid_t owner_ = getpid();
  std::mutex turn_;
};

}  // namespace

void DefineModel(nb::module_& module) {
  nb::class_<PythonModel>(module, "Model")
      .def(nb::init<nb::handle, nb::handle, uint32_t>(), nb::arg(),
           nb::arg().none(), nb::arg())
      .def("entry_points", &PythonModel::EntryPoints)
      .def("ports", &PythonModel::Ports)
      .def("call", &PythonModel::Call)
      .def("reset", &PythonModel::Reset);
}

}  // namespace memplan
