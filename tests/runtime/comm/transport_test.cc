// Drives transports with steps that no reader of models writes. Under
// `mpirun -n 3`, one test at a time, it tests MPI instead of threads.
#include <gmock/gmock.h>

#include <chrono>
#include <functional>
#include <future>
#include <numeric>
#include <thread>
#include <vector>

#include "runtime/cpu/cpu_backend.h"
#include "runtime/loader/loader.h"
#include "runtime/math/element.h"

namespace memplan {
namespace {

using testing::HasSubstr;

constexpr uint32_t kRanks = 3;

// Three streams, two events, and two groups that each hold every rank.
flatbuffers::DetachedBuffer BarePlan() {
  fb::PlanT plan;
  plan.format_version = 1;
  plan.features = fb::Features::ANY;
  plan.alignment = 64;
  plan.strings = {""};
  plan.weights = std::make_unique<fb::WeightsT>();
  plan.options = std::make_unique<fb::OptionsT>();
  auto& program = *plan.programs.emplace_back(std::make_unique<fb::ProgramT>());
  program.streams = 3;
  program.events = 2;
  program.origins.resize(1);
  program.entry_points.emplace_back(std::make_unique<fb::EntryPointT>())
      ->steps = std::make_unique<fb::Range>(0, 2);
  for (uint32_t i = 0; i < 2; ++i) {
    program.attributes.emplace_back(std::make_unique<fb::AttributesT>())
        ->event = i;
    program.steps.emplace_back(fb::Range(), i, 0, 0, 0, Op::kRecord);
    program.communicators.emplace_back(kRanks, 0);
    plan.groups.emplace_back(std::make_unique<fb::GroupT>())->members = {0, 1,
                                                                         2};
  }
  for (uint32_t rank = 0; rank < kRanks; ++rank) {
    plan.ranks.emplace_back(std::make_unique<fb::RankT>())->groups = {0, 1};
  }
  flatbuffers::FlatBufferBuilder b;
  fb::FinishPlanBuffer(b, fb::Plan::Pack(b, &plan));
  return b.Release();
}

struct Side {
  void* data;
  int64_t count;
  Access access;
};

template <typename T>
Side In(std::vector<T>& x) {
  return {x.data(), std::ssize(x), Access::kRead};
}

template <typename T>
Side Out(std::vector<T>& y) {
  return {y.data(), std::ssize(y), Access::kWrite};
}

struct StepSpec {
  Op op;
  std::vector<Side> sides;
  std::vector<int64_t> peers;
  DType dtype = DType::kI32;
  Reduction reduction = Reduction::kSum;
  uint32_t stream = 0;
  uint32_t communicator = 0;
};

struct Member {
  Status Start(const StepSpec& step) const {
    flatbuffers::FlatBufferBuilder b;
    const auto peers = b.CreateVector(step.peers);
    fb::AttributesBuilder attributes(b);
    attributes.add_peers(peers);
    attributes.add_reduction(step.reduction);
    attributes.add_communicator(step.communicator);
    b.Finish(attributes.Finish());
    std::vector<TensorRef> operands;
    for (const Side& side : step.sides) {
      TensorRef& operand = operands.emplace_back();
      operand.dtype = step.dtype;
      operand.shape = {&side.count, 1};
      operand.access = side.access;
      operand.data = static_cast<std::byte*>(side.data);
    }
    return transport->Start(
        {0, step.stream, step.op,
         flatbuffers::GetRoot<fb::Attributes>(b.GetBufferPointer()), operands});
  }
  Status Do(const StepSpec& step) const {
    return transport->Finish(Start(step));
  }

