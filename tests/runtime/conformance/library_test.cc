// kMatmul and kConv in the layouts that models have, which on CUDA go to
// cuBLASLt and cuDNN. On the emulator, these also count the libraries' calls.

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "runtime/loader/loader.h"
#include "tests/runtime/conformance/harness.h"
#include "tests/runtime/cuda/emulator/libraries.h"

namespace memplan::conformance {
namespace {

using enum fb::DType;
using emulator::LibraryState;

#ifdef MEMPLAN_EMULATED_DIR
constexpr const char* kEmulatedFolder = MEMPLAN_EMULATED_DIR;
#else
constexpr const char* kEmulatedFolder = "";
#endif

// Requires that the emulated module has been opened.
LibraryState& StandIns() {
  const std::string path = std::string(kEmulatedFolder) + "/libmemplan_cuda.so";
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD);
  return *reinterpret_cast<LibraryState* (*)()>(
      dlsym(module, emulator::kLibraryStateSymbol))();
}

// Dense, with its axes in memory in this order, outermost first.
Tensor Ordered(DType dtype, const Dims& shape, const Dims& order) {
  Dims strides(shape.size());
  int64_t next = 1;
  for (size_t i = order.size(); i-- > 0; next *= shape[order[i]]) {
    strides[order[i]] = next;
  }
  return Strided(dtype, shape, strides);
}

Tensor Image(DType dtype, const Dims& shape, bool channels_last) {
  Dims order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  if (channels_last) std::rotate(&order[1], &order[2], &order.back() + 1);
  return Ordered(dtype, shape, order);
}

Tensor Matrix(DType dtype, int64_t rows, int64_t columns, bool transposed) {
  return Ordered(dtype, {rows, columns}, transposed ? Dims{1, 0} : Dims{0, 1});
}

Attributes Sliding(size_t axes, int64_t stride, int64_t pad) {
  return {.strides = Dims(axes, stride),
          .pads_before = Dims(axes, pad),
          .pads_after = Dims(axes, pad),
          .dilations = Dims(axes, 1)};
}

class Libraries : public Conformance {
 protected:
  void SetUp() override {
    Conformance::SetUp();
    if (!emulated() || IsSkipped()) return;
    state_ = &StandIns();
    state_->bias_epilogues = 0;
  }

  void TearDown() override {
    EXPECT_EQ(state_->objects, 0) << "a handle or descriptor leaked";
    *state_ = {};
  }

  bool emulated() const { return GetParam()->name() == "emulated_cuda"; }
  // On other devices, it has no effect.
  LibraryState& state() { return *state_; }

  // Small integers, whose sums are exact in any order and any type.
  Tensor Whole(const Tensor& tensor) {
    for (int64_t i = 0; i < tensor.count(); ++i) tensor.Set(i, Between(-2, 2));
    return tensor;
  }

  // Runs a step that should take so many library calls, and compares it with
  // the same step in f64, which no library takes and the other tests check.
  void Check(Op op, const Attributes& attributes,
             const std::vector<Operand>& operands, int64_t calls) {
    std::vector<Operand> wide = operands;
    for (auto& [tensor, access] : wide) {
      if (!tensor.present()) continue;
      const Values values = tensor.ToValues();
      tensor = Dense(kF64, tensor.shape, {values.begin(), values.end()});
    }
    const int64_t before = Calls();
    Run(op, attributes, wide);
    Run(op, attributes, operands);
    if (emulated()) {
      EXPECT_EQ(Calls() - before, kRuns * calls);
    }
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!Writes(operands[i].access)) continue;
      EXPECT_TRUE(IsClose(operands[i].tensor, wide[i].tensor.ToValues(), kF32));
    }
  }

  // Run() does each step this often.
  static constexpr int64_t kRuns = 2;
  int64_t Calls() const { return state_->matmuls + state_->convolutions; }

 private:
  LibraryState unused_;
  LibraryState* state_ = &unused_;
};

TEST_P(Libraries, MatmulTakesEitherOrientationOfEachMatrix) {
  for (const DType dtype : {kF32, kBF16, kF16}) {
    for (int flips = 0; flips < 16; ++flips) {
      SCOPED_TRACE(flips);
      const int64_t odd = Between(0, 1);
      const auto [m, n, k] = std::tuple(8 + odd, 24 - odd, 16 + odd);
      const DType result = OneIn(4) ? kF32 : dtype;
      Check(Op::kMatmul, {.alpha = -2, .beta = 0.5},
            {In(Whole(Matrix(dtype, m, k, flips & 1))),
             In(Whole(Matrix(dtype, k, n, flips & 2))),
             In(Whole(Matrix(result, m, n, flips & 4))),
             Out(Matrix(result, m, n, flips & 8))},
            1);
    }
  }
}

