#include "runtime/api/handles.h"
#include "runtime/reference/reference_backend.h"

const memplan_backend* memplan_reference_backend() {
  static constexpr memplan_backend kHandle = {
      nullptr,
      [](memplan::Device*, const memplan::BackendOptions&,
         memplan::Backend*& backend) {
        backend = &memplan::ReferenceBackend();
        return memplan::Status{};
      },
      [](memplan::Backend*) {}};
  return &kHandle;
}