  int rank;
  World* world;
  std::unique_ptr<Transport> transport;
};

void OnEachRank(const std::function<void(Member&)>& body,
                double timeout_seconds = 30) {
  const flatbuffers::DetachedBuffer bytes = BarePlan();
  Plan plan;
  ASSERT_STREQ(
      Plan::Load(std::as_bytes(std::span(bytes.data(), bytes.size())), plan)
          .message,
      "");
  std::unique_ptr<World> world;
  ASSERT_STREQ(
      OpenWorld(plan, {&CpuDevice(), 0, timeout_seconds}, world).message, "");
  std::vector<std::jthread> threads;
  for (const uint32_t rank : world->local_ranks()) {
    threads.emplace_back([&, rank] {
      const auto backend = MakeCpuBackend();
      Member member{static_cast<int>(rank), world.get()};
      ASSERT_TRUE(world->Connect(rank, *backend, member.transport).ok());
      body(member);
      static_cast<void>(world->Leave(rank));
    });
  }
}

#define EXPECT_OK(status) EXPECT_STREQ((status).message, "")

TEST(TransportTest, ReducesEveryType) {
  OnEachRank([](Member& m) {
    for (const DType dtype :
         {DType::kU8, DType::kI8, DType::kI32, DType::kI64, DType::kF16,
          DType::kBF16, DType::kF32, DType::kF64}) {
      for (const auto& [reduction, wanted] : {std::pair{Reduction::kSum, 6},
                                              {Reduction::kMax, 3},
                                              {Reduction::kMin, 1}}) {
        std::vector<double> x(4);
        std::vector<double> y(4);
        for (int i = 0; i < 4; ++i)
          math::Store(dtype, x.data(), i, (m.rank + 1) * i);
        EXPECT_OK(
            m.Do({Op::kAllReduce, {In(x), Out(y)}, {}, dtype, reduction}));
        for (int i = 0; i < 4; ++i) {
          EXPECT_EQ(math::Load<double>(dtype, y.data(), i), wanted * i);
        }
      }
    }
    // In bf16, 256 + 1 is 256.
    std::vector half = {math::ToBFloat16(m.rank == 0 ? 256 : 1)};
    EXPECT_OK(m.Do({Op::kAllReduce, {In(half), Out(half)}, {}, DType::kBF16}));
    EXPECT_EQ(math::ToFloat(half[0]), 258);
    // Only member order loses the 1.
    std::vector sum = {m.rank == 0 ? 1.0F : m.rank == 1 ? 1e9F : -1e9F};
    EXPECT_OK(m.Do({Op::kAllReduce, {In(sum), Out(sum)}, {}, DType::kF32}));
    EXPECT_EQ(sum[0], 0);
  });
}

TEST(TransportTest, LargeCollectivesRunInPlace) {
  OnEachRank([](Member& m) {
    constexpr int64_t kPart = 100003;
    std::vector<int> x(kRanks * kPart);
    std::iota(x.begin(), x.end(), m.rank);
    int* own = x.data() + m.rank * kPart;
    EXPECT_OK(
        m.Do({Op::kReduceScatter, {In(x), {own, kPart, Access::kWrite}}}));
    EXPECT_OK(m.Do({Op::kAllGather, {{own, kPart, Access::kRead}, Out(x)}}));
    x.pop_back();
    EXPECT_OK(m.Do({Op::kAllReduce, {In(x), Out(x)}}));
    int wrong = 0;
    for (int i = 0; i < std::ssize(x); ++i) wrong += x[i] != 9 * i + 9 ? 1 : 0;
    EXPECT_EQ(wrong, 0);
  });
}

TEST(TransportTest, AllToAllSwapsParts) {
  OnEachRank([](Member& m) {
    // The large parts go in several pieces.
    for (const int part : {0, 2, 1100000}) {
      std::vector<int> x(kRanks * part);
      std::vector<int> y(x.size());
      std::iota(x.begin(), x.end(), m.rank * kRanks * part);
      EXPECT_OK(m.Do({Op::kAllToAll, {In(x), Out(y)}}));
      for (int from = 0; from < kRanks; ++from) {
        std::iota(x.begin() + from * part, x.begin() + (from + 1) * part,
                  (from * kRanks + m.rank) * part);
      }
      EXPECT_TRUE(y == x);
    }
  });
}

// Rank 0 passes a step on stream 0 before the others start their exchanges, so
// blocking in Start, or in a side stream's Wait, would never end.
TEST(TransportTest, SideStreamsStayInFlightAndInOrder) {
  OnEachRank([](Member& m) {
    std::vector<int> own(1100000, m.rank);
    std::vector<int> first(own.size());
    std::vector<int> second(own.size());
    std::vector<int> one = {1};
    const StepSpec sum = {
        .op = Op::kAllReduce, .sides = {In(one), Out(one)}, .communicator = 1};
    if (m.rank != 0) EXPECT_OK(m.Do(sum));
    EXPECT_OK(m.Start({.op = Op::kExchange,
                       .sides = {In(own), Out(first)},
                       .peers = {1, 2},
                       .stream = 1}));
    EXPECT_OK(m.transport->Record(1, 0));
    EXPECT_OK(m.transport->Wait(2, 0));
    if (m.rank == 0) {
      EXPECT_OK(m.Start(sum));
      EXPECT_OK(m.transport->Complete(0));
    }
    EXPECT_OK(m.Start({.op = Op::kExchange,
                       .sides = {In(first), Out(second)},
                       .peers = {1, 2},
                       .stream = 2,
                       .communicator = 1}));
    EXPECT_OK(m.transport->Record(2, 1));
    EXPECT_OK(m.transport->Wait(0, 1));
    EXPECT_EQ(one[0], 3);
    EXPECT_TRUE(second == std::vector<int>(own.size(), (m.rank + 1) % 3));
    EXPECT_OK(m.transport->Finish({}));
  });
}

TEST(TransportTest, UnequalSizesFailBeforeAnyByteMoves) {
  OnEachRank([](Member& m) {
    std::vector<int> x(m.rank == 1 ? 64 : 4, 1);
    std::vector<int> y(x.size() * kRanks + 1);
    const Status status =
        m.Do({Op::kAllGather,
              {In(x), {y.data(), std::ssize(y) - 1, Access::kWrite}}});
    EXPECT_THAT(status.message,
                HasSubstr("rank 1 has an all_gather of 256 bytes"));
    EXPECT_EQ(y.back(), 0);
  });
}

TEST(ThreadWorldTest, NamesTheEndOfAChainOfWaits) {
  std::promise<void> blamed;
  OnEachRank(
      [&](Member& m) {
        if (m.rank == 2) return blamed.get_future().wait();
        std::vector<std::byte> bytes;
        EXPECT_THAT(m.world->Collect(m.rank + 1, m.rank, 0, bytes).message,
                    HasSubstr("rank 2 has died or hangs"));
        if (m.rank == 0) blamed.set_value();
      },
      0.5);
}

TEST(TransportTest, ARankAtWorkIsWaitedForPastTheTimeout) {
  OnEachRank(
      [](Member& m) {
        std::vector<std::byte> bytes;
        for (int step = 0; m.rank == 2 && step < 230; ++step) {
          std::this_thread::sleep_for(std::chrono::milliseconds(10));
          EXPECT_OK(m.transport->Complete(0));
        }
        if (m.rank < 2)
          EXPECT_OK(m.world->Collect(m.rank + 1, m.rank, 0, bytes));
        if (m.rank > 0) EXPECT_OK(m.world->Post(m.rank, m.rank - 1, 0, bytes));
      },
      2);
}

}  // namespace
}  // namespace memplan