TEST_P(Libraries, MatmulTakesVectorsAndSlices) {
  for (const Dims& s : {Dims{1, 8, 16}, {8, 1, 16}, {8, 16, 1}, {1, 1, 5}}) {
    for (const int64_t skipped : {0, 1, 8}) {
      // Columns [skipped, skipped + columns) of a wider matrix.
      const auto slice = [&](int64_t rows, int64_t columns) {
        Tensor tensor = Dense(kBF16, {rows, columns + 8});
        tensor.shape[1] = columns;
        tensor.offset = skipped;
        return Whole(tensor);
      };
      Check(Op::kMatmul, {},
            {In(slice(s[0], s[2])), In(slice(s[2], s[1])),
             In(slice(s[0], s[1])), Out(slice(s[0], s[1]))},
            1);
    }
  }
}

TEST_P(Libraries, ALinearLayerIsOneCallWithItsBias) {
  for (const bool epilogue : {true, false}) {
    state().has_bias_epilogue = epilogue;
    const Tensor weight = Whole(Matrix(kBF16, 16, 24, true));
    const Tensor bias = Whole(Dense(kBF16, {24})).Expanded(0, 5);
    Check(Op::kMatmul, {},
          {In(Whole(Dense(kBF16, {70, 5, 16}))), In(weight.Expanded(0, 70)),
           In(bias.Expanded(0, 70)), Out(Dense(kBF16, {70, 5, 24}))},
          1);
    if (emulated()) {
      EXPECT_EQ(state().bias_epilogues, kRuns);
    }
  }
}

TEST_P(Libraries, MatmulTakesBatchesAndBroadcastBiases) {
  const Tensor row = Whole(Dense(kF32, {8})).Expanded(0, 4);
  const Tensor column = Whole(Dense(kF32, {4})).Expanded(1, 8);
  const Tensor biases[] = {
      {},
      Whole(Dense(kF32, {2, 3, 4, 8})),
      row.Expanded(0, 3).Expanded(0, 2),
      column.Expanded(0, 3).Expanded(0, 2),
      Whole(Dense(kF32, {4, 8})).Expanded(0, 3).Expanded(0, 2)};
  const auto heads = [&](const Dims& shape) {
    return Whole(Ordered(kF32, shape, {0, 2, 1, 3}));
  };
  for (const Tensor& bias : biases) {
    for (const double beta : {0, 1, 3}) {
      const Tensor a = Whole(Dense(kF32, {2, 3, 4, 6}));
      const Tensor b = Whole(Dense(kF32, {2, 3, 6, 8}));
      const Tensor y = Dense(kF32, {2, 3, 4, 8});
      const Tensor one_a = Whole(Dense(kF32, {4, 6})).Expanded(0, 3);
      const Tensor grouped_b = Whole(Dense(kF32, {2, 6, 8})).Expanded(1, 3);
      const auto check = [&](const Tensor& left, const Tensor& right,
                             const Tensor& result, int64_t calls) {
        Check(Op::kMatmul, {.beta = beta},
              {In(left), In(right), In(bias), Out(result)}, calls);
      };
      check(a, b, y, 1);
      check(one_a.Expanded(0, 2), b, y, 1);
      check(a, grouped_b, y, 2);
      check(heads(a.shape), heads(b.shape), heads(y.shape), 2);
    }
  }
}

TEST_P(Libraries, MatmulKeepsWhatBlasCannotExpress) {
  const Tensor a = Whole(Dense(kF32, {4, 4}));
  const Tensor y = Dense(kF32, {4, 4});
  for (const Dims& strides : {Dims{8, 2}, {-4, 1}, {0, 1}, {2, 1}}) {
    Check(Op::kMatmul, {},
          {In(Whole(Strided(kF32, {4, 4}, strides))), In(a), In({}), Out(y)},
          0);
  }
  Check(Op::kMatmul, {}, {In(a), In(a), In({}), Out(Dense(kF16, {4, 4}))}, 0);
  a.Set(0, kNan);
  Check(Op::kMatmul, {.alpha = 0}, {In(a), In(a), In({}), Out(y)}, 0);
}

