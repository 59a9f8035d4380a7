#include "tests/runtime/conformance/harness.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "schema/limits.h"

namespace memplan::conformance {
namespace {

using Bytes = std::vector<uint8_t>;
// What each storage holds after a run.
using Contents = std::map<Bytes*, Bytes>;

Code RunOnce(const Device& device, Op op, const fb::Attributes& attributes,
             const std::vector<Operand>& operands, Fence fence,
             Contents& contents) {
  std::vector<TensorRef> refs(operands.size());
  for (size_t i = 0; i < refs.size(); ++i) {
    const auto& [tensor, access] = operands[i];
    if (!tensor.present()) continue;
    refs[i] = {
        {{tensor.dtype, tensor.shape, tensor.strides, tensor.offset}, access}};
  }
  const std::vector<OperandLayout> layouts(refs.begin(), refs.end());
  if (const auto fault = SignatureFault(op, attributes, layouts)) {
    ADD_FAILURE() << "the test's step is invalid: " << *fault;
    return Code::kBadArgument;
  }

  const Call call{.op = op, .attributes = &attributes, .operands = refs};
  const std::unique_ptr<Backend> backend = device.MakeBackend();
  EXPECT_TRUE(backend->Reserve({.steps = 1}).ok());
  EXPECT_TRUE(backend->Prepare(call).ok());
  const Bytes rubbish(RoundUp(backend->workspace_bytes(), kWorkspaceAlignment),
                      fence == Fence::kStart ? 0xff : 0x7b);
  const auto workspace = device.Upload(rubbish, fence);
  EXPECT_TRUE(backend->BindWorkspace({workspace.get(), rubbish.size()}).ok());

  std::map<Bytes*, std::shared_ptr<std::byte>> memories;
  for (size_t i = 0; i < refs.size(); ++i) {
    const Tensor& tensor = operands[i].tensor;
    if (!tensor.present()) continue;
    auto& memory = memories[tensor.storage.get()];
    if (memory == nullptr) memory = device.Upload(*tensor.storage, fence);
    refs[i].data = memory.get() + tensor.offset * ElementBytes(tensor.dtype);
  }
  const Status launched = backend->Launch(call);
  const Status finished = backend->Finish();
  for (const auto& [storage, memory] : memories) {
    contents[storage].resize(storage->size());
    device.Download(memory.get(), contents[storage]);
  }
  return launched.ok() ? finished.code : launched.code;
}

}  // namespace

void Conformance::SetUp() {
  const std::string absence = GetParam()->Absence();
  if (!absence.empty()) GTEST_SKIP() << absence;
}

Code Conformance::TryRun(Op op, const Attributes& attributes,
                         const std::vector<Operand>& operands) {
  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(fb::Attributes::Pack(builder, &attributes));
  const auto& packed =
      *flatbuffers::GetRoot<fb::Attributes>(builder.GetBufferPointer());

  Contents first;
  Contents second;
  const Code code =
      RunOnce(*GetParam(), op, packed, operands, Fence::kStart, first);
  if (code == Code::kBadArgument) return code;
  EXPECT_EQ(RunOnce(*GetParam(), op, packed, operands, Fence::kEnd, second),
            code);
  EXPECT_TRUE(first == second) << "the results depend on addresses";

  for (const auto& [tensor, access] : operands) {
    if (!tensor.present() || !Writes(access)) continue;
    const uint8_t* results = first[tensor.storage.get()].data();
    for (int64_t i = 0, count = tensor.count(); i < count; ++i) {
      uint8_t* element = tensor.Address(i);
      std::copy_n(results + (element - tensor.storage->data()),
                  ElementBytes(tensor.dtype), element);
    }
  }
  for (const auto& [storage, bytes] : first) {
    EXPECT_TRUE(*storage == bytes) << "a byte outside the results changed";
  }
  return code;
}

void Conformance::Run(Op op, const Attributes& attributes,
                      const std::vector<Operand>& operands) {
  EXPECT_EQ(TryRun(op, attributes, operands), Code::kOk);
}

int64_t Conformance::Between(int64_t low, int64_t high) {
  return low + static_cast<int64_t>(random_() % (high - low + 1));
}

DType Conformance::AnyFloat() {
  constexpr DType kTypes[] = {DType::kF32, DType::kF32, DType::kF64,
                              DType::kF16, DType::kBF16};
  return kTypes[Between(0, 4)];
}

DType Conformance::AnyInteger() {
  constexpr DType kTypes[] = {DType::kU8, DType::kI8, DType::kI16, DType::kI32,
                              DType::kI64};
  return kTypes[Between(0, 4)];
}

Dims Conformance::AnyShape(int64_t least_rank, int64_t most_rank) {
  Dims shape(Between(least_rank, most_rank));
  for (int64_t& extent : shape) extent = AnyExtent();
  return shape;
}

Dims Conformance::AnyStrides(const Dims& shape, bool may_repeat) {
  const bool dense = OneIn(3);
  std::vector<size_t> inner_first(shape.size());
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  if (!dense && OneIn(2)) {
    for (int64_t i = 1; i < std::ssize(shape); ++i) {
      std::swap(inner_first[i], inner_first[Between(0, i)]);
    }
  }
  Dims strides(shape.size());
  int64_t next = 1;
  for (const size_t axis : inner_first) {
    if (!dense && may_repeat && OneIn(8)) continue;
    if (!dense && OneIn(4)) next += Between(1, 2);
    strides[axis] = !dense && OneIn(6) ? -next : next;
    next *= std::max<int64_t>(shape[axis], 1);
    // Nothing may depend on a stride that is never taken.
    if (shape[axis] == 1 && OneIn(2)) strides[axis] = INT64_MAX / 2;
  }
  return strides;
}

Tensor Conformance::Output(DType dtype, const Dims& shape) {
  return Strided(dtype, shape, AnyStrides(shape, false));
}

Tensor Conformance::Filled(DType dtype, const Dims& shape, double low,
                           double high) {
  return Randomised(Output(dtype, shape), low, high);
}

Tensor Conformance::Input(DType dtype, const Dims& shape, double low,
                          double high) {
  return Randomised(Strided(dtype, shape, AnyStrides(shape, true)), low, high);
}

Tensor Conformance::Randomised(Tensor tensor, double low, double high) {
  if (tensor.dtype == DType::kU8 || tensor.dtype == DType::kBool) {
    low = std::max(low, 0.0);
  }
  if (tensor.dtype == DType::kBool) high = 1;
  for (int64_t i = 0, count = tensor.count(); i < count; ++i) {
    const double unit = static_cast<double>(random_() >> 11) * 0x1p-53;
    tensor.Set(i, IsFloat(tensor.dtype)
                      ? low + unit * (high - low)
                      : std::floor(std::ceil(low) +
                                   unit * (std::floor(high - low) + 1)));
  }
  return tensor;
}

INSTANTIATE_TEST_SUITE_P(, Conformance, testing::ValuesIn(Devices()),
                         [](const auto& test) { return test.param->name(); });

}  // namespace memplan::conformance
