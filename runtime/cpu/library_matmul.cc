// oneDNN's matmul primitive. Loading uses its C++ API, which throws; running
// uses its C API, which does not.

#include <oneapi/dnnl/dnnl.hpp>
#include <string_view>
#include <utility>

#include "runtime/cpu/matmul.h"

namespace memplan::cpu {
namespace {

constexpr size_t kMaxScratchpadBytes = size_t{8} << 20;
constexpr std::array kRoles = {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST,
                               DNNL_ARG_SCRATCHPAD};

dnnl::matmul::primitive_desc Describe(const LibraryMatmul::Shape& shape,
                                      const dnnl::engine& engine) {
  const auto matrix = [&](int64_t rows, int64_t columns, size_t strides) {
    return dnnl::memory::desc(
        {rows, columns}, dnnl::memory::data_type::f32,
        dnnl::memory::dims{shape[strides], shape[strides + 1]});
  };
  const auto a = matrix(shape[0], shape[2], 3);
  const auto b = matrix(shape[2], shape[1], 5);
  const auto y = matrix(shape[0], shape[1], 7);
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  if (shape.back() != 0) {
    dnnl::post_ops sum;
    sum.append_sum();
    attributes.set_post_ops(sum);
  }
#if DNNL_VERSION_MAJOR >= 3
  return {engine, a, b, y, attributes};
#else
  return {dnnl::matmul::desc(a, b, y), attributes, engine};
#endif
}

}  // namespace

struct LibraryMatmul::Handles {
  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  dnnl::matmul primitive;
  std::array<dnnl::memory, kRoles.size()> memories;
  size_t scratchpad_bytes = 0;
};

LibraryMatmul::LibraryMatmul(std::unique_ptr<Handles> handles)
    : handles_(std::move(handles)) {}

LibraryMatmul::~LibraryMatmul() = default;

std::unique_ptr<LibraryMatmul> LibraryMatmul::Create(const Shape& shape) {
  try {
    auto handles = std::make_unique<Handles>();
    const auto description = Describe(shape, handles->engine);
    handles->scratchpad_bytes = description.scratchpad_desc().get_size();
    if (std::string_view(description.impl_info_str()).starts_with("ref") ||
        handles->scratchpad_bytes > kMaxScratchpadBytes) {
      return nullptr;
    }
    handles->primitive = dnnl::matmul(description);
    for (size_t i = 0; i < kRoles.size(); ++i) {
      handles->memories[i] = dnnl::memory(
          description.query_md(dnnl::query::exec_arg_md, kRoles[i]),
          handles->engine, DNNL_MEMORY_NONE);
    }
    return std::unique_ptr<LibraryMatmul>(
        new LibraryMatmul(std::move(handles)));
  } catch (const dnnl::error&) {
    return nullptr;
  }
}

int64_t LibraryMatmul::workspace_bytes() const {
  return static_cast<int64_t>(handles_->scratchpad_bytes);
}

Status LibraryMatmul::Multiply(std::byte* a, std::byte* b, std::byte* y,
                               Context& context) const {
  const std::array addresses = {a, b, y, context.workspace().data()};
  const bool done = context.InLibrary([&] {
    std::array<dnnl_exec_arg_t, kRoles.size()> arguments;
    for (size_t i = 0; i < kRoles.size(); ++i) {
      arguments[i] = {kRoles[i], handles_->memories[i].get(true)};
      if (dnnl_memory_set_data_handle(arguments[i].memory, addresses[i]) !=
          dnnl_success) {
        return false;
      }
    }
    dnnl_stream_t stream = handles_->stream.get(true);
    return dnnl_primitive_execute(handles_->primitive.get(true), stream,
                                  arguments.size(),
                                  arguments.data()) == dnnl_success &&
           dnnl_stream_wait(stream) == dnnl_success;
  });
  if (!done) return {Code::kBackendFailed, "oneDNN failed to multiply"};
  return {};
}

}  // namespace memplan::cpu