TEST_P(Libraries, ProductsKeepAllOfF32) {
  const Exact fine = 1 + 0x1p-12;
  const auto filled = [&](const Dims& shape) {
    return Dense(kF32, shape, std::vector<Exact>(Count(shape), fine));
  };
  const Tensor a = filled({32, 32});
  Check(Op::kMatmul, {}, {In(a), In(a), In({}), Out(Dense(kF32, a.shape))}, 1);
  const Tensor x = filled({1, 16, 8, 8});
  Check(Op::kConv, Sliding(2, 1, 0),
        {In(x), In(filled({16, 16, 1, 1})), In({}), Out(Dense(kF32, x.shape))},
        1);
}

TEST_P(Libraries, ConvTakesBothFormatsInBothDirections) {
  for (int trial = 0; trial < 72; ++trial) {
    SCOPED_TRACE(trial);
    const DType dtype = std::array{kF32, kBF16, kF16}[trial % 3];
    const int format = trial / 3 % 3;
    Attributes a{.groups = Between(1, 3), .transposed = trial / 9 % 2 == 1};
    const int64_t fan = Between(1, 3);
    Dims filter = {a.groups * Between(1, 3), fan};
    Dims wide = {Between(1, 2), a.groups * fan};
    Dims narrow = {wide[0], filter[0]};
    for (int64_t axis = Between(1, 3); axis > 0; --axis) {
      filter.push_back(Between(1, 3));
      a.strides.push_back(Between(1, 2));
      a.dilations.push_back(Between(1, 2));
      a.pads_before.push_back(Between(0, filter.back() - 1));
      const int64_t reach = (filter.back() - 1) * a.dilations.back() + 1;
      wide.push_back(reach + Between(0, 3));
      narrow.push_back((wide.back() + 2 * a.pads_before.back() - reach) /
                           a.strides.back() +
                       1);
      // Just what the last window needs, or for a transpose leaves over.
      const int64_t after = (narrow.back() - 1) * a.strides.back() + reach -
                            wide.back() - a.pads_before.back();
      a.pads_after.push_back(a.transposed ? after
                                          : std::max<int64_t>(after, 0));
    }
    const Tensor y = Image(dtype, a.transposed ? wide : narrow, format > 0);
    Check(Op::kConv, a,
          {In(Whole(Image(dtype, a.transposed ? narrow : wide, format > 0))),
           In(Whole(Image(dtype, filter, format > 1))),
           In(Maybe(Whole(Output(dtype, {y.shape[1]})))), Out(y)},
          1);
  }
}

TEST_P(Libraries, ConvTakesUnevenPadding) {
  for (const DType dtype : {kF32, kBF16}) {
    for (const bool channels_last : {false, true}) {
      Attributes same = Sliding(2, 2, 0);
      same.pads_after = {1, 1};
      const Tensor wide = Whole(Image(dtype, {2, 8, 8, 8}, channels_last));
      const Tensor narrow = Whole(Image(dtype, {2, 8, 4, 4}, channels_last));
      const Tensor weight = Whole(Image(dtype, {8, 8, 3, 3}, channels_last));
      Check(Op::kConv, same, {In(wide), In(weight), In({}), Out(narrow)}, 1);
      same.transposed = true;
      Check(Op::kConv, same, {In(Whole(narrow)), In(weight), In({}), Out(wide)},
            1);
    }
    Attributes causal = Sliding(1, 1, 0);
    causal.pads_before = {2};
    Check(
        Op::kConv, causal,
        {In(Whole(Dense(dtype, {1, 2, 8}))), In(Whole(Dense(dtype, {2, 2, 3}))),
         In({}), Out(Dense(dtype, {1, 2, 8}))},
        1);
  }
}

// As readers write it: the output's gradient slides over the input, with the
// batch as channels and with stride and dilation exchanged.
TEST_P(Libraries, ConvTakesTheGradientOfAFilter) {
  for (int trial = 0; trial < 32; ++trial) {
    SCOPED_TRACE(trial);
    const DType dtype = trial % 2 == 0 ? kF32 : kBF16;
    const bool channels_last = trial / 2 % 2 == 1;
    const int64_t stride = 1 + trial / 4 % 2;
    const int64_t taps = trial / 8 % 2 == 0 ? 1 : 3;
    const int64_t groups = 1 + trial / 16;
    const int64_t side = 8 / stride;
    Tensor x = Whole(Image(dtype, {3, 8 * groups, 8, 8}, channels_last));
    Tensor g = Whole(Image(dtype, {3, 16 * groups, side, side}, channels_last));
    x.shape[1] = 8;
    g.shape[1] = 16;
    Attributes a = Sliding(2, 1, taps / 2);
    a.dilations = {stride, stride};
    const int64_t after = (side - 1) * stride + taps - taps / 2 - 8;
    a.pads_after = Dims(2, std::max<int64_t>(after, 0));
    x.shape[2] = x.shape[3] = 8 + std::min<int64_t>(after, 0);
    const Tensor dw = Image(dtype, {16, 8, taps, taps}, channels_last);
    Check(Op::kConv, a,
          {In(x.Transposed(0, 1)), In(g.Transposed(0, 1)), In({}),
           Out(dw.Transposed(0, 1))},
          1);
  }
}

TEST_P(Libraries, ConvIsLaidOutAnewForCudnn) {
  const Dims shape = {2, 4, 3, 5};
  Tensor slice = Image(kF32, {2, 7, 3, 5}, true);
  slice.shape = shape;
  slice.offset = 3;
  const auto images = [&](int kind) {
    if (kind < 2) return Image(kF32, shape, kind == 1);
    return kind == 2 ? Cloned(slice) : Output(kF32, shape);
  };
  Attributes a = Sliding(2, 1, 1);
  for (int trial = 0; trial < 32; ++trial) {
    SCOPED_TRACE(trial);
    a.groups = trial < 16 ? 1 : 4;
    const Tensor taps_first =
        Ordered(kF32, {4, 4 / a.groups, 3, 3}, {2, 3, 1, 0});
    Check(Op::kConv, a,
          {In(Whole(images(trial % 4))), In(Whole(taps_first)), In({}),
           Out(images(trial / 4 % 4))},
          1);
  }
}

TEST_P(Libraries, ConvKeepsWhatCudnnCannotExpress) {
  Check(Op::kConv, Sliding(1, 1, 3),
        {In(Whole(Dense(kF32, {1, 2, 8}))), In(Whole(Dense(kF32, {2, 2, 3}))),
         In({}), Out(Dense(kF32, {1, 2, 12}))},
        0);
}

// The values are FusedProduct's to check.
TEST_P(Libraries, ProductsTunedForACpuStillReachThem) {
  const auto check = [&](Op op, Attributes a, const Tensor& x,
                         const Tensor& weight, const Tensor& y) {
    a.packed = true;
    a.links = {{Function::kRelu, false, kF32, 0, 0, 0}};
    const int64_t before = Calls();
    Run(op, a, {In(Whole(x)), In(Whole(weight)), In({}), Out(y), In(Whole(y))});
    EXPECT_EQ(Calls() - before, emulated() ? kRuns : 0);
  };
  for (const DType dtype : {kF32, kBF16}) {
    check(Op::kMatmul, {}, Dense(dtype, {3, 8}), Matrix(dtype, 8, 70, true),
          Dense(dtype, {3, 70}));
    Attributes a = Sliding(2, 1, 1);
    const Tensor y = Image(dtype, {1, 70, 3, 3}, true);
    check(Op::kConv, a, Dense(dtype, {1, 4, 3, 3}),
          Image(dtype, {70, 4, 3, 3}, true), y);
    a.transposed = true;
    check(Op::kConv, a, Image(dtype, {1, 4, 3, 3}, true),
          Ordered(dtype, {4, 70, 3, 3}, {1, 2, 3, 0}), y);
  }
}

TEST_P(Libraries, ConvSplitsABatchToFitTheWorkspace) {
  const std::vector<Operand> operands = {In(Whole(Dense(kF32, {6, 2, 4, 4}))),
                                         In(Whole(Dense(kF32, {3, 2, 3, 3}))),
                                         In(Whole(Dense(kF32, {3}))),
                                         Out(Dense(kF32, {6, 3, 4, 4}))};
  state().workspace_bytes_per_image = 16 << 20;
  Check(Op::kConv, Sliding(2, 1, 1), operands, 3);
  // Not even one image fits, so a slower algorithm takes them all.
  state().workspace_bytes_per_image = 33 << 20;
  Check(Op::kConv, Sliding(2, 1, 1), operands, 1);
}

TEST_P(Libraries, OurKernelsRunWhatALibraryRefuses) {
  for (const bool at_launch : {false, true}) {
    state().has_algorithms = state().refuses_launches = at_launch;
    const Tensor x = Whole(Dense(kF32, {4, 4, 4}));
    const Tensor y = Dense(kF32, x.shape);
    Check(Op::kMatmul, {}, {In(x), In(x), In(x), Out(y)}, 0);
    Check(Op::kConv, Sliding(1, 1, 1),
          {In(x), In(Whole(Dense(kF32, {4, 4, 3}))),
           In(Whole(Dense(kF32, {4}))), Out(y)},
          0);
  }
}

TEST_P(Libraries, BatchesMayPassAGridsSecondDimension) {
  if (GetParam()->name() != "cuda") GTEST_SKIP() << "only a GPU has that limit";
  const Tensor x = Whole(Dense(kF32, {65537, 1, 2}));
  const Tensor y = Dense(kF32, {65537, 1, 1});
  Check(Op::kPool, {.pooling = Pooling::kAdaptiveAverage},
        {In(x), Out(y), Out({})}, 0);
  Check(Op::kConv, Sliding(1, 1, 0),
        {In(x), In(Whole(Dense(kF32, {1, 1, 2}))), In({}), Out(y)}, 1);
}

// Prepares y = x * x twice, for tensors of one element, and runs it `shift`
// elements from where it was prepared.
float Square(Op op, float x, const BackendOptions& options, int64_t shift) {
  const Attributes attributes = Sliding(1, 1, 0);
  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(fb::Attributes::Pack(builder, &attributes));
  const Dims ones = {1, 1, 1};
  const TensorRef in = {{{kF32, ones, ones}, Access::kRead}};
  std::array<TensorRef, 4> operands = {in, in, {}, in};
  operands[3].access = Access::kWrite;
  Call call{.op = op,
            .attributes = flatbuffers::GetRoot<fb::Attributes>(
                builder.GetBufferPointer()),
            .operands = operands};

  memplan::Device* device = nullptr;
  std::unique_ptr<Backend> backend;
  EXPECT_TRUE(OpenCudaDevice(kEmulatedFolder, device).ok());
  EXPECT_TRUE(device->MakeBackend(options, backend).ok());
  EXPECT_TRUE(backend->Reserve({.steps = 2}).ok());
  EXPECT_TRUE(backend->Prepare(call).ok());
  const int64_t objects = StandIns().objects;
  call.step = 1;
  EXPECT_TRUE(backend->Prepare(call).ok());
  EXPECT_EQ(StandIns().objects, objects) << "equal steps share descriptors";

  std::span<std::byte> memory;
  EXPECT_TRUE(
      device->Allocate(256 + backend->workspace_bytes(), false, memory).ok());
  EXPECT_TRUE(backend->BindWorkspace(memory.subspan(256)).ok());
  operands[0].data = operands[1].data = &memory[shift * sizeof(x)];
  operands[3].data = &memory[128];
  const auto host = std::as_writable_bytes(std::span(&x, 1));
  EXPECT_TRUE(device->Copy(host, operands[0].data).ok());
  EXPECT_TRUE(backend->Launch(call).ok());
  EXPECT_TRUE(backend->Finish().ok());
  EXPECT_TRUE(device->Copy({operands[3].data, sizeof(x)}, host.data()).ok());
  device->Free(memory);
  return x;
}

TEST(EmulatedLibraries, UseTf32OnlyOnRequestAndOnlyWhereAligned) {
  if (*kEmulatedFolder == '\0') GTEST_SKIP() << "this build has no emulator";
  const float x = 1 + 0x1p-11F;
  for (const Op op : {Op::kMatmul, Op::kConv}) {
    EXPECT_EQ(Square(op, x, {}, 0), x * x);
    EXPECT_EQ(Square(op, x, {.allow_tf32 = true}, 0), 1);
  }
  // Our own kernel runs instead, and has no TF32.
  EXPECT_EQ(Square(Op::kConv, x, {.allow_tf32 = true}, 1), x * x);
}

INSTANTIATE_TEST_SUITE_P(, Libraries, testing::ValuesIn(Devices()),
                         [](const auto& test) { return test.param->name(); });

}  // namespace
}  // namespace memplan::conformance
